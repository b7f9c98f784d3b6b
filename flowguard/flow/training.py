"""Train the velocity field. The only module that imports flow_matching, which is CC BY-NC."""

import torch
from flow_matching.path import CondOTProbPath
from torch import Tensor
from torch.nn import functional

from flowguard.flow.velocity import ROUNDING_VARIANCE, Velocity, centred
from flowguard.training import Run

BATCH = 64
# The closed form is fitted to 8,192 images of 32 pixels, or as many larger ones as take that room.
MOMENT_VALUES = 8192 * 3 * 32 * 32


def train_flow(images: Tensor, run: Run, *, steps: int, width: int) -> Velocity:
    """Minimise |v(x_t, t) - (x_1 - x_0)|^2 on canonical `images`."""
    _, channels, rows, columns = images.shape
    flow = run.build(lambda: Velocity((channels, rows, columns), width))
    sample = torch.randperm(len(images), generator=run.generator("moments"))
    sample = sample[: max(BATCH, MOMENT_VALUES // images[0].numel())]
    coefficients = flow.spectrum(centred(images[sample]).to(run.device))
    flow.mean.copy_(coefficients.mean(0))
    flow.variance.copy_(coefficients.var(0, correction=0) + ROUNDING_VARIANCE)
    optimiser = torch.optim.AdamW(flow.parameters(), lr=3e-3, betas=(0.9, 0.98), fused=True)
    path = CondOTProbPath()

    def loss_at(step: int) -> Tensor:
        generator = run.generator("flow", step)
        batch = images[torch.randint(len(images), (BATCH,), generator=generator)]
        x_1 = flow.spectrum(centred(batch).to(run.device))
        # The basis is orthonormal, so the path and the loss are the same in it as in pixels.
        x_0 = torch.randn(x_1.shape, generator=generator).to(run.device)
        # Late times, where the image shows through the noise, are drawn more often.
        t = torch.rand(BATCH, generator=generator).sqrt().to(run.device)
        point = path.sample(x_0=x_0, x_1=x_1, t=t)
        parts = flow.parts(point.x_t, point.t, run.autocast())
        return functional.mse_loss(parts.gaussian + parts.learned, point.dx_t)

    run.optimise("flow", flow, optimiser, loss_at, steps, images)
    return flow
