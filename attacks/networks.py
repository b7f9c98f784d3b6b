"""The generator and the clones that the thieves train."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = tuple[int, ...]

PUBLISHED = (128, 128, 64)


class Source(nn.Module):
    """A generator: noise, shape (n, latent) -> p, where the query is made from tanh(p)."""

    latent: int


class Perceptron(Source):
    def __init__(self, latent: int, widths: tuple[int, ...], outputs: int, scale: bool) -> None:
        super().__init__()
        self.latent, self.body = latent, nn.Sequential()
        for inputs, size in pairwise((latent, *widths)):
            self.body.extend([nn.Linear(inputs, size), nn.BatchNorm1d(size), nn.LeakyReLU(0.2)])
        self.body.append(nn.Linear(widths[-1], outputs))
        self.normalise = nn.BatchNorm1d(outputs, affine=scale)

    def forward(self, noise: Tensor) -> Tensor:
        p: Tensor = self.normalise(self.body(noise).float())
        return p


class Generator(Source):
    """MAZE's generator of images.

    `widths` are the channels of the first grid, and after each doubling of its size.
    """

    def __init__(
        self, shape: Shape, latent: int, widths: tuple[int, ...] = PUBLISHED, scale: bool = True
    ) -> None:
        super().__init__()
        self.shape, self.latent = shape, latent
        self.start = (widths[0], *(math.ceil(side / 2 ** len(widths[1:])) for side in shape[1:]))
        self.project = nn.Linear(latent, math.prod(self.start))
        self.body = nn.Sequential(nn.BatchNorm2d(widths[0]))
        for inputs, outputs in pairwise(widths):
            self.body.extend(
                [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1)]
            )
            self.body.extend([nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2, inplace=True)])
        self.body.append(nn.Conv2d(widths[-1], shape[0], 3, padding=1))
        self.normalise = nn.BatchNorm2d(shape[0], affine=scale)

    def forward(self, noise: Tensor) -> Tensor:
        x = self.project(noise).view(-1, *self.start).contiguous(memory_format=torch.channels_last)
        p: Tensor = self.normalise(self.body(x).float())
        return p[:, :, : self.shape[1], : self.shape[2]]


def _unit(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _unit(inputs, outputs, stride), nn.ReLU(), _unit(outputs, outputs)
        )
        self.skip = nn.Identity() if stride == 1 else _unit(inputs, outputs, stride, size=1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.skip(x))


def resnet18(shape: Shape, classes: int) -> nn.Sequential:
    """The clone of the published attacks, in its form for small images."""
    network, inputs = nn.Sequential(_unit(shape[0], 64), nn.ReLU()), 64
    for outputs in (64, 128, 256, 512):
        network.extend(
            [Residual(inputs, outputs, outputs // inputs), Residual(outputs, outputs, 1)]
        )
        inputs = outputs
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)])


def small_cnn(shape: Shape, classes: int) -> nn.Sequential:
    """A clone with about a hundredth of ResNet-18's work. It stops shrinking at 4x4."""
    network, channels, side = nn.Sequential(), shape[0], min(shape[1:])
    for outputs, shrinks in ((32, True), (48, True), (48, False), (96, True), (96, False)):
        stride = 2 if shrinks and side > 4 else 1
        network.extend([_unit(channels, outputs, stride), nn.ReLU(inplace=True)])
        channels, side = outputs, math.ceil(side / stride)
    return network.extend([nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, classes)])


def small_clone(shape: Shape, classes: int) -> nn.Sequential:
    """For images or, with a shape of one dimension, for records."""
    if len(shape) > 1:
        return small_cnn(shape, classes)
    hidden = (nn.Linear(shape[0], 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(128, classes))
