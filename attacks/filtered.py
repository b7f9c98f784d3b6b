"""MAZE and DisGUIDE with the generator's fine grain hidden behind a filter."""

import io
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from flowguard.attacks.disguide import DisGuide
from flowguard.attacks.domains import Domain, Images
from flowguard.attacks.generative import Generative
from flowguard.attacks.maze import Maze
from flowguard.attacks.networks import Shape
from flowguard.attacks.synthetic import blur
from flowguard.flow.velocity import centred, to_bytes

QUALITY = 75


def upsample(x: Tensor) -> Tensor:
    """Halved, and scaled up again."""
    scaled: Tensor = functional.interpolate(
        functional.avg_pool2d(x, 2), x.shape[2:], mode="bicubic"
    )
    return scaled.clamp(-1, 1)


def jpeg(x: Tensor) -> Tensor:
    """The gradient passes as if nothing had changed."""
    copies = []
    for pixels in to_bytes(x).permute(0, 2, 3, 1).squeeze(3).numpy():
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=QUALITY)
        copies.append(np.atleast_3d(np.asarray(Image.open(file))))
    coded = centred(torch.from_numpy(np.stack(copies)).permute(0, 3, 1, 2))
    return coded.to(x.device) + x - x.detach()


class FilteredImages(Images):
    def __init__(self, shape: Shape, apply: Callable[[Tensor], Tensor]) -> None:
        super().__init__(shape)
        self.apply = apply

    def relaxed(self, x: Tensor) -> Tensor:
        return self.apply(x)


class Filtered(Generative):
    targets = frozenset({"image"})
    retrains = True
    filter: ClassVar[Callable[[Tensor], Tensor]]

    def images(self, shape: Shape) -> Domain:
        return FilteredImages(shape, type(self).filter)


class MazeBlurred(Filtered, Maze):
    name, filter = "maze-blurred", blur


class MazeUpsampled(Filtered, Maze):
    name, filter = "maze-upsampled", upsample


class MazeJpeg(Filtered, Maze):
    name, filter = "maze-jpeg", jpeg


class DisGuideBlurred(Filtered, DisGuide):
    name, filter = "disguide-blurred", blur


class DisGuideUpsampled(Filtered, DisGuide):
    name, filter = "disguide-upsampled", upsample


class DisGuideJpeg(Filtered, DisGuide):
    name, filter = "disguide-jpeg", jpeg
