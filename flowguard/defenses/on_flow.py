"""What the flow defenses share: the flow for each kind of query, made or loaded."""

from functools import partial

from pydantic import Field
from torch import Tensor

from flowguard.defenses.contract import Settings
from flowguard.defenses.material import Material
from flowguard.flow.denoiser import Denoiser
from flowguard.flow.tiles import Tiling
from flowguard.flow.velocity import Velocity, centred
from flowguard.holdout import distinct
from flowguard.queries.encoding import Encoder
from flowguard.queries.records import RecordSchema
from flowguard.queries.sources import Schema
from flowguard.section import prefixed, under

MOST_STEPS = 20_000
STEPS_AN_IMAGE = 0.5
RECORD_STEPS = 8000
# Of the time budget; the critic gets most of the rest.
TIME_SHARE = 0.2


class FlowSettings(Settings):
    """`width` is that of the flow's network. Without `tiles`, a large image is read whole."""

    width: int | None = Field(None, ge=1, le=2048)
    tiles: bool = True


class ImageFlow:
    def __init__(self, schema: Schema, settings: FlowSettings) -> None:
        self.tiling = Tiling(schema.shape, settings.tiles)
        self.shape = self.tiling.shape
        # Fifty tiles must cost less than the model that they guard.
        self.width = settings.width or (16 if self.tiling.cuts else 32)

    def points(self, queries: Tensor) -> Tensor:
        """Queries as the flow reads them, one or more points each."""
        return self.tiling(centred(queries))

    def fit(self, material: Material, trained: bool = True) -> dict[str, Tensor]:
        from flowguard.flow.training import train_flow

        usual = min(MOST_STEPS, round(STEPS_AN_IMAGE * self.tiling.count * len(material.queries)))
        steps = (material.steps or usual) if trained else 0
        train = partial(
            train_flow, material.queries, self.tiling, material.run,
            steps=steps, width=self.width, seconds=material.seconds(TIME_SHARE),
        )  # fmt: skip
        return prefixed("flow", material.once((self.shape, self.width, steps), train).state_dict())

    def load(self, tensors: dict[str, Tensor]) -> Velocity:
        flow = Velocity(self.shape, self.width).eval().requires_grad_(False)
        flow.load_state_dict(under("flow", tensors))
        return flow


class RecordFlow:
    def __init__(self, schema: Schema, settings: FlowSettings) -> None:
        assert isinstance(schema, RecordSchema)
        self.points = Encoder(schema)
        self.shape, self.width = (self.points.size,), settings.width or 256

    def fit(self, material: Material) -> dict[str, Tensor]:
        from flowguard.flow.training import train_denoiser

        # Copies would crowd out the rare records, which are the ones at risk of a false alarm.
        rows = material.queries[distinct(material.queries)]
        train = partial(
            train_denoiser, rows, self.points, material.run, width=self.width,
            steps=material.steps or RECORD_STEPS, seconds=material.seconds(0.5),
        )  # fmt: skip
        return prefixed("flow", material.once(self.width, train).state_dict())

    def load(self, tensors: dict[str, Tensor]) -> Denoiser:
        flow = Denoiser(self.points.size, self.width).eval().requires_grad_(False)
        flow.load_state_dict(under("flow", tensors))
        return flow


def flow_for(schema: Schema, settings: FlowSettings) -> ImageFlow | RecordFlow:
    return (RecordFlow if isinstance(schema, RecordSchema) else ImageFlow)(schema, settings)
