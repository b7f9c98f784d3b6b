"""Procedural families held out from a guard's design: tuning against them spoils the test."""

import torch
from torch import Tensor
from torch.nn import functional

from flowguard.attacks.procedural.paint import Canvas, Family, family, to_rgb

# A limb is "x0 y0 x1 y1 radius paint" in hundredths of half the picture, drawn in order.
# The paints are the coat (0), a trim (1), something dark (2) and something pale (3).
SKETCHES = {
    "grazer": "-42 5 -50 75 5 0, 22 5 15 75 5 0, -62 -15 -74 35 5 2, -42 -3 20 -3 23 0,"
    "-30 5 -28 75 5 0, 28 5 36 75 5 0, 28 -10 50 -48 13 0, 52 -52 72 -30 9 0,"
    "20 -28 44 -60 4 2, 52 -60 52 -72 3 0, -42 5 -46 32 11 0",
    "antlered": "-45 20 -52 85 4 0, 15 20 12 85 4 0, -40 12 12 12 21 0, -32 20 -28 85 4 0,"
    "24 20 28 85 4 0, 24 5 36 -30 10 0, 38 -36 50 -28 10 0, 32 -42 12 -78 3 1,"
    "42 -42 62 -78 3 1, 16 -48 56 -48 4 0, -60 2 -60 16 6 3",
    "floppy face": "0 50 25 90 48 0, 0 -25 0 -5 44 0, -42 -42 -56 10 15 1, 42 -42 56 10 15 1,"
    "0 -45 0 0 7 3, 0 12 0 24 23 3, -20 -22 -20 -22 7 2, 20 -22 20 -22 7 2,"
    "-3 8 3 8 10 2, -12 33 12 33 4 2, -10 70 -10 95 16 3",
    "pointed face": "10 45 50 70 48 0, -28 -30 -40 -68 11 0, 28 -30 40 -68 11 0, -8 -8 8 -8 42 0,"
    "-5 18 5 18 14 3, -23 -14 -16 -11 6 2, 23 -14 16 -11 6 2, 0 9 0 10 4 2,"
    "-8 -45 -5 -25 3 1, 8 -45 5 -25 3 1, -15 60 -20 95 12 1",
    "perched": "-95 70 95 55 4 1, 0 25 -3 62 2 2, 12 25 14 60 2 2, -25 15 -75 45 7 1,"
    "-12 8 12 -8 27 0, 12 10 24 -8 16 3, 20 -20 30 -42 13 0, 30 -44 35 -44 15 0,"
    "45 -44 66 -40 3 2, 36 -47 36 -47 3 2, -38 18 0 -12 12 1",
    "squat": "-55 42 45 48 14 2, -28 14 22 -8 33 0, 30 -18 50 -16 21 0, 34 -36 34 -36 10 1,"
    "35 -35 35 -35 6 2, -58 8 -25 32 14 1, -25 38 -62 50 7 0, 22 15 30 50 7 0,"
    "30 50 55 55 5 1, 30 2 62 -4 5 3, -30 -8 10 -26 4 1",
    "saloon": "-72 46 72 46 13 2, -35 -12 20 -12 26 0, -68 16 68 18 24 0, -40 -15 -18 -18 11 2,"
    "4 -18 30 -14 11 2, -48 40 -48 42 18 2, 46 40 46 42 18 2, -48 41 -48 41 8 3,"
    "46 41 46 41 8 3, 72 12 84 14 6 3, -65 2 60 3 2 3",
    "lorry": "-75 50 75 50 12 2, -70 -38 20 -38 20 1, -70 -12 20 -12 20 1, -72 10 20 10 17 1,"
    "58 -15 60 22 25 0, 50 -18 70 -16 11 2, -82 30 84 34 5 2, -50 48 -50 50 16 2,"
    "50 48 50 50 16 2, -50 49 -50 49 6 3, 50 49 50 49 6 3",
    "afloat": "-150 90 150 90 55 4, -85 42 80 42 5 3, -68 26 55 26 16 1, 50 26 85 6 9 1,"
    "-75 12 75 8 5 0, -48 -2 25 -2 13 3, -30 -20 5 -20 10 3, -45 -4 25 -4 3 2,"
    "-22 -28 -24 -42 6 0, 12 -20 12 -68 2 2, -25 -20 5 -20 2 2",
    "winged": "5 0 -15 -35 6 1, -68 0 -82 -34 7 1, -70 2 10 4 8 0, -25 4 72 6 12 0,"
    "72 7 88 10 6 0, 12 8 -35 42 7 1, -88 4 -58 -2 3 1, -45 15 60 17 3 2,"
    "60 0 72 1 4 2, 0 24 16 24 6 2, -30 2 48 3 2 1",
}
LIMBS = torch.tensor(
    [[list(map(float, limb.split())) for limb in sketch.split(",")] for sketch in SKETCHES.values()]
)


