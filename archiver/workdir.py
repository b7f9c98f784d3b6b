"""The folder through which `serve` and the other commands find each other."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from flowguard.clients.histories import Store
from flowguard.errors import FlowGuardError
from flowguard.serving.settings import RuntimeSettings, load_settings, settings_path

HOST = "127.0.0.1"
COPY_PREFIX = "serving-"


@dataclass(frozen=True)
class Running:
    """What a running server tells the commands about itself."""

    port: int
    settings: str
    tokens: bool = True


class Workdir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.models = self.path / "models"
        self.server_log = self.path / "logs" / "server.log"
        self.key_file = self.path / "key_file.json"
        self.running_file = self.path / "server.json"

    def tidy(self) -> None:
        """Remove what only a running server needs. Logs, client state and archives stay."""
        for path in (self.running_file, self.key_file):
            path.unlink(missing_ok=True)

    def running(self) -> Running:
        if not self.running_file.is_file():
            raise FlowGuardError(
                f"No server runs in {self.path}. Name the --workdir of `flowguard serve`."
            )
        return Running(**json.loads(self.running_file.read_bytes()))

    def settings(self) -> RuntimeSettings:
        """The running server's, or those that one would start with."""
        serving = self.running_file.is_file()
        return load_settings(Path(self.running().settings) if serving else settings_path(self.path))

    def store(self) -> Store:
        """The client state, for a command that should not create an empty one by a typing slip."""
        settings = self.settings()
        if "://" not in settings.store and not Path(settings.store).exists():
            raise FlowGuardError(
                f"There is no client state at {settings.store}. It appears with the first query to "
                "prada or fdinet; if there was one, name that server's --workdir."
            )
        return settings.open_store()

    def token(self, api: str) -> str:
        """TorchServe's token for "inference" or "management"; empty behind a gateway."""
        if not self.running().tokens:
            return ""
        return str(json.loads(self.key_file.read_bytes())[api]["key"])


def copy_in(store: Path, model: str, version: str) -> Path:
    """Where `swap` keeps its own copy of an archive while that is in service."""
    return store / f"{COPY_PREFIX}{model}-{version}.mar"


@contextmanager
def alone(folder: Path, command: str) -> Iterator[None]:
    """Keep a second `command` out of this folder. The lock ends with the process."""
    with (folder / f"{command}.lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FlowGuardError(f"Another `flowguard {command}` is using {folder}.") from None
        yield
