"""Cut large images into tiles, so that small networks can read every pixel at full detail."""

import math

import torch
from torch import Tensor
from torch.nn import functional

LARGEST_WHOLE = 64
TILE = 32
OVERVIEW_SHARE = 0.25


class Tiling:
    """A small image is its own tile. A large one has tiles that cover it, then an overview."""

    def __init__(self, shape: tuple[int, ...], allowed: bool = True) -> None:
        channels, *self.sides = shape
        self.cuts = allowed and max(self.sides) > LARGEST_WHOLE
        height, width = (min(TILE, side) if self.cuts else side for side in self.sides)
        self.shape = (channels, height, width)
        self.rows, self.columns = _spans(self.sides[0], height), _spans(self.sides[1], width)
        self.count = len(self.rows) // height * (len(self.columns) // width) + self.cuts

    def __call__(self, images: Tensor) -> Tensor:
        """Floats, shape (n * count, *shape)."""
        if not self.cuts:
            return images
        channels, height, width = self.shape
        even = [len(self.rows), len(self.columns)] == self.sides
        spread = images if even else images[:, :, self.rows][:, :, :, self.columns]
        grid = (channels, len(self.rows) // height, height, len(self.columns) // width, width)
        tiles = spread.reshape(-1, *grid).permute(0, 2, 4, 1, 3, 5)
        tiles = tiles.reshape(-1, self.count - 1, *self.shape)
        return torch.cat([tiles, self._overview(spread)[:, None]], dim=1).flatten(0, 1)

    def pooled(self, values: Tensor) -> list[Tensor]:
        """From a value for each tile to the mean over each image's tiles, and its overview's."""
        if not self.cuts:
            return [values]
        grouped = values.reshape(-1, self.count, *values.shape[1:])
        return [grouped[:, :-1].mean(1), grouped[:, -1]]

    def draw(self, images: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """`count` tiles from anywhere in uint8 `images`."""
        chosen = torch.randint(len(images), (count,), generator=generator)
        if not self.cuts:
            return images[chosen]
        (_, height, width), tiles = self.shape, []
        draws = torch.rand(count, 3, generator=generator).tolist()
        for row, (kind, down, across) in zip(chosen.tolist(), draws, strict=True):
            top, left = int(down * (self.sides[0] - height)), int(across * (self.sides[1] - width))
            if kind < OVERVIEW_SHARE:
                tiles.append(self._overview(images[row][None].float())[0].round().byte())
            else:
                tiles.append(images[row, :, top : top + height, left : left + width])
        return torch.stack(tiles)

    def _overview(self, images: Tensor) -> Tensor:
        window = (len(self.rows) // self.shape[1], len(self.columns) // self.shape[2])
        if images.shape[2:] != (len(self.rows), len(self.columns)):
            images = images[:, :, self.rows][:, :, :, self.columns]
        return functional.avg_pool2d(images, window)


def _spans(side: int, tile: int) -> Tensor:
    """The positions of tile after tile along one side; they overlap where they must."""
    starts = torch.linspace(0, side - tile, math.ceil(side / tile)).round().long()
    return (starts[:, None] + torch.arange(tile)).flatten()
