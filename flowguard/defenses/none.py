"""No defense: the same request path with nothing flagged, as a baseline."""

import numpy as np
import torch
from torch import Tensor

from flowguard.defenses.contract import Batch, Defense, Verdicts


class NoDefense(Defense):
    name = "none"

    def observe(self, batch: Batch) -> Tensor:
        return torch.zeros(len(batch.queries))

    def verdicts(self, scores: np.ndarray) -> Verdicts:
        return Verdicts(scores, np.ones_like(scores))
