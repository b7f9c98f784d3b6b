"""What every procedural family shares: a palette, textures and a camera's finish."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from flowguard.attacks.networks import Shape

Family = Callable[[int, Shape, torch.Generator], Tensor]

OVERSAMPLING = 1.5
# Pictures painted at once: few enough to stay in the processor's cache.
BATCH = 64
# Brightness, orange against blue, and green against magenta, as rows of RGB.
OPPONENTS = torch.tensor([[1.0, 1.0, 1.0], [0.9, 0.1, -1.0], [-0.6, 0.7, -0.4]])


def grid(shape: Shape) -> tuple[Tensor, Tensor]:
    """Oversampled coordinates in [-1, 1]: x rightwards, shape (w,), and y downwards, (h, 1)."""
    rows, columns = (torch.linspace(-1, 1, round(OVERSAMPLING * side)) for side in shape[1:])
    return columns, rows[:, None]


def to_rgb(opponents: Tensor) -> Tensor:
    """Opponent colours along the second axis as red, green and blue."""
    return torch.einsum("no...,oc->nc...", opponents, OPPONENTS).contiguous()


def develop(pictures: Tensor, shape: Shape) -> Tensor:
    """Oversampled RGB in about [0, 1], scaled down as a photograph is: (n, *shape) in [-1, 1]."""
    if shape[0] == 1:
        pictures = pictures.mean(1, keepdim=True)
    small: Tensor = functional.interpolate(pictures, shape[1:], mode="bicubic", antialias=True)
    return (2 * small - 1).clamp(-1, 1)


class Canvas:
    """Random draws for n pictures, each of which broadcasts to (n, 3, h, w). White is 1."""

    def __init__(self, count: int, shape: Shape, random: torch.Generator) -> None:
        self.count, self.random = count, random
        self.x, self.y = grid(shape)
        self.size = (len(self.y), len(self.x))
        self.saturation = self.uniform(0.4, 1.4)
        self.warmth = 0.025 + self.normal(0.035)

    def uniform(self, low: float = 0, high: float = 1, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(self.count, channels, 1, 1, generator=self.random)

    def normal(self, deviation: float = 1, channels: int = 1) -> Tensor:
        return deviation * torch.randn(self.count, channels, 1, 1, generator=self.random)

    def chance(self, probability: float) -> Tensor:
        return (self.uniform() < probability).float()

    def choice(self, options: Tensor) -> Tensor:
        """One row of `options` for each picture."""
        return options[torch.randint(len(options), (self.count,), generator=self.random)]

    def colour(self) -> Tensor:
        """Mostly muted, between orange and blue, and now and then vivid."""
        light = self.uniform(0.03, 0.92)
        vivid = self.saturation * (1 + 2 * self.chance(0.15)) * (light * (1 - light) * 4).sqrt()
        warm, green = self.warmth + self.normal(0.06) * vivid, self.normal(0.035) * vivid
        return to_rgb(torch.cat([light, warm, green], 1)).clamp(0, 1)

    def noise(self, slope: float | Tensor = 1, channels: int = 1, stretch: float = 0) -> Tensor:
        """Fields of unit variance with amplitude 1 / f^slope, longer one way by `stretch`."""
        down, across = torch.fft.fftfreq(self.size[0])[:, None], torch.fft.rfftfreq(self.size[1])
        aspect, shear = self.normal(stretch).exp(), self.normal(stretch)
        frequency = torch.hypot((down + shear * across) * aspect, across / aspect)
        amplitude = (-slope * (frequency + 0.01).log()).exp() * (frequency > 0)
        amplitude = amplitude / amplitude.square().sum((2, 3), keepdim=True).sqrt()
        white = torch.randn(self.count, channels, *frequency.shape[2:], 2, generator=self.random)
        spectrum = torch.view_as_complex(white) * amplitude / 2
        fields: Tensor = torch.fft.irfft2(spectrum, self.size, norm="forward")
        return fields

    @cached_property
    def _textures(self) -> Tensor:
        return self.noise(self.uniform(0.7, 1.8), 2, stretch=0.5).flatten(0, 1)[:, None]

    def texture(self) -> Tensor:
        """Like `noise`, but drawn from a stock, so that a picture can afford many."""
        return self.choice(self._textures)

    def surface(self, colour: Tensor | None = None) -> Tensor:
        """A textured colour under uneven light."""
        colour = self.colour() if colour is None else colour
        light = (1 + self.normal(0.15) * self.x) + self.normal(0.2) * self.y
        return colour * light.addcmul_(self.texture(), self.uniform(0.15, 0.55).square())

    def backdrop(self) -> Tensor:
        """Two surfaces that meet at a rough horizon, often sky above and grass or soil below."""
        sky = torch.lerp(
            torch.tensor([0.4, 0.6, 0.85]).view(3, 1, 1), torch.ones(1), self.uniform()
        )
        soil, grass = torch.tensor([[0.58, 0.48, 0.36], [0.36, 0.48, 0.22]]).view(2, 3, 1, 1)
        land = torch.lerp(soil, grass, self.uniform()) * self.uniform(0.6, 1.3)
        above = torch.lerp(self.surface(), sky, self.chance(0.35) * self.uniform(0.7, 1))
        below = self.surface(torch.lerp(self.colour(), land, self.chance(0.45)))
        horizon = self.normal(0.5) + self.normal(0.1) * self.x
        horizon = horizon + self.uniform(0, 0.5).square() * self.texture()
        return above.lerp_(below, ((self.y - horizon) * self.uniform(1.5, 6).square()).sigmoid())

    def frame(self, spread: float = 0.45, tilt: float = math.pi) -> tuple[Tensor, Tensor]:
        """Coordinates about a random point, turned by up to `tilt`."""
        x, y = self.x - self.normal(spread), self.y - self.normal(spread)
        angle = self.uniform(-tilt, tilt)
        return x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()

    def cover(self, depth: Tensor) -> Tensor:
        """The share of a pixel inside an outline, given how far inside its centre lies."""
        return (depth * (min(self.size) / 2)).add_(0.5).clamp_(0, 1)


def family(paint: Callable[[Canvas], Tensor]) -> Family:
    """Give a painter's pictures a photograph's grain, contrast and resolution."""

    def pictures(count: int, shape: Shape, random: torch.Generator) -> Tensor:
        finished = torch.empty(count, *shape)
        for start in range(0, count, BATCH):
            canvas = Canvas(min(BATCH, count - start), shape, random)
            picture = paint(canvas) + canvas.uniform(0, 0.04) * canvas.noise(0.8)
            mean = picture.mean((1, 2, 3), keepdim=True)
            spread = (picture - mean).square().mean((1, 2, 3), keepdim=True).sqrt()
            gain = (canvas.uniform(0.13, 0.32) / (spread + 0.02)).sqrt()
            exposed = (picture - mean) * gain + mean + 0.3 * (0.5 - mean)
            finished[start : start + BATCH] = develop(exposed, shape)
        return finished

    return pictures