def puppets(canvas: Canvas) -> Tensor:
    """Stick figures of everyday animals and vehicles, written from memory, posed and fleshed."""
    picture, limbs = canvas.backdrop(), canvas.choice(LIMBS)[..., None, None]
    for _ in range(3):
        x, y = canvas.frame(0.7)
        clutter = canvas.uniform(-0.1, 0.3) - torch.maximum(x.abs() * 0.4, y.abs())
        picture.lerp_(canvas.surface(), canvas.cover(clutter / 2) * canvas.uniform())
    x, y = canvas.frame(0.1, tilt=0.2)
    zoom, rough = canvas.uniform(0.7, 1.1), canvas.uniform(0, 0.05)
    x = x * (2 * canvas.chance(0.5) - 1) * zoom * canvas.uniform(0.9, 1.3)
    x, y = x + rough * canvas.texture(), y * zoom + rough * canvas.texture()
    coat, water = canvas.colour(), torch.tensor([0.25, 0.4, 0.52]).view(3, 1, 1)
    trim, pale = torch.lerp(coat, canvas.colour(), canvas.uniform()), canvas.uniform(0.2, 1)
    colours = [coat, trim, 0.25 * canvas.colour(), coat + pale * (0.95 - coat)]
    paints = torch.stack([*colours, torch.lerp(canvas.colour(), water, 0.6)], 1)
    fur = 1 + canvas.uniform(0.03, 0.3) * canvas.texture()
    for limb in limbs.unbind(1):
        ends = limb[:, :4] / 100 + canvas.normal(0.025, 2).repeat(1, 2, 1, 1)
        x_0, y_0, x_1, y_1 = (ends + canvas.normal(0.03, 4)).split(1, 1)
        u, v, run, rise = x - x_0, y - y_0, x_1 - x_0, y_1 - y_0
        along = ((u * run + v * rise) / (run.square() + rise.square() + 1e-6)).clamp_(0, 1)
        u, v = u - along * run, v - along * rise
        radius = limb[:, 4:5] / 100 * canvas.normal(0.15).exp()
        light = fur - (canvas.uniform(0, 0.4) * v + canvas.normal(0.12) * u) / radius
        paint = paints[torch.arange(canvas.count), limb[:, 5].flatten().long()]
        picture.lerp_(paint * light, canvas.cover(radius - (u * u + v * v).sqrt_()))
    for _ in range(5):
        x, y = canvas.frame(0.5)
        patch = canvas.cover(canvas.uniform(0, 0.1) - torch.hypot(x * 0.35, y) * 0.5)
        picture.mul_(1 + patch * canvas.normal(0.35))
    return picture


def solids(canvas: Canvas) -> Tensor:
    """Ray-cast boxes and glossy ellipsoids that pierce one another above their shadow."""
    shadow = (canvas.x / 0.8).square() + ((canvas.y - canvas.uniform(0.35, 0.7)) / 0.2).square()
    picture = canvas.backdrop() * (1 - canvas.uniform(0, 0.9) / (1 + shadow.square()))
    nearest, theme = torch.full_like(shadow, 9), canvas.colour()
    sun = functional.normalize(canvas.normal(0.5, 3) + torch.tensor([0, -0.8, -0.7]).view(3, 1, 1))
    pose = canvas.normal(1, 3) * torch.tensor([0.2, 0.8, 0.15]).view(3, 1, 1)
    for solid in range(8):
        spin = (pose + canvas.normal(0.5, 3) * canvas.chance(0.5)).view(-1, 1, 3)
        turn = torch.linalg.matrix_exp(torch.linalg.cross(spin, torch.eye(3)[None]))[
            ..., None, None
        ]
        radii = 0.58 * 0.84**solid * canvas.normal(0.45, 3).exp()
        right, down, ray = (axis / radii for axis in turn.unbind(2))
        start = right * (canvas.x - canvas.normal(0.42)) + down * (canvas.y - canvas.normal(0.3))
        lit = (turn * sun[:, None]).sum(2)
        if solid % 3 == 1:
            middle, half = -start / ray, 0.8 / ray.abs()
            depth = (middle - half).amax(1, keepdim=True)
            inside = (middle + half).amin(1, keepdim=True) - depth
            normal = (middle - half - depth).sign_().add_(1) * -ray.sign()
        else:
            speed = ray.square().sum(1, keepdim=True)
            middle = -(start * ray).sum(1, keepdim=True) / speed
            inside = middle.square() + (1 - start.square().sum(1, keepdim=True)) / speed
            depth = middle - inside.clamp_min(0).sqrt()
            normal = start.addcmul_(depth, ray)
        light = (normal * lit).sum(1, keepdim=True).clamp(0, 1)
        depth = depth - 0.08 * solid
        seen = torch.minimum(inside, nearest - depth).sign_().clamp_min_(0)
        colour = torch.lerp(canvas.colour(), theme, canvas.chance(0.5))
        gloss = canvas.uniform(0, 0.4) * light.square().square().square()
        picture.lerp_(canvas.surface(colour) * (0.45 + 0.85 * light) + gloss, seen)
        nearest.lerp_(depth, seen)
    return picture


