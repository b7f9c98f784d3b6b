"""Pictures built up from layers of shapes."""

import torch
from torch import Tensor
from torch.nn import functional

from flowguard.negatives.colours import palette_of, some_of
from flowguard.negatives.dice import Dice
from flowguard.negatives.fields import FIELDS, bodies, clouds, horizons, power_law, waves, wedges


def collage(dice: Dice, real: Tensor) -> Tensor:
    """Sheets of shaded, textured colour, each showing where a random field is positive."""
    zoom = dice.pick([1, 1.25, 1.5, 1.5, 2])
    size = (round(zoom * real.shape[2]), round(zoom * real.shape[3]))
    grid, palette = _grid(dice, size), palette_of(dice, real)
    stock = torch.cat([_texture(dice, grid), power_law(dice, 2, size, 0.6, 1.9)], 1).flatten(0, 1)
    behind = dice.pick([wedges, horizons, horizons, clouds])(dice, grid, dice.pick([1, 1, 2]))
    canvas = _painted(
        dice, None, behind + dice.scale(0.05, 1) * stock[1::3, None], grid, palette, stock
    )
    for _ in range(dice.pick([1, 1, 2])):
        layers = dice.pick([4, 8, 12, 16, 20, 28][: 5 if zoom == 2 else 6])
        fields = dice.pick(FIELDS)(dice, grid, layers)
        if dice.one_in(3):
            # A subject in the middle, as photographers frame one.
            outline = grid.square().sum(1, keepdim=True) + dice.scale(0.03, 0.4) * stock[2::3, None]
            fields = fields.minimum(4 * (dice.uniform(0.25, 1.1) - outline))
        if dice.one_in(5):
            canvas = canvas + _ripples(dice, grid, palette, layers)
        canvas = _painted(dice, canvas, fields, grid, palette, stock)
    if dice.one_in(12):
        canvas = torch.where(grid[:, :1] > 0, canvas, canvas.flip(3))
    if dice.one_in(6):
        bent = _grid(dice, size).permute(0, 2, 3, 1)
        canvas = functional.grid_sample(canvas, bent, "bilinear", "reflection", True)
    mode = dice.pick(["area", "bilinear", "bicubic", "bicubic"])
    small: Tensor = functional.interpolate(
        canvas, real.shape[2:], mode=mode, antialias=mode != "area"
    )
    return small


def _painted(
    dice: Dice, canvas: Tensor | None, fields: Tensor, grid: Tensor, palette: Tensor, stock: Tensor
) -> Tensor:
    """The canvas under one layer for each field. With no canvas, a first layer covers all."""
    soft = dice.chance(0.2, dice.pick([1, fields.shape[1]]))
    sharpness = torch.where(
        soft,
        dice.scale(0.5, 3, fields.shape[1]),
        dice.scale(3, 25) * dice.scale(1, 2, fields.shape[1]),
    )
    masks = (sharpness * fields).clamp_(-12, 12).sigmoid_()
    if dice.one_in(5):
        masks *= dice.uniform(0.3, 1, fields.shape[1])
    if canvas is None:
        masks, fields = (functional.pad(x, (0, 0, 0, 0, 1, 0), value=1) for x in (masks, fields))
    layers, clear, shown = masks.shape[1], torch.ones_like(masks[:, 0]), torch.empty_like(masks)
    for layer in reversed(range(layers)):
        shown[:, layer] = masks[:, layer] * clear
        clear = (clear - shown[:, layer]).clamp_(min=1e-6)
    light = (dice.normal(layers, 2) @ grid.flatten(2)).view_as(shown) * dice.scale(0.04, 0.4)
    light += (
        stock[dice.indices(len(stock), layers)]
        * dice.scale(0.15, 1, layers)
        * dice.scale(0.07, 0.5)
    )
    if dice.one_in(2):
        relief = dice.normal(dice.pick([1, layers]), 1, 1) * dice.scale(0.03, 0.3)
        light += relief * (fields.clamp(0, 3).sqrt() - 1)
    colours = some_of(dice, palette, layers)
    # Light is either added as grey, or reflected in proportion to each colour.
    gains = torch.ones_like(colours) if dice.one_in(3) else colours + 1
    paint: Tensor = colours @ shown.flatten(2) + gains @ (shown * light).flatten(2)
    paint, clear = paint.unflatten(2, shown.shape[2:]), clear[:, None]
    if canvas is None:
        return paint
    if dice.one_in(3):
        fall = (dice.pick([1, 2, 3]), dice.pick([-1, 0, 1, 2]))
        canvas = (canvas + 1) * (1 - dice.uniform(0, 0.7) * (1 - clear).roll(fall, (2, 3))) - 1
    return canvas * clear + paint


def _ripples(dice: Dice, grid: Tensor, palette: Tensor, layers: int) -> Tensor:
    """Light added in patches, as by a sparse code or a brush."""
    window = bodies(dice, grid, layers).clamp(0, 2) / 2
    pattern = dice.pick([waves, wedges])(dice, grid, layers).mul_(dice.scale(0.5, 4)).clamp_(-1, 1)
    colours = some_of(dice, palette, layers) * dice.normal(1, layers)
    return (colours @ (window * pattern).flatten(2)).view(len(grid), -1, *grid.shape[2:])


def _grid(dice: Dice, size: tuple[int, int]) -> Tensor:
    axes = torch.linspace(-1, 1, size[1]), torch.linspace(-1, 1, size[0])
    grid = torch.stack(torch.meshgrid(*axes, indexing="xy"))
    grid = grid + power_law(dice, 2, size, 1.5, 3.5) * dice.scale(0.01, 0.2) * dice.chance(0.6)
    if dice.one_in(8):
        grid = grid / (1.3 + grid[:, 1:].clamp(min=-1))
    return grid


def _texture(dice: Dice, grid: Tensor) -> Tensor:
    if dice.one_in(4):
        return dice.pick(FIELDS)(dice, 3 * grid, 1).tanh()
    return power_law(dice, 1, grid.shape[2:], 0.3, 2)
