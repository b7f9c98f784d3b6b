"""Train the critic against negatives that keep adapting to it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from flowguard.defenses.critic import Critic
from flowguard.flow.velocity import Velocity, centred, to_bytes
from flowguard.muon import Muon
from flowguard.negatives.dice import Dice
from flowguard.negatives.framing import reframed, turned
from flowguard.negatives.pictures import GENES, GROUP, bred, negative_pictures
from flowguard.queries.copies import honest_copies
from flowguard.training import ROUND, Run

HONEST, FRESH, ADAPTING = 56, 48, 16
# Each adapting negative takes this many steps against the critic before it is replaced.
LIFE = 16
NEGATIVES, REFRAMED = 1024, 0.45
# The log odds below which a negative counts as missed.
SURE = 3.0


@dataclass
class Round:
    """The pictures of ROUND steps, with how hard each negative is and how far it has moved."""

    number: int
    honest: Tensor
    negatives: Tensor
    weights: Tensor
    limits: Tensor
    shifts: Tensor


def train_critic(
    draw: Callable[[int, torch.Generator], Tensor],
    flow: Velocity,
    run: Run,
    data: Tensor,
    *,
    width: int,
    levels: float,
    steps: int,
    seconds: float,
) -> Critic:
    """`draw` gives uint8 legitimate pictures. Negatives may move by `levels` grey levels.

    They move along the gradient that the training step computes anyway, so adapting is free.
    """
    critic = run.build(lambda: Critic(flow.mean.shape[0], width))
    current: Round | None = None
    # The styles are saved with the critic, so that a resumed run goes on with them.
    pupil = nn.ModuleList([critic])
    styles = torch.rand(NEGATIVES // GROUP, GENES, generator=run.generator("styles"))
    pupil.register_buffer("styles", styles)

    def logits_of(*parts: Tensor) -> Tensor:
        whitened = torch.cat([flow.whitened(flow.spectrum(part)) for part in parts])
        with run.autocast():
            logits: Tensor = critic(torch.cat(parts).to(run.device), whitened.to(run.device))
        return logits.cpu()

    @torch.no_grad()
    def next_round(number: int) -> Round:
        random, rng = run.generator("round", number), np.random.default_rng([run.seed, number])
        negatives = negative_pictures(centred(draw(NEGATIVES, random)), styles, random)
        order = torch.randperm(NEGATIVES, generator=random)
        negatives = to_bytes(reframed(negatives[order], REFRAMED / 3, random))
        negatives[::3] = honest_copies(negatives[::3], rng)
        honest = centred(honest_copies(draw(ROUND * HONEST // 2, random), rng))
        honest = centred(to_bytes(reframed(honest, REFRAMED, random)))
        critic.eval()
        odds = torch.cat([logits_of(centred(part)) for part in negatives.split(128)])
        critic.train()
        missed = (SURE - odds).sigmoid()
        fitness = missed[order.argsort()].view(-1, GROUP).mean(1)
        styles.copy_(bred(styles, fitness + 0.01, random))
        limits = Dice(NEGATIVES, random).uniform(0.4, 1.2) * levels / 127.5
        weights = missed + 0.3
        return Round(
            number, honest, centred(negatives), weights, limits, torch.zeros(negatives.shape)
        )

    def loss_at(step: int) -> Tensor:
        nonlocal current
        number, turn = divmod(step, ROUND)
        if current is None or current.number != number:
            current = next_round(number)
        random = run.generator("critic", step)
        # Lives are staggered, so that every step sees negatives of every age.
        slots = torch.arange(ADAPTING)
        rows = (turn + slots * LIFE // ADAPTING) // LIFE * ADAPTING + slots
        limits, shifts = current.limits[rows], current.shifts
        moved = (current.negatives[rows] + shifts[rows]).clamp(-1, 1).requires_grad_()
        stride = limits * Dice(ADAPTING, random).scale(0.08, 0.5)

        def adapt(gradient: Tensor) -> None:
            shifts[rows] = (shifts[rows] + stride * gradient.sign()).clamp(-limits, limits)

        moved.register_hook(adapt)
        fresh = current.negatives[current.weights.multinomial(FRESH, generator=random)]
        honest = current.honest[Dice(HONEST, random).indices(len(current.honest))]
        logits = logits_of(turned(torch.cat([honest, fresh]), random), moved)
        return functional.softplus(
            torch.where(torch.arange(len(logits)) < HONEST, 1, -1) * logits
        ).mean()

    optimiser = Muon(critic.parameters(), 0.04)
    run.optimise(f"critic-{levels:g}", pupil, optimiser, loss_at, steps, data, seconds)
    return critic
