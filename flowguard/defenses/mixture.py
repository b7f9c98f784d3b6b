"""A Gaussian mixture as plain tensors, so that serving needs no scikit-learn."""

import math
import warnings

import torch
from torch import Tensor, nn

# Enough distinct queries for each component's full covariance.
ROWS_A_COMPONENT = 1500
VARIANCE_FLOOR = 1e-3


def fit_mixture(rows: Tensor, sources: int, most: int, seed: int) -> dict[str, Tensor]:
    """Each component's whitening matrix, whitened mean, and log weight with its normaliser.

    `rows` are copies of `sources` queries.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    components = max(1, min(most, min(sources, len(rows)) // ROWS_A_COMPONENT))
    model = GaussianMixture(components, reg_covar=VARIANCE_FLOOR, max_iter=40, random_state=seed)
    # Calibration sets the rate, so a mixture that could still improve a little is no fault.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(rows.double().numpy())
    whiten = torch.from_numpy(model.precisions_cholesky_)
    volume = whiten.diagonal(dim1=1, dim2=2).log().sum(1) - rows.shape[1] / 2 * math.log(
        2 * math.pi
    )
    return {
        "whiten": whiten,
        "centres": torch.from_numpy(model.means_)[:, None] @ whiten,
        "weights": torch.from_numpy(model.weights_).log() + volume,
    }


class Mixture(nn.Module):
    """Rows, shape (n, size) -> their negative log-density, shape (n,)."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        whiten = tensors["whiten"]
        # Rows are centred first, so that float32 keeps its precision.
        middle = torch.linalg.solve(whiten[0].T, tensors["centres"][0, 0])
        self.middle, self.weights = nn.Buffer(middle.float()), nn.Buffer(tensors["weights"].float())
        self.centres = nn.Buffer((tensors["centres"][:, 0] - middle @ whiten).flatten().float())
        self.whiten = nn.Buffer(whiten.transpose(0, 1).flatten(1).float())

    def forward(self, rows: Tensor) -> Tensor:
        offsets = (rows - self.middle) @ self.whiten - self.centres
        squares = offsets.square().reshape(-1, len(self.weights), len(self.middle)).sum(2)
        return -(self.weights - squares / 2).logsumexp(1)
