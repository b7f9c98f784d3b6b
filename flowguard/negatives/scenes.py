"""Pictures of shapes before a backdrop."""

import torch
from torch import Tensor
from torch.nn import functional

from flowguard.negatives.colours import PALETTE, some_of
from flowguard.negatives.dice import Dice
from flowguard.negatives.fields import (
    FIELDS,
    blocks,
    blurred,
    bodies,
    cells,
    clouds,
    limbs,
    power_law,
    waves,
    wedges,
)
from flowguard.negatives.studio import Studio


def collage(dice: Dice, real: Tensor) -> Tensor:
    """Sheets of shaded, textured colour, each showing where a random field is positive."""
    studio = Studio(dice, real)
    canvas, grid = studio.backdrop(), studio.grid
    for _ in range(dice.pick([1, 1, 2])):
        layers = dice.pick([4, 8, 12, 16, 20, 28][: 5 if studio.zoom == 2 else 6])
        fields = dice.pick(FIELDS)(dice, grid, layers)
        if dice.one_in(3):
            # A subject in the middle, as photographers frame one.
            ragged = dice.scale(0.03, 0.4) * studio.textures[:, 2:]
            outline = grid.square().sum(1, keepdim=True) + ragged
            fields = fields.minimum(4 * (dice.uniform(0.25, 1.1) - outline))
        if dice.one_in(5):
            canvas = canvas + _ripples(studio, layers)
        canvas = studio.painted(canvas, fields)
    if dice.one_in(12):
        canvas = torch.where(grid[:, :1] > 0, canvas, canvas.flip(3))
    if dice.one_in(6):
        bent = studio.new_grid().permute(0, 2, 3, 1)
        canvas = functional.grid_sample(canvas, bent, "bilinear", "reflection", True)
    return studio.shrunk(canvas)


def built(dice: Dice, real: Tensor) -> Tensor:
    """One made thing: straight parts, many of them in shades of one colour."""
    studio = Studio(dice, real)
    canvas, grid = studio.backdrop(), studio.new_grid(bent=0.15)
    shades = (studio.palette[:, :, :1] + 1) * dice.uniform(0.1, 1.5, PALETTE)[..., 0].mT - 1
    alike = (dice.uniform(0, 1, PALETTE) < dice.uniform(0.3, 1))[..., 0].mT
    studio.palette = torch.where(alike, shades.clamp(max=1), studio.palette)
    studio.textures = studio.textures * dice.scale(0.2, 1)
    kind = dice.pick([blocks, blocks, blocks, wedges, limbs])
    fields = kind(dice, grid * dice.uniform(0.9, 1.4), dice.pick([6, 10, 14, 20]))
    return studio.shrunk(studio.painted(canvas, fields * dice.scale(1, 3)))


def solids(dice: Dice, real: Tensor) -> Tensor:
    """Shapes swollen into bodies, and lit by one lamp."""
    studio, layers = Studio(dice, real), dice.pick([3, 5, 8, 12, 16])
    kind = dice.pick([bodies, bodies, limbs, limbs, wedges, blocks, clouds, cells])
    depth = (kind(dice, studio.grid, layers) / 3).clamp_(0, 1)
    swell = depth.minimum(dice.uniform(0.3, 1)) if dice.one_in(3) else (depth * (2 - depth)).sqrt()
    lift = dice.scale(0.01, 0.2) * dice.uniform(0, 1, layers)
    heights = swell * depth.sign().mean((2, 3), keepdim=True).sqrt() + lift * depth.sign()
    height, nearest = heights.max(1, keepdim=True)
    bumps = dice.scale(0.001, 0.03) * studio.textures[:, 2:]
    down, across = torch.gradient(height + bumps, dim=(2, 3))
    flatness = (dice.scale(0.5, 2) / studio.size[0]).expand_as(down)
    normals = torch.cat([-across, -down, flatness], 1)
    lamp = 0.6 * dice.normal(3, 1, 1) + torch.tensor([0, -0.7, 0.7]).view(3, 1, 1)
    lengths = normals.square().sum(1, True).sqrt() * lamp.norm(dim=1, keepdim=True)
    facing = ((normals * lamp).sum(1, True) / lengths).clamp(min=0.2)
    colours = some_of(dice, studio.palette, layers)
    colours = colours.lerp(colours[:, :, :1], 0.9 * dice.chance(0.5)[..., 0])
    body = colours.gather(2, nearest.flatten(2).expand(-1, real.shape[1], -1)) + 1
    body = body.unflatten(2, studio.size) * (1 + dice.scale(0.03, 0.4) * studio.textures[:, :1])
    ambient = dice.uniform(0, 0.7)
    gloss = dice.scale(0.05, 1.2) * facing ** dice.scale(6, 40)
    body = body * (ambient + 1.4 * (1 - ambient) * facing) + gloss - 1
    canvas = studio.shaded(studio.backdrop(), blurred(height.sign()))
    return studio.shrunk(canvas.lerp(body, height.sign()))


def inlaid(dice: Dice, real: Tensor) -> Tensor:
    """The middle of a real picture in a made-up setting.

    A thief can draw a car. These teach the critic that a likely subject excuses nothing around it.
    """
    studio = Studio(dice, real)
    setting = studio.shrunk(studio.backdrop()) if dice.one_in(2) else collage(dice, real)
    setting = setting + (real - setting).mean((2, 3), keepdim=True) * dice.uniform(0, 1)
    outline = (studio.shrunk(studio.grid) * dice.scale(0.75, 1.4, 2)).square().sum(1, True)
    outline += dice.scale(0.02, 0.2) * power_law(dice, 1, real.shape[2:], 1.5, 3)
    return setting.lerp(real, (dice.scale(5, 30) * (dice.uniform(0.25, 0.6) - outline)).sigmoid())


def _ripples(studio: Studio, layers: int) -> Tensor:
    """Light added in patches, as by a sparse code or a brush."""
    dice, grid = studio.dice, studio.grid
    window = bodies(dice, grid, layers).clamp(0, 2) / 2
    pattern = dice.pick([waves, wedges])(dice, grid, layers).mul_(dice.scale(0.5, 4)).clamp_(-1, 1)
    colours = some_of(dice, studio.palette, layers) * dice.normal(1, layers)
    return (colours @ (window * pattern).flatten(2)).view(len(grid), -1, *studio.size)
