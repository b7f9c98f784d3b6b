"""The default defense: one forward pass of the flow, judged by where its energy lies.

Smooth images are more likely than real ones, so a blur defeats a cutoff on the likelihood.
Their profile, band by band, is still unlike any photograph's.
"""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from flowguard.defenses.contract import Batch
from flowguard.defenses.material import Material
from flowguard.defenses.mixture import fit_mixture, log_density
from flowguard.defenses.on_flow import FlowDefense, FlowSettings
from flowguard.flow.velocity import ROUNDING_VARIANCE, Velocity, centred
from flowguard.queries.copies import honest_copies
from flowguard.section import prefixed, under

MIXTURE_ROWS = 45_000


class ProfileSettings(FlowSettings):
    """`time` is where on the path from noise (0) to the query (1) the flow is asked.

    Without `network` the profile is the query's bands alone: the baseline that the flow must beat.
    """

    time: float = Field(0.93, gt=0, lt=1)
    network: bool = True


def profile(flow: Velocity, queries: Tensor, x_0: Tensor, settings: ProfileSettings) -> Tensor:
    """Log energies of the query, the flow's error and the U-Net's output, by colour and band.

    `x_0` is one fixed draw of noise, as coefficients. Shape (n, signals * channels * bands).
    """
    x_1 = flow.spectrum(centred(queries))
    signals = [x_1]
    if settings.network:
        parts = flow.parts(torch.lerp(x_0, x_1, settings.time), torch.tensor([settings.time]))
        signals += [parts.gaussian + parts.learned - (x_1 - x_0), parts.learned]
    energies = flow.spectrum.energies(torch.stack(signals, dim=1))
    return (energies + ROUNDING_VARIANCE).log().flatten(1)


class Profile(FlowDefense):
    """The score is -log density of the profile under a mixture fitted to legitimate queries."""

    name = "flowguard"
    settings_class = ProfileSettings
    settings: ProfileSettings

    @classmethod
    def fit(cls, material: Material, settings: ProfileSettings) -> dict[str, Tensor]:
        flow, run = material.flow(settings.width, trained=settings.network), material.run
        x_0 = torch.randn(material.queries.shape[1:], generator=run.generator("noise"))
        rng = np.random.default_rng(run.seed)
        batches = material.batches(material.sample(material.queries, MIXTURE_ROWS), "Profiling")
        # Without re-encoded copies, an honest client's JPEG would look synthetic.
        rows = [profile(flow, honest_copies(b.queries, rng), x_0, settings) for b in batches]
        mixture = fit_mixture(torch.cat(rows), run.seed)
        return {"noise": x_0} | prefixed("mixture", mixture) | prefixed("flow", flow.state_dict())

    def prepare(self) -> None:
        super().prepare()
        self.mixture = under("mixture", self.tensors)

    def observe(self, batch: Batch) -> Tensor:
        rows = profile(self.flow, batch.queries, self.tensors["noise"], self.settings)
        return -log_density(self.mixture, rows)
