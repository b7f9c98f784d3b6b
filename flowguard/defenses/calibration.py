"""Turn raw scores into p-values against legitimate traffic."""

import math
from dataclasses import dataclass

import numpy as np

from flowguard.errors import FlowGuardError


@dataclass(frozen=True)
class Calibration:
    """Sorted scores of held-out legitimate queries; higher is more suspicious."""

    scores: np.ndarray

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """The share of legitimate queries at least this suspicious, shape (n,)."""
        at_least = len(self.scores) - np.searchsorted(self.scores, scores)
        # Counting the query itself keeps the false-positive rate valid at any sample size.
        return (at_least + 1) / (len(self.scores) + 1)


def queries_needed(fpr: float) -> int:
    """The fewest calibration queries that can give a p-value of `fpr`."""
    if not 1e-9 <= fpr < 1:
        raise FlowGuardError(
            f"The false-positive rate lies between 0 and 1 (0.01 is 1%), not {fpr}."
        )
    count = math.ceil(1 / fpr) - 1
    return count if 1 / (count + 1) <= fpr else count + 1


def true_rate(fpr: float, calibrated: int) -> tuple[float, float]:
    """The 99% interval of the rate that a threshold from this many queries really gives."""
    from scipy.special import betaincinv

    rank = math.floor(fpr * (calibrated + 1))
    low, high = betaincinv(rank, calibrated + 1 - rank, [0.005, 0.995]).tolist()
    return low, high


def on_target(fpr: float, calibrated: int, tested: int) -> tuple[float, float]:
    """The 99% interval of the rate that a test set shows, given the sizes of both sets."""
    from scipy.stats import betabinom

    rank = math.floor(fpr * (calibrated + 1))
    low, high = betabinom.interval(0.99, tested, rank, calibrated + 1 - rank)
    return low / tested, high / tested
