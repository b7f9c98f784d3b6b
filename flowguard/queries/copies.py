"""Images as honest clients really send them: compressed, or scaled from another size."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


def honest_copies(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Each uint8 image left alone (two in five), re-encoded, or scaled up and back."""
    copies = []
    for pixels in images.permute(0, 2, 3, 1).squeeze(3).numpy():
        image, draw = Image.fromarray(pixels), rng.random()
        if draw < 0.5:
            kind, buffer = "JPEG" if draw < 0.44 else "WEBP", io.BytesIO()
            subsampling = int(rng.choice([0, 2, 2, 2]))
            image.save(buffer, kind, quality=int(rng.integers(55, 97)), subsampling=subsampling)
            image = Image.open(buffer).convert(image.mode)
        elif draw < 0.6:
            size = [round(side * rng.uniform(1.5, 4)) for side in image.size]
            larger = image.resize((size[0], size[1]), FILTERS[rng.integers(len(FILTERS))])
            image = larger.resize(image.size, Image.Resampling.BICUBIC)
        copies.append(np.atleast_3d(np.asarray(image)))
    return torch.from_numpy(np.stack(copies)).permute(0, 3, 1, 2).contiguous()
