"""The honest traffic of an evaluation, kept apart from all that was fitted or calibrated on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowguard.bundle import Bundle
from flowguard.errors import FlowGuardError
from flowguard.holdout import digests, unseen
from flowguard.queries import cifar10
from flowguard.queries.datasets import open_data


@dataclass(frozen=True)
class Traffic:
    """Test queries, their true class indices if known, and other data on which to refit."""

    queries: Tensor
    truth: Tensor | None
    fitting: Path | np.ndarray


def open_traffic(data: Path, bundle: Bundle, refits: bool) -> Traffic:
    """CIFAR-10's folder has its own test batch. Other data gives up half of itself to any refit."""
    if not data.exists():
        raise FlowGuardError(f"There is no {data}. Run `flowguard download`, or name --data.")
    folder = data / cifar10.FOLDER if (data / cifar10.FOLDER).is_dir() else data
    split = (folder / cifar10.TEST_BATCH).is_file()
    dataset = open_data(folder / cifar10.TEST_BATCH if split else data)
    queries = dataset.queries(bundle.schema)
    tested = unseen(bundle.seen, queries)
    if tested.float().mean() < 0.75:
        # What is left of such data is what the thresholds were calibrated on.
        raise FlowGuardError(f"The bundle was fitted on {data}. Name other images as --data.")
    spare = torch.from_numpy(digests(queries) % 2 == 0) & (refits and not split)
    tested &= ~spare
    truth = None
    if dataset.labels is not None and set(dataset.classes) <= set(bundle.classes):
        indices = torch.tensor([bundle.classes.index(name) for name in dataset.classes])
        truth = indices[torch.from_numpy(dataset.labels).long()][tested]
    return Traffic(
        queries[tested], truth, folder if split else queries[spare].permute(0, 2, 3, 1).numpy()
    )
