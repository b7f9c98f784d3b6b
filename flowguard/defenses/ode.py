"""The paper's rule: flag a query of low likelihood (Schwarzer et al., arXiv 2606.03430)."""

import torch
from pydantic import Field
from torch import Tensor

from flowguard.defenses.contract import Batch
from flowguard.defenses.material import Material
from flowguard.defenses.on_flow import FlowDefense, FlowSettings
from flowguard.flow.likelihood import log_likelihood
from flowguard.flow.velocity import centred
from flowguard.section import prefixed


class LikelihoodSettings(FlowSettings):
    solver_steps: int = Field(20, ge=1, le=1000)


class Likelihood(FlowDefense):
    """The score is -log p(x), in nats."""

    name = "flowguard-ode"
    settings_class = LikelihoodSettings
    settings: LikelihoodSettings
    # Slow enough that sixteen full requests could outlast TorchServe's response timeout.
    requests_a_batch = 4

    @classmethod
    def fit(cls, material: Material, settings: LikelihoodSettings) -> dict[str, Tensor]:
        bits = torch.randint(
            2, material.queries.shape[1:], generator=material.run.generator("probe")
        )
        return {"probe": 2.0 * bits - 1} | prefixed(
            "flow", material.flow(settings.width).state_dict()
        )

    def observe(self, batch: Batch) -> Tensor:
        x_1, probe = centred(batch.queries), self.tensors["probe"]
        return -log_likelihood(self.flow, x_1, probe, self.settings.solver_steps)
