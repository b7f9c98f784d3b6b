"""An attack: send black and white pixels at random."""

import torch
from torch import Tensor

from flowguard.attacks.contract import Sampler


class Speckle(Sampler):
    targets = frozenset({"image"})

    def draw(self, count: int, random: torch.Generator) -> Tensor:
        return 255 * torch.randint(2, (count, *self.shape), generator=random, dtype=torch.uint8)
