"""Pictures as another photographer and camera would have taken them.

A guard that learns from these judges whether a query is a photograph, more than whose it is.
"""

import torch
from torch import Tensor
from torch.nn import functional

from flowguard.negatives.dice import Dice
from flowguard.queries.copies import LEAST_SIDE

GROUP = 16
ZOOMS = (0.5, 0.6, 0.7, 0.85, 1, 1.2, 1.5, 2)


def reframed(pictures: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Pictures in [-1, 1], a share of them zoomed, moved and graded."""
    if max(pictures.shape[2:]) < LEAST_SIDE:
        return pictures
    parts = []
    for part in pictures.split(GROUP):
        dice = Dice(len(part), generator)
        parts.append(_graded(dice, _zoomed(dice, part)) if dice.one_in(1 / share) else part)
    return torch.cat(parts)


def turned(pictures: Tensor, generator: torch.Generator) -> Tensor:
    """Some mirrored, upside down, on their side, or with their colours exchanged."""
    dice = Dice(len(pictures), generator)
    pictures = torch.where(dice.chance(0.5), pictures.flip(3), pictures)
    pictures = torch.where(dice.chance(0.15), pictures.flip(2), pictures)
    if pictures.shape[2] == pictures.shape[3]:
        pictures = torch.where(dice.chance(0.15), pictures.mT, pictures)
    return torch.where(dice.chance(0.1), pictures.roll(dice.pick([1, 2]), 1), pictures)


def _zoomed(dice: Dice, x: Tensor) -> Tensor:
    """Sharpened as much as enlarging has blurred it, and mirrored where it ends."""
    zoom, size = dice.pick(ZOOMS), x.shape[2:]
    scaled = [max(2, round(zoom * side)) for side in size]
    x = functional.interpolate(x, scaled, mode="bicubic", antialias=True)
    blurred = functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
    x = x.lerp(blurred, dice.uniform(-0.7 * zoom**2, 0))
    for axis, side, own in zip((2, 3), size, scaled, strict=True):
        start = dice.pick(range(min(0, own - side) - side // 8, max(0, own - side) + side // 8 + 1))
        places = torch.arange(start, start + side).abs()
        x = x.index_select(axis, (own - 1 - (own - 1 - places).abs()).clamp(min=0))
    return x


def _graded(dice: Dice, x: Tensor) -> Tensor:
    x = x.lerp(x.mean(1, keepdim=True), dice.uniform(-1, 0.3))
    curve = dice.scale(0.7, 1.8) * dice.scale(0.5, 2, x.shape[1]) ** dice.uniform(0, 1)
    return 2 * ((x + 1) / 2).clamp(1e-4, 1).pow(curve) - 1
