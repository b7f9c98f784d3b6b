"""What images and records have in common as DATA."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flowguard.errors import FlowGuardError
from flowguard.queries.images import ImageSchema
from flowguard.queries.records import RecordSchema

Schema = ImageSchema | RecordSchema
Skip = Callable[[FlowGuardError], None]


@dataclass(frozen=True)
class Chunk:
    """Canonical queries, with the row number or relative path of each."""

    ids: list[str]
    queries: Tensor


class Source(ABC):
    @abstractmethod
    def chunks(self, schema: Schema, skip: Skip | None = None) -> Iterator[Chunk]:
        """An unreadable file or row raises, or goes to `skip` if there is one."""

    @abstractmethod
    def truth(self, schema: Schema) -> np.ndarray | None:
        """The name of each query's class, if the data has them."""

    def queries(self, schema: Schema) -> Tensor:
        """Every query, shape (n, *schema.shape)."""
        return torch.cat([chunk.queries for chunk in self.chunks(schema)]).contiguous()
