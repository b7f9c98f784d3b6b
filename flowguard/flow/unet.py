"""A small U-Net. It works from half resolution down, where convolutions are cheap."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

TIME_FEATURES = 32


class Block(nn.Module):
    """Two convolutions around a time-dependent gain and shift, added to their input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.timing = nn.Linear(TIME_FEATURES, 2 * channels)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        gain, shift = self.timing(time)[:, :, None, None].chunk(2, dim=1)
        change: Tensor = self.second(functional.silu(torch.addcmul(shift, self.first(x), 1 + gain)))
        return x + change


class UNet(nn.Module):
    """(n, inputs, height, width) and times, (n,) or (1,) -> (n, outputs, height, width)."""

    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.clock = nn.Sequential(nn.Linear(TIME_FEATURES, TIME_FEATURES), nn.SiLU())
        self.stem = nn.Conv2d(inputs, width, 4, stride=2, padding=1)
        self.encode = Block(width)
        self.down = nn.Conv2d(width, 2 * width, 2, stride=2)
        self.middle = Block(2 * width)
        self.up = nn.Conv2d(2 * width, width, 1)
        self.decode = Block(width)
        self.head = nn.Conv2d(width, 4 * outputs, 3, padding=1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        height, width = x.shape[2:]
        if height % 4 or width % 4:
            x = functional.pad(x, (0, -width % 4, 0, -height % 4))
        angles = math.pi * t[:, None] * torch.arange(1, TIME_FEATURES // 2 + 1, device=t.device)
        time = self.clock(torch.cat([angles.sin(), angles.cos()], dim=1))
        fine = self.encode(self.stem(x.contiguous(memory_format=torch.channels_last)), time)
        coarse = self.up(self.middle(self.down(fine), time))
        fine = self.decode(fine + functional.interpolate(coarse, scale_factor=2), time)
        return functional.pixel_shuffle(self.head(fine), 2)[:, :, :height, :width]
