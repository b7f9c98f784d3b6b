"""A differentiable painter, so that a generator network can steer what is painted."""

import math
from functools import cache

import torch
from torch import Tensor

from flowguard.attacks.networks import Shape
from flowguard.attacks.procedural.paint import develop, grid, to_rgb

BLOBS, TRAITS, WAVES = 14, 11, 96
PARAMETERS: int = 8 + BLOBS * TRAITS + 2 * WAVES


@cache
def _waves(shape: Shape) -> Tensor:
    """Plane waves with equal energy in each octave, which sum to 1/f noise: (WAVES, h, w)."""
    x, y = grid(shape)
    index = torch.arange(float(WAVES)).view(-1, 1, 1)
    # Steps of the golden angle spread the directions evenly at every scale.
    angle, frequency = 2.39996 * index, 3 * 14 ** (index / WAVES)
    phase = frequency * (x * angle.cos() + y * angle.sin()) + index.square()
    return torch.sin(phase) * math.sqrt(2 / WAVES)


def _colour(values: Tensor) -> Tensor:
    scale, centre = torch.tensor([[1.3, 0.33, 0.15], [-0.1, 0.12, 0.0]]).view(2, 3, 1, 1)
    return to_rgb(values * scale + centre).sigmoid()


def render(parameters: Tensor, shape: Shape) -> Tensor:
    """Shaded blobs, large to small: (n, PARAMETERS), about N(0, 1) -> (n, *shape) in [-1, 1]."""
    x, y = grid(shape)
    scene, blobs, weights = parameters.float().split([8, BLOBS * TRAITS, 2 * WAVES], 1)
    grain, ripple = torch.tensordot(weights.unflatten(1, (2, WAVES)), _waves(shape), 1).split(1, 1)
    above, below, horizon, roughness = scene[..., None, None].split([3, 3, 1, 1], 1)
    roughness = roughness.sigmoid()
    ground = (10 * (y - 0.5 * horizon) + 2 * roughness * ripple).sigmoid()
    picture = torch.lerp(_colour(above + 0.3), _colour(below), ground)
    layers = blobs.unflatten(1, (BLOBS, TRAITS))[..., None, None].unbind(1)
    for index, traits in enumerate(layers):
        left, top, angle, width, height, edge, shade, rough = traits[:, 3:].split(1, 1)
        radius = 0.45 * 0.88**index
        across, down = x - 0.4 * left, y - 0.38 * top
        cos, sin = (0.7 * angle).cos(), (0.7 * angle).sin()
        width, height = radius * width.tanh().exp(), 0.8 * radius * height.tanh().exp()
        u = across * (cos / width) + down * (sin / width)
        v = down * (cos / height) - across * (sin / height)
        inside = 1 - u * u - v * v + 0.15 * rough * ripple
        # The floor keeps denormal numbers, which are slow, out of the backward pass.
        opacity = (inside * (2 + 8 * edge.sigmoid())).clamp_min(-15).sigmoid()
        colour = _colour(0.8 * traits[:, :3] + 0.45 * layers[0][:, :3] * (index > 0))
        picture = torch.lerp(picture, colour * (1 + 0.2 * (shade.tanh() - 0.5) * v), opacity)
    return develop(picture * (1 + 0.2 * roughness.square() * grain), shape)
