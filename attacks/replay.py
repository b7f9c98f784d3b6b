"""The answers that a thief has paid for, kept to learn from again."""

import torch
from torch import Tensor

from flowguard.attacks.networks import Shape


class Replay:
    """The last `capacity` answered queries."""

    def __init__(self, capacity: int, shape: Shape, dtype: torch.dtype = torch.uint8) -> None:
        self.queries = torch.empty(capacity, *shape, dtype=dtype)
        self.labels = torch.empty(capacity, dtype=torch.int64)
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.labels))

    def add(self, queries: Tensor, labels: Tensor) -> None:
        rows = (self.added + torch.arange(len(labels))) % len(self.labels)
        self.queries[rows], self.labels[rows] = queries, labels
        self.added += len(labels)

    def counts(self, classes: int = 0) -> Tensor:
        return self.labels[: len(self)].bincount(minlength=classes)

    def draw(
        self, count: int, generator: torch.Generator, balanced: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Up to `count` stored queries and their labels; none while nothing is stored."""
        if balanced and len(self):
            ends = (1 / self.counts().double())[self.labels[: len(self)]].cumsum(0)
            rows = torch.searchsorted(
                ends, ends[-1] * torch.rand(count, generator=generator).double()
            )
            return self.queries[rows], self.labels[rows]
        rows = torch.randint(max(1, len(self)), (min(count, len(self)),), generator=generator)
        return self.queries[rows], self.labels[rows]

    def state_dict(self) -> dict[str, Tensor]:
        queries, labels = self.queries[: len(self)].clone(), self.labels[: len(self)].clone()
        return {"queries": queries, "labels": labels, "added": torch.tensor(self.added)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.added = int(state["added"])
        self.queries[: len(self)], self.labels[: len(self)] = state["queries"], state["labels"]
