"""What the two flow defenses share."""

from pydantic import Field

from flowguard.defenses.contract import Defense, Settings
from flowguard.flow.velocity import Velocity
from flowguard.section import under


class FlowSettings(Settings):
    """`width` is the number of channels at the U-Net's finer level."""

    width: int = Field(32, ge=1, le=512)


class FlowDefense(Defense):
    """Keeps its flow in the tensors named `flow.*`."""

    settings: FlowSettings

    def prepare(self) -> None:
        self.flow = Velocity(self.schema.shape, self.settings.width).eval().requires_grad_(False)
        self.flow.load_state_dict(under("flow", self.tensors))
