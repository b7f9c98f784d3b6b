"""The log-density that a flow gives a point, by the instantaneous change of variables."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Field = Callable[[Tensor, Tensor], Tensor]


def log_likelihood(field: Field, x_1: Tensor, probe: Tensor, steps: int) -> Tensor:
    """log p(x_1) = log N(z(0)) - the integral of div v, by the midpoint rule; shape (n,).

    The divergence is Hutchinson's estimate along `probe`, which is +/-1 in the shape of one query.
    Unlike flow_matching's solver this draws nothing, so a query always gets the same score; and it
    differentiates at the midpoints alone, which are all that the rule uses.
    """
    step, z = 1 / steps, x_1
    integral = torch.zeros(len(x_1), dtype=torch.float64)
    for index in range(steps):
        t = torch.tensor(1 - index * step, dtype=x_1.dtype)
        with torch.no_grad():
            middle = z - step / 2 * field(z, t)
        with torch.enable_grad():
            velocity = field(middle.requires_grad_(), t - step / 2)
            (pulled,) = torch.autograd.grad(velocity, middle, probe.expand_as(velocity))
        integral += step * (pulled * probe).flatten(1).sum(1)
        z = z - step * velocity.detach()
    return -0.5 * (z.double().square() + math.log(2 * math.pi)).flatten(1).sum(1) - integral
