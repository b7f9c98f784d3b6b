"""The operator's record of every verdict: JSON Lines, with no query, key or token in it."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flowguard.errors import FlowGuardError

FORMAT = 1

Record = dict[str, Any]


class DecisionLog:
    """`common` fields, such as the model's name, go on every line."""

    def __init__(self, path: Path, **common: object) -> None:
        self.path, self.common = path, common
        path.parent.mkdir(parents=True, exist_ok=True)
        self.append([])

    def append(self, records: list[Record]) -> None:
        head = {"format": FORMAT, "time": round(time.time(), 3), **self.common}
        text = "".join(
            json.dumps(head | record, separators=(",", ":")) + "\n" for record in records
        )
        # One appending write keeps workers' lines whole; opening each time allows rotation.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "wb", buffering=0) as file:
            file.write(text.encode())


def read_log(path: Path, offset: int = 0) -> Iterator[Record]:
    """The records from byte `offset` on. A line that a full disk cut short is left out."""
    if not path.is_file():
        raise FlowGuardError(f"There is no decision log at {path}. Name the server's --workdir.")
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            try:
                # A cut line has the next record glued to it.
                record = json.loads(line[line.rindex(b'{"format":') :])
            except ValueError:
                continue
            if record["format"] > FORMAT:
                raise FlowGuardError(f"{path} has a newer format. Upgrade FlowGuard.")
            yield record
