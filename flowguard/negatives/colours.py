"""Palettes for negatives, taken from real pictures."""

import torch
from torch import Tensor

from flowguard.negatives.dice import Dice

PALETTE = 32


def palette_of(dice: Dice, real: Tensor) -> Tensor:
    """Pixels of one or two real pictures, some changed; shape (n, channels, PALETTE)."""
    picked = some_of(
        dice, torch.cat([real, real.roll(dice.pick([0, 1]), 0)], 2).flatten(2), PALETTE
    )
    if dice.one_in(2):
        # Tints from all over the batch, at any brightness, as a thief without a palette has.
        mixed = picked.gather(0, dice.indices(len(real), 1, PALETTE).expand_as(picked))
        tint = (mixed - mixed.mean(1, keepdim=True)) * dice.uniform(0.3, 1.2)[..., 0]
        free = tint + dice.uniform(-0.9, 0.85, PALETTE)[..., 0].mT
        picked = free.lerp(free[:, :, :1], dice.uniform(0, 0.9, PALETTE)[..., 0].mT ** 3)
    change = dice.normal(1, PALETTE) + 0.3 * dice.normal(real.shape[1], PALETTE)
    return (picked + dice.scale(0.03, 0.4)[..., 0] * change).clamp(-1, 1)


def some_of(dice: Dice, colours: Tensor, count: int) -> Tensor:
    chosen = dice.indices(colours.shape[2], 1, count)
    return colours.gather(2, chosen.expand(-1, colours.shape[1], -1))