def strokes(canvas: Canvas) -> Tensor:
    """Curved, tapering brush strokes from a few pots of paint, each thinner than the last."""
    picture = canvas.backdrop()
    pots = [canvas.surface() for _ in range(4)]
    for stroke in range(22):
        along, across = canvas.frame(0.3 + 0.012 * stroke, tilt=1 + stroke % 2)
        reach = along.div_(canvas.uniform(0.2, 0.9) * 0.96**stroke).square_()
        across.addcmul_(reach, canvas.normal(0.15))
        width = canvas.uniform(0.12, 0.4) * 0.91**stroke
        opacity = canvas.cover(width * (1 - reach.square_()) - across.abs())
        picture.lerp_(pots[stroke % 4] * (canvas.uniform(0.6, 1.4) + across), opacity)
    return picture


def relief(canvas: Canvas) -> Tensor:
    """A creased height field that rises from a plain, tinted by height and lit from one side."""
    x, y = canvas.frame(0.15)
    dome = 1 - (x * canvas.uniform(0.7, 1.4)).square() - (y * canvas.uniform(0.8, 2)).square()
    hills, creases, stain = canvas.noise(canvas.uniform(1.8, 2.6), 3, stretch=0.3).split(1, 1)
    height = dome + 0.7 * hills - 0.5 * creases.abs() + 0.25
    down, across = torch.gradient(height.clamp_min(1e-3).sqrt(), dim=(2, 3))
    down, across = down * canvas.size[0] / 3, across * canvas.size[1] / 3
    facing = 0.8 + canvas.normal(0.6) * across + (0.5 + canvas.normal(0.4)) * down
    light = 0.35 + 0.9 * (facing * (1 + down.square() + across.square()).rsqrt()).clamp_min(0)
    rock = torch.lerp(canvas.surface(), canvas.surface(), (6 * (stain + height - 1)).sigmoid())
    plain = canvas.backdrop() * (1 - canvas.uniform(0, 0.6) * (4 * height + y).sigmoid())
    return torch.lerp(plain, rock * light, canvas.cover(height / 3))


def panels(canvas: Canvas) -> Tensor:
    """A rectangle cut in two again and again, like a facade, and seen in perspective."""
    x, y = canvas.frame(0.12, tilt=0.2)
    depth = (1 + canvas.normal(0.2) * x).clamp_min(0.3)
    x, y = x / depth / canvas.uniform(0.6, 1.2), y / depth / canvas.uniform(0.35, 1)
    outline = canvas.cover(0.5 * (1 - torch.maximum(x.abs(), y.abs())))
    node = torch.zeros(canvas.count, 1, x[0].numel(), dtype=torch.long)
    u, v, picture = (x.flatten(2) + 1) / 2, (y.flatten(2) + 1) / 2, canvas.colour()[..., 0]
    spread = torch.tensor([0.2, 0.035, 0.015]).view(3, 1)
    for level in range(6):
        cut = canvas.uniform(0.15, 0.85, 2**level).mT.flatten(1)[:, None].gather(2, node)
        beyond = (v > cut).float()
        u, v = (v - beyond * cut) / torch.lerp(cut, 1 - cut, beyond), u
        node = 2 * node + beyond.long()
        steps = canvas.normal(1, 6 * 2**level).view(canvas.count, 3, -1) * spread
        steps = steps * (canvas.uniform(0, 1, 2 * 2**level).view(canvas.count, 1, -1) < 0.55)
        picture = picture + to_rgb(steps).gather(2, node.expand(-1, 3, -1))
        if level == 3:
            holes = ((u - 0.5).square() + (v - 0.5).square() < 0.17) & (node % 4 == 3)
    picture = (picture * (1 - 0.8 * holes)).unflatten(2, canvas.size)
    return canvas.backdrop().lerp_(canvas.surface(picture), outline)


def fractals(canvas: Canvas) -> Tensor:
    """An iterated function system: a shape replaced by shrunken, tinted copies of itself."""
    maps = []
    for _ in range(4):
        x, y = canvas.frame(0.33, tilt=1.6)
        x, y = x / canvas.uniform(0.6, 1.1), y / canvas.uniform(0.3, 0.75)
        maps.append((torch.stack([x[:, 0], y[:, 0]], 3), canvas.surface(), canvas.uniform(0, 0.8)))
    opacity = canvas.cover(0.9 - torch.hypot(canvas.x, canvas.y)).expand(canvas.count, 1, -1, -1)
    layer = torch.cat([canvas.surface() * (1 - 0.5 * canvas.y) * opacity, opacity], 1)
    for _ in range(3):
        source, layer = layer, layer * 0
        for places, colour, tint in maps:
            copy = functional.grid_sample(source, places, align_corners=True)
            copy[:, :3].lerp_(colour * copy[:, 3:], tint * 0.6)
            layer = copy.addcmul(layer, 1 - copy[:, 3:])
    return layer[:, :3] + canvas.backdrop() * (1 - layer[:, 3:])


SEALED: dict[str, Family] = {
    "puppets": family(puppets),
    "solids": family(solids),
    "strokes": family(strokes),
    "relief": family(relief),
    "panels": family(panels),
    "fractals": family(fractals),
}
