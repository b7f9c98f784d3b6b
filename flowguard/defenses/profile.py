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
from flowguard.defenses.mixture import fit_mixture, surprise
from flowguard.defenses.on_flow import FlowDefense, FlowSettings
from flowguard.flow.velocity import ROUNDING_VARIANCE, Velocity, centred
from flowguard.queries.copies import honest_copies
from flowguard.section import prefixed, under

MIXTURE_ROWS = 45_000
# Brightness gets one Gaussian: more components let more synthetic texture through.
MOST_COMPONENTS = {"whole": 24, "brightness": 1}


class ProfileSettings(FlowSettings):
    """`time` is where on the path from noise (0) to the query (1) the flow is asked.

    Without `network` the profile is the query's bands alone: the baseline that the flow must beat.
    """

    time: float = Field(0.93, gt=0, lt=1)
    network: bool = True


def profile(flow: Velocity, queries: Tensor, x_0: Tensor, settings: ProfileSettings) -> Tensor:
    """Log energies of the query, the U-Net's output and the flow's error, by colour and band.

    `x_0` is one fixed draw of noise, as coefficients. Shape (n, channels, signals, bands).
    """
    x_1 = flow.spectrum(centred(queries))
    signals = [x_1]
    if settings.network:
        parts = flow.parts(torch.lerp(x_0, x_1, settings.time), torch.tensor([settings.time]))
        signals += [parts.learned, parts.gaussian + parts.learned - (x_1 - x_0)]
    energies = flow.spectrum.energies(torch.stack(signals, dim=2))
    return (energies + ROUNDING_VARIANCE).log()


def views(profiles: Tensor) -> dict[str, Tensor]:
    """The whole profile, and the brightness of the query and the U-Net's output alone.

    A grey image matches the grey photographs exactly in two colours of three. That makes its
    whole profile very likely, however odd its brightness is.
    """
    return {"whole": profiles.flatten(1), "brightness": profiles[:, 0, :2].flatten(1)}


class Profile(FlowDefense):
    """The score is the higher surprise of two mixtures fitted to legitimate queries' profiles."""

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
        tensors = {"noise": x_0} | prefixed("flow", flow.state_dict())
        for name, view in views(torch.cat(rows)).items():
            tensors |= prefixed(name, fit_mixture(view, MOST_COMPONENTS[name], run.seed))
        return tensors

    def observe(self, batch: Batch) -> Tensor:
        rows = profile(self.flow, batch.queries, self.tensors["noise"], self.settings)
        surprises = [
            surprise(under(name, self.tensors), view) for name, view in views(rows).items()
        ]
        return torch.maximum(*surprises)
