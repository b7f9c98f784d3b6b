"""An orthonormal basis in which photographs are nearly uncorrelated: DCT by opponent colour."""

import math

import torch
from torch import Tensor, nn


def cosines(size: int) -> Tensor:
    """The orthonormal DCT-II matrix, one frequency a row, shape (size, size)."""
    k = torch.arange(size, dtype=torch.float64)
    matrix = torch.cos(math.pi * k[:, None] * (k + 0.5) / size)
    return nn.functional.normalize(matrix, dim=1).float()


def band_averages(height: int, width: int) -> Tensor:
    """Weights that average coefficients over rings of frequency, shape (height * width, bands)."""
    radius = torch.hypot(torch.arange(height)[:, None] / height, torch.arange(width) / width)
    edges = torch.tensor([0.07, 0.15, 0.28, 0.45, 0.67, 0.92])
    rings = torch.bucketize(radius.flatten(), edges)
    members: Tensor = (rings[:, None] == rings.unique()).float()
    return members / members.sum(0)


class Spectrum(nn.Module):
    """Images <-> coefficients, both of shape (..., channels, height, width)."""

    colours: Tensor
    rows: Tensor
    columns: Tensor
    bands: Tensor

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        # The DCT of (red, green, blue) is brightness, red against blue, and green against both.
        self.register_buffer("colours", cosines(channels), persistent=False)
        self.register_buffer("rows", cosines(height), persistent=False)
        self.register_buffer("columns", cosines(width), persistent=False)
        self.register_buffer("bands", band_averages(height, width), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return _transform(images, self.colours, self.rows, self.columns)

    def inverse(self, coefficients: Tensor) -> Tensor:
        return _transform(coefficients, self.colours.T, self.rows.T, self.columns.T)

    def energies(self, coefficients: Tensor) -> Tensor:
        """The mean square in each ring, shape (..., channels, bands)."""
        return coefficients.square().flatten(-2) @ self.bands


def _transform(x: Tensor, colours: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return rows @ (colours @ x.flatten(-2)).view(x.shape) @ columns.T
