"""What a defense may learn from."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flowguard.defenses.contract import BATCH, Batch
from flowguard.flow.velocity import Velocity
from flowguard.progress import tracked
from flowguard.training import Run
from flowguard.victims.victim import Victim


@dataclass(frozen=True)
class Material:
    """Legitimate queries with the calibration share taken out, and other natural data if given."""

    queries: Tensor
    negatives: Tensor | None
    victim: Victim
    run: Run
    steps: int
    _flows: dict[tuple[int, int], Velocity] = field(default_factory=dict)

    def flow(self, width: int, trained: bool = True) -> Velocity:
        """The flow of this width, trained once for all the defenses that ask."""
        from flowguard.flow.training import train_flow

        steps = self.steps if trained else 0
        if (width, steps) not in self._flows:
            self._flows[width, steps] = train_flow(self.queries, self.run, steps=steps, width=width)
        return self._flows[width, steps]

    def sample(self, queries: Tensor, most: int) -> Tensor:
        """Up to `most` of `queries`, in a seeded random order."""
        return queries[torch.randperm(len(queries), generator=self.run.generator("sample"))[:most]]

    def batches(self, queries: Tensor, title: str) -> Iterator[Batch]:
        return batches(queries, self.victim, title, self.run.progress)


def batches(queries: Tensor, victim: Victim, title: str, progress: bool) -> Iterator[Batch]:
    """The queries in batches of the size that the request path uses."""
    parts = queries.split(BATCH)
    return (Batch(part, victim) for part in tracked(parts, title, progress, len(parts)))
