"""A Gaussian mixture as plain tensors, so that serving needs no scikit-learn."""

import math
import warnings

import torch
from torch import Tensor

# Enough rows for each component's full covariance.
ROWS_A_COMPONENT = 1500
VARIANCE_FLOOR = 1e-3


def fit_mixture(rows: Tensor, most: int, seed: int) -> dict[str, Tensor]:
    """Each component's whitening matrix, whitened mean, and log weight with its normaliser."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    count, size = rows.shape
    components = max(1, min(most, count // ROWS_A_COMPONENT))
    model = GaussianMixture(components, reg_covar=VARIANCE_FLOOR, max_iter=40, random_state=seed)
    # Calibration sets the rate, so a mixture that could still improve a little is no fault.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(rows.double().numpy())
    whiten = torch.from_numpy(model.precisions_cholesky_)
    volume = whiten.diagonal(dim1=1, dim2=2).log().sum(1) - size / 2 * math.log(2 * math.pi)
    mixture = {
        "whiten": whiten,
        "centres": torch.from_numpy(model.means_)[:, None] @ whiten,
        "weights": torch.from_numpy(model.weights_).log() + volume,
    }
    landmarks = (-_log_density(mixture, rows)).quantile(torch.tensor([0.5, 0.99]).double())
    return mixture | {"landmarks": landmarks}


def surprise(mixture: dict[str, Tensor], rows: Tensor) -> Tensor:
    """-log density, scaled to 0 at the fitted rows' median and 1 at their 99th percentile."""
    median, rare = mixture["landmarks"].unbind()
    return (-_log_density(mixture, rows) - median) / (rare - median).clamp(min=1)


def _log_density(mixture: dict[str, Tensor], rows: Tensor) -> Tensor:
    offsets = rows.double() @ mixture["whiten"] - mixture["centres"]
    return (mixture["weights"][:, None] - offsets.square().sum(2) / 2).logsumexp(0)
