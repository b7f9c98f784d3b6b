"""The velocity field for encoded records, as an estimate of the record behind a noisy one."""

import torch
from torch import Tensor, nn

BLOCKS = 3
LEAST_NOISE = 0.03
MOST_NOISE = 30.0


class Denoiser(nn.Module):
    """x_t / t is a record plus noise of spread (1 - t) / t; the network predicts the record."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Linear(size + 1, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Linear(width, width)) for _ in range(BLOCKS)
        )
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(width, size))

    def denoised(self, x_t: Tensor, t: Tensor) -> Tensor:
        """E[x_1 | x_t], shape (n, size), for times of shape (n,) or (1,)."""
        time = t.view(-1, 1).expand(len(x_t), 1)
        noise = ((1 - time) / time).clamp(LEAST_NOISE, MOST_NOISE)
        hidden = self.stem(torch.cat([x_t / torch.hypot(time, 1 - time), noise.log() / 2], dim=1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        x_1: Tensor = self.head(hidden)
        return x_1.float()

    def forward(self, x_t: Tensor, t: Tensor) -> Tensor:
        return (self.denoised(x_t, t) - x_t) / (1 - t.view(-1, 1)).clamp(min=LEAST_NOISE)
