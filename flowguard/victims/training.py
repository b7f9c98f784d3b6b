"""Train a stock victim, for users who have none."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from flowguard.training import Run
from flowguard.victims.vgg import VGG16

BATCH = 128


def shifted(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each image moved by up to a sixteenth of its height, with mirrored edges."""
    height, width = images.shape[2:]
    margin = min(height, width) // 16
    padded = functional.pad(images, [margin] * 4, mode="reflect")
    corners = torch.randint(2 * margin + 1, (len(images), 2), generator=generator).tolist()
    crops = [
        image[:, y : y + height, x : x + width]
        for image, (y, x) in zip(padded, corners, strict=True)
    ]
    return torch.stack(crops)


def train_vgg(
    images: Tensor, labels: Tensor, classes: int, run: Run, *, epochs: int, width: float, flip: bool
) -> VGG16:
    """Fit to uint8 `images`, shape (n, channels, height, width), and class indices, shape (n,)."""
    network = run.build(lambda: VGG16(images.shape[1], classes, width))
    optimiser = torch.optim.SGD(
        network.parameters(), lr=0.08, momentum=0.9, weight_decay=1e-3, nesterov=True, fused=True
    )
    batches = math.ceil(len(images) / BATCH)

    def loss_at(step: int) -> Tensor:
        epoch, batch = divmod(step, batches)
        order = torch.randperm(len(images), generator=run.generator("epoch", epoch))
        rows = order.tensor_split(batches)[batch]
        x = shifted(images[rows] / 255, run.generator("shift", step))
        if flip:
            # Mirroring each image in alternate epochs teaches more than a coin toss does.
            x = torch.where(((rows + epoch) % 2 == 0).view(-1, 1, 1, 1), x.flip(3), x)
        with run.autocast():
            logits = network(x.to(run.device, memory_format=torch.channels_last))
            return functional.cross_entropy(logits, labels[rows].to(run.device))

    data = torch.cat([images.flatten(), labels.view(torch.uint8), torch.tensor([flip]).byte()])
    run.optimise("victim", network, optimiser, loss_at, epochs * batches, data)
    return network
