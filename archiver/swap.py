"""Put an archive in service, in place of any model of its name, without losing a request."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from flowguard.archiver.archive import Archive
from flowguard.archiver.management import Description, Management, wait_until
from flowguard.archiver.workdir import Workdir
from flowguard.errors import FlowGuardError
from flowguard.files import replacing

DEADLINE_SECONDS = 120.0
QUIET_SECONDS = 1.0
WORKER_ERROR = re.compile(r"-stdout [\w.]*?(\w+Error: .*)")


def swap(
    path: str | os.PathLike[str],
    workdir: str | Path,
    *,
    yes: bool = False,
    deadline: float = DEADLINE_SECONDS,
) -> Archive:
    """Serve the archive at `path`. On any failure the old version goes on serving.

    `yes` consents to an unguarded model, or to locking out clients without keys. `deadline` is
    the seconds that the new version has to start, and then that the old one has to finish its work.
    """
    archive, folder = Archive.open(path), Workdir(workdir)
    api = Management(folder)
    with folder.alone("swap"):
        if not yes:
            _check_consent(archive, api.version(archive.model), folder)
        _start(archive, api, folder, deadline)
        api.set_default(archive.model, archive.version)
        for old in api.versions(archive.model):
            if old["modelVersion"] != archive.version:
                try:
                    _drain(old, api, deadline)
                finally:
                    # Until it is unregistered, a version answers at its own URL.
                    api.unregister(archive.model, old["modelVersion"])
                    folder.copy_of(archive.model, old["modelVersion"]).unlink(missing_ok=True)
    return archive


def _check_consent(new: Archive, serving: Description | None, folder: Workdir) -> None:
    old = Archive.open(folder.models / serving["modelUrl"]) if serving else None
    if new.defense in ("none", None) and not (old and old.defense in ("none", None)):
        raise FlowGuardError(f"This archive serves {new.model} unguarded. Add --yes to go ahead.")
    if (
        new.needs_identity
        and old
        and not old.needs_identity
        and not folder.settings().identity_header
    ):
        raise FlowGuardError(
            f"{new.defense} answers 401 to every client without a key. Issue keys with "
            "`flowguard clients key`, then add --yes to go ahead."
        )


def _start(archive: Archive, api: Management, folder: Workdir, deadline: float) -> None:
    model, version = archive.model, archive.version
    stored, until = folder.copy_of(model, version), time.monotonic() + deadline
    new = api.version(model, version) is None
    logged = folder.server_log.stat().st_size

    def fault(reason: str) -> FlowGuardError:
        causes = WORKER_ERROR.findall(
            folder.server_log.read_bytes()[logged:].decode(errors="replace")
        )
        # TorchServe covers a failed import with a search for a stock handler of that name.
        own = [cause for cause in causes if "ts.torch_handler" not in cause]
        detail = f" ({own[0]})" if own else ""
        return FlowGuardError(f"{archive.path} {reason}{detail}. See {folder.server_log}.")

    pids: set[int] = set()

    def ready() -> bool:
        state = api.version(model, version) or {"workers": [], "minWorkers": 1}
        workers = state["workers"]
        pids.update(worker["pid"] for worker in workers if worker["pid"] > 0)
        if new and not all(map(psutil.pid_exists, pids)):
            raise fault("failed to load")
        return sum(worker["status"] == "READY" for worker in workers) >= max(1, state["minWorkers"])

    try:
        if new:
            with replacing(stored) as draft:
                shutil.copyfile(archive.path, draft)
            api.register(stored.name)
        if not wait_until(ready, until):
            raise fault(f"was not ready within {deadline:g} s")
    except BaseException:
        if new:
            with suppress(FlowGuardError):
                api.unregister(model, version)
            stored.unlink(missing_ok=True)
        raise


def _drain(old: Description, api: Management, deadline: float) -> None:
    """Wait until the queue is empty and the workers rest: unregistering kills a running batch."""
    last: tuple[list[float], float] = [], 0

    def quiet() -> bool:
        nonlocal last
        state = api.version(old["modelName"], old["modelVersion"])
        if state is None:
            return True
        spent = [_cpu_seconds(worker["pid"]) for worker in state["workers"]]
        if spent != last[0] or not last[1] or state["jobQueueStatus"]["pendingRequests"]:
            last = spent, time.monotonic()
        return time.monotonic() - last[1] >= QUIET_SECONDS

    wait_until(quiet, time.monotonic() + deadline)


def _cpu_seconds(pid: int) -> float:
    try:
        return sum(psutil.Process(pid).cpu_times()[:2])
    except (psutil.Error, ValueError):
        return 0
