"""What a .mar says of itself."""

import json
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from flowguard.errors import FlowGuardError

MANIFEST = "MAR-INF/MANIFEST.json"
# TorchServe cannot describe a model whose name starts with "token".
MODEL_NAME = re.compile(r"(?!token)[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


@dataclass(frozen=True)
class Archive:
    """`defense` is None for an archive that FlowGuard did not pack."""

    path: Path
    model: str
    version: str
    defense: str | None
    needs_identity: bool

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Archive":
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = json.loads(archive.read(MANIFEST))
            model, guard = manifest["model"], manifest.get("flowguard", {})
            name, version = model["modelName"], model["modelVersion"]
            if not (MODEL_NAME.fullmatch(name) and MODEL_NAME.fullmatch(version)):
                raise ValueError(f"the name {name!r} or version {version!r} cannot be served")
        except (OSError, zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise FlowGuardError(f"{path} is not a model archive: {error}") from error
        return cls(Path(path), name, version, guard.get("defense"), guard.get("identity", False))
