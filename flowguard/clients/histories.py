"""Each client's history: exact across workers and hosts, and cheap to keep up with.

A history is a small map of named byte strings. A worker caches it, fetches only the entries that
changed, and writes back only if nobody else wrote in between; otherwise it starts again.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections import ChainMap, OrderedDict
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import TypeVar

from flowguard.errors import StoreError

MAX_CLIENTS = 10_000
CACHE_BYTES = 128 << 20
# Python's own cost for one cached entry, so that many tiny histories are bounded too.
ENTRY_BYTES = 256
PATIENCE_SECONDS = 5.0

History = MutableMapping[str, bytes]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Snapshot:
    """Entries of a history after `version` writes. A cleared client starts a new `life`."""

    life: str = ""
    version: int = 0
    entries: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Client:
    """`seen` is the Unix time of its last query."""

    scope: str
    name: str
    flagged: bool
    seen: float


class Store(ABC):
    """Where histories are shared. Every method raises StoreError when the store is down."""

    @abstractmethod
    def read(self, scope: str, client: str, known: Snapshot) -> Snapshot:
        """The entries written since `known`; all of them if its life is over."""

    @abstractmethod
    def write(
        self, scope: str, client: str, base: Snapshot, change: Snapshot, flagged: bool
    ) -> bool:
        """Apply `change` if the history is still at `base`. A full scope drops its idlest."""

    @abstractmethod
    def clients(self) -> list[Client]:
        """Every remembered client of every scope."""

    @abstractmethod
    def clear(self, scope: str, client: str) -> None:
        """Forget a client."""


class Histories:
    """The histories of one scope: one model, victim, defense and state version."""

    def __init__(self, store: Store, scope: str) -> None:
        self.store, self.scope = store, scope
        self._cache: OrderedDict[str, tuple[Snapshot, int]] = OrderedDict()
        self._cached_bytes = 0

    def update(self, client: str, step: Callable[[History], tuple[Result, bool]]) -> Result:
        """As one act, run `step`: it changes the history, and returns a result and a flag."""
        known, size = self._cache.pop(client, (Snapshot(), 0))
        self._cached_bytes -= size
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            known = _merged(known, self.store.read(self.scope, client, known))
            change = Snapshot(known.life or secrets.token_hex(8), known.version + 1)
            result, flagged = step(ChainMap(change.entries, known.entries))
            if self.store.write(self.scope, client, known, change, flagged):
                self._remember(client, _merged(known, change))
                return result
        raise StoreError("Other workers kept changing one client's history.")

    def _remember(self, client: str, snapshot: Snapshot) -> None:
        size = sum(map(len, snapshot.entries.values())) + ENTRY_BYTES * (len(snapshot.entries) + 2)
        self._cache[client] = snapshot, size
        self._cached_bytes += size
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]


def _merged(old: Snapshot, new: Snapshot) -> Snapshot:
    return (
        Snapshot(new.life, new.version, old.entries | new.entries) if new.life == old.life else new
    )
