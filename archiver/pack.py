"""Bundle -> .mar. The same bundle, options and code always give the same bytes."""

import hashlib
import json
import os
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path

from flowguard.archiver.archive import MANIFEST, MODEL_NAME
from flowguard.bundle import Bundle
from flowguard.errors import FlowGuardError
from flowguard.files import replacing
from flowguard.guard import check_policy

FORMAT = 1
CONFIG = "model-config.yaml"
PACKAGES = ("", ".clients", ".defenses", ".flow", ".handlers", ".queries", ".serving", ".victims")
RESPONSE_TIMEOUT = 600


def pack(
    bundle: Bundle | str | os.PathLike[str],
    defense: str = "flowguard",
    *,
    name: str,
    on_flag: str = "reject",
    out: str | os.PathLike[str] = "model_store",
    workers: int = 2,
    settings: Mapping[str, object] | None = None,
) -> Path:
    """Write an archive with the victim, one defense and the serving code; return its path."""
    check_policy(on_flag)
    if not MODEL_NAME.fullmatch(name):
        raise FlowGuardError(
            f"{name!r} cannot name a model. Give --name 1 to 64 letters, digits and _ . -, "
            'starting with a letter or digit and not with "token".'
        )
    bundle = Bundle.of(bundle)
    chosen = bundle.defense(defense, **(settings or {}))
    sections = {
        key: replace(section, settings=chosen.settings.model_dump())
        for key, section in bundle.sections.items()
        if key == defense
    }
    config = {
        "minWorkers": workers,
        "maxWorkers": workers,
        "batchSize": chosen.requests_a_batch,
        # TorchServe reads 0 as 100 ms.
        "maxBatchDelay": 1,
        "responseTimeout": RESPONSE_TIMEOUT,
        "flowguard": {"on_flag": on_flag},
    }
    stored = replace(bundle, sections=sections, seen=None).files()
    files = {f"bundle/{file}": content for file, content in stored.items()}
    files |= _code() | {CONFIG: json.dumps(config, indent=2).encode()}
    model = {
        "modelName": name,
        "handler": f"flowguard.handlers.{defense.replace('-', '_')}",
        "configFile": CONFIG,
    }
    digests = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
    version = hashlib.sha256(json.dumps([model, digests], sort_keys=True).encode()).hexdigest()[:12]
    manifest = {
        "runtime": "python",
        # TorchServe warns without a date, and a true one would differ from build to build.
        "createdOn": "01/01/1980 00:00:00",
        "archiverVersion": "0.12.0",
        "model": model | {"modelVersion": version},
        "flowguard": {"format": FORMAT, "defense": defense, "identity": chosen.needs_identity},
    }
    files[MANIFEST] = json.dumps(manifest, indent=2).encode()
    path = Path(out, f"{name}-{defense}-{version}.mar")
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for file in sorted(files):
            entry = zipfile.ZipInfo(file)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, files[file])
    return path


def _code() -> dict[str, bytes]:
    return {
        f"flowguard{package.replace('.', '/')}/{file.name}": file.read_bytes()
        for package in PACKAGES
        for file in resources.files(f"flowguard{package}").iterdir()
        if file.name.endswith(".py")
    }
