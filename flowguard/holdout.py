"""Split data by content, so that `train` and `fit` hold out the same queries."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from flowguard.section import Section

HELD_OUT_SHARE = 0.1


def digests(queries: Tensor) -> np.ndarray:
    """A 64-bit hash of each query, shape (n,)."""
    rows = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in queries.numpy())
    return np.frombuffer(b"".join(rows), dtype=">u8").astype(np.uint64)


def held_out(queries: Tensor, at_least: int = 0) -> Tensor:
    """Mark the tenth of the distinct queries that hash lowest, shape (n,).

    The order of the data does not matter, and copies of a query fall on the same side.
    """
    distinct, ranks = np.unique(digests(queries), return_inverse=True)
    return torch.from_numpy(ranks < max(at_least, round(HELD_OUT_SHARE * len(distinct))))


def marked_seen(seen: Section | None, queries: Tensor) -> Section:
    """The record of what a bundle was trained on, with `queries` added."""
    merged = np.union1d(_recorded(seen), digests(queries))
    return Section.of({}, {"digests": torch.from_numpy(merged.view(np.int64))})


def unseen(seen: Section | None, queries: Tensor) -> Tensor:
    """Mark the queries that are not on the record, shape (n,)."""
    return torch.from_numpy(~np.isin(digests(queries), _recorded(seen)))


def _recorded(seen: Section | None) -> np.ndarray:
    return seen.tensors()["digests"].numpy().view(np.uint64) if seen else np.empty(0, np.uint64)
