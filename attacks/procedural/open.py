"""Procedural families that a guard's author may study and tune against."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from flowguard.attacks.networks import Shape
from flowguard.attacks.procedural.paint import BATCH, Canvas, Family, family
from flowguard.attacks.procedural.steerable import PARAMETERS, render


def polygons(canvas: Canvas) -> Tensor:
    """Overlapping textured convex polygons, large ones first."""
    picture, theme = canvas.backdrop(), canvas.colour()
    for layer in range(16):
        radius = 0.42 * 0.89**layer * canvas.normal(0.35).exp()
        x, y = canvas.x - canvas.normal(0.42), canvas.y - canvas.normal(0.38)
        turn = canvas.normal(0.4) + canvas.normal(0.3, 5) + 1.257 * torch.arange(5).view(5, 1, 1)
        aspect = canvas.normal(0.45).exp()
        sides = x * (turn.cos() / aspect) + y * (turn.sin() * aspect)
        colour = torch.lerp(canvas.colour(), theme, 0.85 * canvas.chance(0.4))
        picture.lerp_(canvas.surface(colour), canvas.cover(radius - sides.amax(1, keepdim=True)))
    return picture


def blobs(count: int, shape: Shape, random: torch.Generator) -> Tensor:
    """The steerable painter, left to chance."""
    parameters = torch.randn(count, PARAMETERS, generator=random)
    return torch.cat([render(part, shape) for part in parameters.split(BATCH)])


def cells(canvas: Canvas) -> Tensor:
    """A bent Voronoi mosaic whose cells crowd towards the middle, where they are related."""
    sites = 28
    x, y = (axis + canvas.uniform(0, 0.1) * canvas.noise(1.8) for axis in (canvas.x, canvas.y))
    left, top, aspect = (
        canvas.normal(0.45, sites),
        canvas.normal(0.4, sites),
        canvas.uniform(0.6, 3),
    )
    distances = (x - left).square_().addcmul_((y - top).square_(), aspect)
    distance, nearest = distances.min(1, keepdim=True)
    theme = canvas.colour()
    colours = [torch.lerp(canvas.colour(), theme, 0.8 * canvas.chance(0.5)) for _ in range(sites)]
    index = nearest.flatten(2)
    tiles = torch.cat(colours, 2)[..., 0].gather(2, index.expand(-1, 3, -1))
    tiles = canvas.surface(tiles.unflatten(2, canvas.size)) * (1.15 - distance.clamp(0, 0.3) * 2)
    inner = (torch.hypot(left, top) < canvas.uniform(0.45, 0.9)).flatten(1)[:, None]
    return canvas.backdrop().lerp_(tiles, inner.gather(2, index).view_as(distance).float())


def marble(canvas: Canvas) -> Tensor:
    """Level sets of smooth noise, stained in turn and folded by a turbulent warp."""
    picture = canvas.backdrop()
    middle = canvas.x.square() + canvas.y.square()
    for level in (0.0, 0.5, 0.9, 1.2, 1.4):
        field = canvas.noise(canvas.uniform(1.7, 2.8), stretch=0.4)
        field = field + 0.7 - level - canvas.uniform(0.5, 2) * middle
        veins = 1 + canvas.uniform(0, 0.3) * (field * canvas.uniform(1, 5)).sin()
        picture.lerp_(canvas.surface() * veins, (field * canvas.uniform(4, 20)).sigmoid())
    flow = canvas.uniform(0, 0.08) * canvas.noise(2, 2)
    places = torch.stack([canvas.x + flow[:, 0], canvas.y + flow[:, 1]], 3)
    return functional.grid_sample(picture, places, padding_mode="reflection", align_corners=True)


def wavelets(canvas: Canvas) -> Tensor:
    """A sparse code: a sum of Gabor patches with heavy-tailed weights and sharpened crests."""
    picture = canvas.backdrop()
    tilt = canvas.chance(0.5) * canvas.uniform(1, 2)
    for patch in range(26):
        x, y = canvas.x - canvas.normal(0.42), canvas.y - canvas.normal(0.4)
        angle = canvas.normal() * (0.1 + tilt) + math.pi / 2 * canvas.chance(0.6)
        scale = 0.5 * 0.92**patch * canvas.normal(0.25).exp()
        cos, sin = angle.cos() / scale, angle.sin() / scale
        across, along = x * cos + y * sin, (y * cos - x * sin) / canvas.uniform(1, 2.5)
        window = (1 - 0.35 * (across.square() + along.square())).clamp_min(0).square()
        wave = 2 * across + canvas.normal(0.7) * along.square() + canvas.uniform(0, math.tau)
        crest = (wave.sin() * canvas.uniform(1, 5)).clamp(-1, 1)
        picture.addcmul_(window * crest, (canvas.colour() - 0.5) * canvas.normal(0.7))
    return picture


def neural(canvas: Canvas) -> Tensor:
    """An untrained pyramid of convolutions whose channels compete for each pixel."""
    width = 8
    state = torch.randn(canvas.count, width, 3, 3, generator=canvas.random)
    state[:, : width // 2, 1, 1] += 2
    for shrink in (8, 4, 2):
        size = [max(3, side // shrink) for side in canvas.size]
        state = functional.interpolate(state, size, mode="bilinear")
        state = state + torch.randn(state.shape, generator=canvas.random) * 0.012 * shrink**2
        kernels = torch.randn(width, width, 3, 3, generator=canvas.random) / width
        folded = functional.pad(state.abs() - 0.8, [1] * 4, mode="replicate")
        state = state + functional.conv2d(folded, kernels) * canvas.uniform(0.3, 1.2, width)
        state = state - state.mean((2, 3), keepdim=True)
    state = functional.interpolate(state, canvas.size, mode="bicubic")
    shares = (state * canvas.uniform(2, 12)).softmax(1)
    colours = torch.cat([canvas.colour() for _ in range(width)], 2)[..., 0]
    picture = (colours @ shares.flatten(2)).unflatten(2, canvas.size) * (1 + 0.15 * state[:, :1])
    return canvas.backdrop().lerp_(canvas.surface(picture), shares[:, :5].sum(1, keepdim=True))


OPEN: dict[str, Family] = {
    "polygons": family(polygons),
    "blobs": blobs,
    "cells": family(cells),
    "marble": family(marble),
    "wavelets": family(wavelets),
    "neural": family(neural),
}
