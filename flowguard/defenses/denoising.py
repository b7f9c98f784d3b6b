"""The default defense for records: how far one pass of the flow moves a record.

The flow carries any point towards legitimate traffic, so a legitimate record stays where it is.
A critic adds to that, which matters when there are few records to learn from.
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from flowguard.defenses.contract import Batch, Defense
from flowguard.defenses.material import Material
from flowguard.defenses.on_flow import FlowSettings, RecordFlow
from flowguard.holdout import distinct
from flowguard.negatives.records import negative_records
from flowguard.queries.encoding import Encoder
from flowguard.section import prefixed, under

# Added for what the traffic never had, as if eight features had gone from one end to the other.
STRANGE = 32.0
CRITIC_WEIGHT, CRITIC_STEPS, CRITIC_NOISE, BATCH, NEGATIVES = 0.3, 2000, 0.2, 128, 100_000


class DenoisingSettings(FlowSettings):
    """`time` is where on the path from noise (0) to the record (1) the flow is asked."""

    time: float = Field(0.6, gt=0, lt=1)
    critic: bool = True


def _critic(size: int) -> nn.Sequential:
    hidden = (nn.Linear(size, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU())
    return nn.Sequential(*hidden, nn.Linear(256, 1), nn.Flatten(0))


class Denoising(Defense):
    """The score is log(1 + |E[x_1 | t x] - x|^2) for the encoded record x, plus the critic's."""

    name = "flowguard"
    settings_class = DenoisingSettings
    settings: DenoisingSettings

    @classmethod
    def fit(cls, material: Material, settings: DenoisingSettings) -> dict[str, Tensor]:
        kind = RecordFlow(material.schema, settings)
        tensors = kind.fit(material)
        if settings.critic:
            tensors |= prefixed("critic", _trained_critic(material, kind.points).state_dict())
        return tensors

    def prepare(self) -> None:
        kind = RecordFlow(self.schema, self.settings)
        self.encoder, self.flow, self.critic = kind.points, kind.load(self.tensors), None
        if self.settings.critic:
            self.critic = _critic(self.encoder.size).requires_grad_(False)
            self.critic.load_state_dict(under("critic", self.tensors))

    def observe(self, batch: Batch) -> Tensor:
        x, t = self.encoder(batch.queries), torch.tensor([self.settings.time])
        moved = (self.flow.denoised(t * x, t) - x).square().sum(1)
        score = (moved + STRANGE * self.encoder.strange(batch.queries)).log1p()
        # The critic can only raise a score: far from all it has seen, its word is worth little.
        doubt = functional.softplus(self.critic(x)).log1p() if self.critic else 0
        return score + CRITIC_WEIGHT * doubt


def _trained_critic(material: Material, encoder: Encoder) -> nn.Module:
    rows, run = material.queries[distinct(material.queries)], material.run
    count = min(NEGATIVES, 20_000_000 // rows.shape[1])
    sides = rows, negative_records(rows, count, run.generator("negatives"))
    critic = run.build(lambda: _critic(encoder.size))

    def loss_at(step: int) -> Tensor:
        random = run.generator("critic", step)
        x = encoder(
            torch.cat([s[torch.randint(len(s), (BATCH,), generator=random)] for s in sides])
        )
        noisy = x + CRITIC_NOISE * torch.randn(x.shape, generator=random)
        honest, made = critic(noisy.to(run.device)).chunk(2)
        # A false alarm costs more than a miss, which the flow may still catch.
        return 3 * functional.softplus(honest).mean() + functional.softplus(-made).mean()

    optimiser = torch.optim.AdamW(critic.parameters(), 3e-3, (0.9, 0.98), fused=True)
    steps = material.steps or CRITIC_STEPS
    run.optimise("critic", critic, optimiser, loss_at, steps, rows, material.seconds(0.5))
    return critic
