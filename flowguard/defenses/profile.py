"""The default defense for images: the flow's profile, and a critic, under one rate.

Smooth images are more likely than real ones, so a blur defeats a cutoff on the likelihood.
Their profile, band by band, is still unlike any photograph's. Pictures that imitate that profile
are left to the critic.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from flowguard.defenses.contract import Batch, Defense
from flowguard.defenses.critic import Critic
from flowguard.defenses.material import Material
from flowguard.defenses.mixture import Mixture, fit_mixture
from flowguard.defenses.on_flow import FlowSettings, ImageFlow
from flowguard.flow.velocity import ROUNDING_VARIANCE, centred, to_bytes
from flowguard.negatives.framing import reframed
from flowguard.queries.copies import honest_copies
from flowguard.runtime import Scorer
from flowguard.section import prefixed, under

MIXTURE_ROWS, LEAST_ROWS, MOST_TILES = 40_000, 3000, 120_000
REFRAMED = 0.2
# Brightness gets one Gaussian: more components let more synthetic texture through.
MOST_COMPONENTS = {"whole": 24, "brightness": 1}
CRITIC_STEPS, CRITIC_STEPS_A_TILE, TIME_SHARE = 24_000, 2, 0.8
# The share of honest queries at which each signal reaches 1. The critic is the best buy.
RARITY = {"whole": 0.002, "brightness": 0.002, "critic": 0.008}


class ProfileSettings(FlowSettings):
    """`time` is where on the path from noise (0) to the query (1) the flow is asked.

    Without `network` the profile is the query's bands alone: the baseline that the flow must beat.
    `levels` is how many grey levels the critic's negatives may move to escape it.
    """

    time: float = Field(0.93, gt=0, lt=1)
    network: bool = True
    critic: bool | None = None
    critic_steps: int | None = Field(None, ge=1)
    levels: float = Field(4, ge=0, le=32)

    @property
    def has_critic(self) -> bool:
        return self.network if self.critic is None else self.critic


class Signals(nn.Module):
    """Queries, as pixels from 0 to 255 -> the score, shape (n,): the highest of the signals."""

    noise: Tensor

    def __init__(
        self, kind: ImageFlow, settings: ProfileSettings, tensors: dict[str, Tensor]
    ) -> None:
        super().__init__()
        self.kind, self.settings, self.tensors = kind, settings, tensors
        self.flow = kind.load(tensors)
        self.register_buffer("noise", tensors["noise"])
        found = {name: under(name, tensors) for name in MOST_COMPONENTS}
        self.mixtures = nn.ModuleDict({name: Mixture(each) for name, each in found.items() if each})
        self.critic = None
        if weights := under("critic.network", tensors):
            self.critic = Critic(kind.shape[0], len(weights["body.0.weight"]))
            self.critic.load_state_dict(weights)
        self.eval().requires_grad_(False)

    def views(self, x_1: Tensor) -> dict[str, Tensor]:
        """Log energies of the query, the U-Net's output and the flow's error, by colour and band.

        A grey image matches the grey photographs exactly in two colours of three. That makes its
        whole profile very likely, however odd its brightness is, so brightness is a view too.
        """
        parts, time = [x_1], self.settings.time
        if self.settings.network:
            field = self.flow.parts((1 - time) * self.noise + time * x_1, x_1.new_full((1,), time))
            parts += [field.learned, field.gaussian + field.learned - (x_1 - self.noise)]
        energies = self.flow.spectrum.energies(torch.stack(parts, dim=2))
        rows = torch.cat(self.kind.tiling.pooled((energies + ROUNDING_VARIANCE).log()), dim=3)
        return {"whole": rows.flatten(1), "brightness": rows[:, 0, :2].flatten(1)}

    def raw(self, queries: Tensor) -> dict[str, Tensor]:
        """Each signal on a scale of its own, shape (n, 1); the critic gives a large image two."""
        tiles = self.kind.points(queries)
        x_1 = self.flow.spectrum(tiles)
        signals = {
            name: self.mixtures[name](rows)[:, None] for name, rows in self.views(x_1).items()
        }
        if self.critic:
            logits = self.critic(tiles, self.flow.whitened(x_1))
            signals["critic"] = torch.stack(self.kind.tiling.pooled(logits), dim=1)
        return signals

    def scaled(self, queries: Tensor) -> dict[str, Tensor]:
        """Each signal, shape (n,): 0 for a usual query, and 1 for a rare one."""
        signals = {}
        for name, values in self.raw(queries).items():
            usual, rare = self.tensors[f"{name}.landmarks"].to(values)
            signals[name] = ((values - usual) / (rare - usual).clamp(min=1)).amax(1)
        return signals

    def forward(self, queries: Tensor) -> Tensor:
        return torch.stack(list(self.scaled(queries).values())).amax(0)


class Profile(Defense):
    name = "flowguard"
    settings_class = ProfileSettings
    settings: ProfileSettings

    @classmethod
    def fit(cls, material: Material, settings: ProfileSettings) -> dict[str, Tensor]:
        kind, run = ImageFlow(material.schema, settings), material.run
        tensors = kind.fit(material, trained=settings.network)
        tensors["noise"] = torch.randn(kind.shape, generator=run.generator("noise"))
        (queries, spare), signals = material.split(), Signals(kind, settings, tensors)
        # Without re-encoded copies, an honest client's JPEG would look synthetic.
        copies = partial(_copies, material, kind, np.random.default_rng(run.seed))
        views = [
            signals.views(signals.flow.spectrum(kind.points(batch)))
            for batch in copies(queries, MIXTURE_ROWS)
        ]
        for name, most in MOST_COMPONENTS.items():
            rows = torch.cat([view[name] for view in views])
            tensors |= prefixed(name, fit_mixture(rows, len(queries), most, run.seed))
        if settings.has_critic:
            from flowguard.defenses.critic_training import train_critic

            usual = min(CRITIC_STEPS, CRITIC_STEPS_A_TILE * kind.tiling.count * len(queries))
            critic = train_critic(
                partial(kind.tiling.draw, queries), signals.flow, run, queries,
                width=kind.width * 3 // 2, levels=settings.levels,
                steps=settings.critic_steps or material.steps or usual,
                seconds=material.seconds(TIME_SHARE),
            )  # fmt: skip
            tensors |= prefixed("critic.network", critic.state_dict())
        raw = list(map(Signals(kind, settings, tensors).raw, copies(spare, MIXTURE_ROWS // 4)))
        for name in raw[0]:
            shares = torch.tensor([0.5, 1 - RARITY[name]])
            tensors[f"{name}.landmarks"] = torch.cat([r[name] for r in raw]).quantile(shares, dim=0)
        return tensors

    def prepare(self) -> None:
        self.signals = Signals(ImageFlow(self.schema, self.settings), self.settings, self.tensors)
        self.scorer: Scorer = Scorer(self.signals)

    def observe(self, batch: Batch) -> Tensor:
        return self.scorer(batch.queries)


def _copies(
    material: Material, kind: ImageFlow, rng: np.random.Generator, queries: Tensor, most: int
) -> Iterator[Tensor]:
    """Batches of honest copies; several of each query when there are few."""
    count = min(most, MOST_TILES * most // MIXTURE_ROWS // kind.tiling.count)
    repeats = min(4, math.ceil(min(count, LEAST_ROWS) / len(queries)))
    chosen = queries[:count] if repeats == 1 else queries.repeat(repeats, 1, 1, 1)[:count]
    random = material.run.generator("framing", len(queries))
    for batch in material.batches(chosen, "Profiling"):
        yield to_bytes(reframed(centred(honest_copies(batch.queries, rng)), REFRAMED, random))
