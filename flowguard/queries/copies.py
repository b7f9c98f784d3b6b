"""Images as honest clients really send them: mirrored, brightened, compressed or rescaled."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

# Any change to a smaller image is a large one, and a guard that allows it lets noise through.
LEAST_SIDE = 16
FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


def honest_copies(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Each uint8 image left alone, re-encoded, or scaled and scaled back; some lit differently."""
    if max(images.shape[2:]) < LEAST_SIDE:
        return images
    copies = []
    for pixels in images.permute(0, 2, 3, 1).squeeze(3).numpy():
        if rng.random() < 0.25:
            lit = pixels * rng.uniform(0.6, 1.35) + rng.uniform(-10, 25)
            pixels = lit.round().clip(0, 255).astype(np.uint8)
        image, draw = Image.fromarray(pixels), rng.random()
        if draw < 0.42:
            kind, buffer = "JPEG" if draw < 0.39 else "WEBP", io.BytesIO()
            subsampling = int(rng.choice([0, 2, 2, 2]))
            image.save(buffer, kind, quality=int(rng.integers(55, 97)), subsampling=subsampling)
            image = Image.open(buffer).convert(image.mode)
        elif draw < 0.6:
            factor = 0.75 * 5 ** rng.random()
            size = [max(1, round(side * factor)) for side in image.size]
            scaled = image.resize((size[0], size[1]), FILTERS[rng.integers(len(FILTERS))])
            image = scaled.resize(image.size, Image.Resampling.BICUBIC)
        copies.append(np.atleast_3d(np.asarray(image)))
    return torch.from_numpy(np.stack(copies)).permute(0, 3, 1, 2).contiguous()
