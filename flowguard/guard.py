"""Defense -> policy -> label: the path that `score`, the handlers and a user's own code share."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flowguard.bundle import Bundle
from flowguard.clients.histories import Histories, Store
from flowguard.clients.sqlite_store import SqliteStore
from flowguard.defenses.contract import BATCH, Batch
from flowguard.defenses.per_client import ClientDefense
from flowguard.errors import FlowGuardError
from flowguard.queries.datasets import Data, open_data

POLICIES = ("reject", "monitor")
LOCAL = "local"


@dataclass(frozen=True)
class Decision:
    """The verdict on one query. `label` and `index` are None when the answer is withheld."""

    label: str | None
    index: int | None
    score: float
    p_value: float
    flagged: bool


def check_policy(policy: str) -> None:
    if policy not in POLICIES:
        raise FlowGuardError(f"There is no policy {policy!r}. Choose from {', '.join(POLICIES)}.")


class Guard:
    """A victim behind one defense.

    Client state goes to `store` under the name `model`, and lives in memory if there is no store.
    `settings` are those of the defense that need no new calibration, such as `fpr`.
    """

    def __init__(
        self,
        bundle: Bundle | str | os.PathLike[str],
        defense: str = "flowguard",
        on_flag: str = "reject",
        *,
        store: Store | None = None,
        model: str = "model",
        settings: Mapping[str, object] | None = None,
    ) -> None:
        check_policy(on_flag)
        bundle = Bundle.of(bundle)
        self.schema, self.classes, self.victim = bundle.schema, bundle.classes, bundle.victim
        self.defense = bundle.defense(defense, **(settings or {}))
        self.on_flag = on_flag
        self.histories = None
        if isinstance(self.defense, ClientDefense):
            scope = self.defense.scope(model, bundle.victim_section.sha256)
            self.histories = Histories(store or SqliteStore(":memory:"), scope)

    def check(self, data: Data, client: str = LOCAL) -> list[Decision]:
        """Judge an array of images, a file or a folder, as one client's queries in order."""
        return [
            decision
            for chunk in open_data(data).chunks(self.schema)
            for decision in self.decide(chunk.queries, [client] * len(chunk.ids))
        ]

    @torch.no_grad()
    def decide(self, queries: Tensor, clients: Sequence[str] | None = None) -> list[Decision]:
        """Judge canonical queries, each from the client of the same position, or all from one."""
        clients = [LOCAL] * len(queries) if clients is None else clients
        if queries.dtype != torch.uint8 or queries.shape != (len(clients), *self.schema.shape):
            raise FlowGuardError(
                f"Queries must be uint8, shape {self.schema.shape}, with a client each."
            )
        decisions = []
        for start in range(0, len(queries), BATCH):
            rows = slice(start, start + BATCH)
            decisions += self._decide(Batch(queries[rows].contiguous(), self.victim, clients[rows]))
        return decisions

    @torch.no_grad()
    def warm_up(self) -> None:
        """Run the defense and the victim once, leaving no trace in any client's history."""
        batch = Batch(torch.zeros(1, *self.schema.shape, dtype=torch.uint8), self.victim)
        self.defense.observe(batch)
        batch.labels()

    def _decide(self, batch: Batch) -> list[Decision]:
        verdicts = self.defense.judge(batch, self.histories)
        scores, fpr = verdicts.scores.tolist(), self.defense.settings.fpr
        sound = [math.isfinite(score) for score in scores]
        p_values = [
            p if ok else 0.0 for p, ok in zip(verdicts.p_values.tolist(), sound, strict=True)
        ]
        passed = [p > fpr for p in p_values]
        # Even `monitor` withholds the answer when the guard has no score to stand on.
        rows = [row for row, ok in enumerate(sound if self.on_flag == "monitor" else passed) if ok]
        indices = dict(zip(rows, batch.labels(rows), strict=True)) if rows else {}
        labels = {row: self.classes[index] for row, index in indices.items()}
        return [
            Decision(labels.get(row), indices.get(row), score, p_values[row], not passed[row])
            for row, score in enumerate(scores)
        ]
