"""The default defense for images: the flow's profile, and two critics, under one rate.

Smooth images are more likely than real ones, so a blur defeats a cutoff on the likelihood.
Their profile, band by band, is still unlike any photograph's. Pictures that imitate that profile
are left to the critic. It must allow so much that crude pictures sometimes pass it, so a small
one, the sentry, learns those alone.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from flowguard.defenses.contract import Batch, Defense
from flowguard.defenses.material import Material
from flowguard.defenses.mixture import fit_mixture
from flowguard.defenses.on_flow import ImageFlow
from flowguard.defenses.signals import ProfileSettings, Signals
from flowguard.negatives.framing import varied
from flowguard.runtime import Scorer
from flowguard.section import prefixed

MIXTURE_ROWS, LEAST_ROWS, MOST_TILES = 40_000, 3000, 120_000
REFRAMED = 0.2
# Brightness gets one Gaussian: more components let more synthetic texture through.
MOST_COMPONENTS = {"whole": 24, "brightness": 1}
CRITIC_STEPS, CRITIC_STEPS_A_TILE, SENTRY_STEPS = 36_000, 2, 6000
LEAST_SENTRY_STEPS = 1000
# The quantiles of honest copies at which each signal is 0 and 1. Given all of the rate, the critic
# would flag too many JPEGs. The sentry rises steeply, so that what it knows is flagged at any rate.
LANDMARKS = {
    "whole": (0.5, 0.998),
    "brightness": (0.5, 0.998),
    "critic": (0.5, 0.995),
    "sentry": (0.9, 0.985),
}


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
        copies = partial(_copies, material, kind)
        views = [
            signals.views(signals.flow.spectrum(kind.points(batch)))
            for batch in copies(queries, MIXTURE_ROWS)
        ]
        usual = min(CRITIC_STEPS, CRITIC_STEPS_A_TILE * kind.tiling.count * len(queries))
        steps = settings.critic_steps or material.steps or usual
        # A trained sentry knows grey pictures, and flags fewer photographs than brightness does.
        guarded = settings.has_critic and steps >= LEAST_SENTRY_STEPS
        for name in ["whole"] if guarded else MOST_COMPONENTS:
            rows = torch.cat([view[name] for view in views])
            mixture = fit_mixture(rows, len(queries), MOST_COMPONENTS[name], run.seed)
            tensors |= prefixed(name, mixture)
        if settings.has_critic:
            tensors |= _critics(material, signals, queries, steps)
        raw = list(map(Signals(kind, settings, tensors).raw, copies(spare, MIXTURE_ROWS // 4)))
        for name in raw[0]:
            values = torch.cat([each[name] for each in raw])
            tensors[f"{name}.landmarks"] = values.quantile(torch.tensor(LANDMARKS[name]), dim=0)
        return tensors

    def prepare(self) -> None:
        self.signals = Signals(ImageFlow(self.schema, self.settings), self.settings, self.tensors)
        self.scorer: Scorer = Scorer(self.signals)

    def observe(self, batch: Batch) -> Tensor:
        return self.scorer(batch.queries)


def _critics(
    material: Material, signals: Signals, queries: Tensor, steps: int
) -> dict[str, Tensor]:
    from flowguard.defenses.critic_training import train_critic
    from flowguard.negatives.pictures import CRUDE, LIFELIKE
    from flowguard.negatives.stock import Lesson

    tiling, settings = signals.kind.tiling, signals.settings
    # Fifty tiles must cost less than the model that they guard.
    width = math.ceil(signals.kind.width / (2 if tiling.cuts else 1))
    train = partial(
        train_critic, partial(tiling.draw, queries), signals.flow, material.run, queries
    )
    sentry = train(
        Lesson("sentry", CRUDE, reframed=0.1, levels=0),
        width, min(steps, SENTRY_STEPS), material.seconds(0.2),
    )  # fmt: skip
    critic = train(
        Lesson("critic", LIFELIKE, reframed=0.7, levels=settings.levels),
        3 * width, steps, material.seconds(0.85),
    )  # fmt: skip
    return prefixed("sentry.network", sentry.state_dict()) | prefixed(
        "critic.network", critic.state_dict()
    )


def _copies(material: Material, kind: ImageFlow, queries: Tensor, most: int) -> Iterator[Tensor]:
    """Batches of honest copies; several of each query when there are few."""
    count = min(most, MOST_TILES * most // MIXTURE_ROWS // kind.tiling.count)
    repeats = min(4, math.ceil(min(count, LEAST_ROWS) / len(queries)))
    chosen = queries[:count] if repeats == 1 else queries.repeat(repeats, 1, 1, 1)[:count]
    random = material.run.generator("framing", len(queries))
    for batch in material.batches(chosen, "Profiling"):
        yield varied(batch.queries, REFRAMED, 1, random)
