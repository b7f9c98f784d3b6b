"""A stored victim, ready to answer."""

from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from flowguard.queries.images import ImageSchema
from flowguard.section import Section
from flowguard.victims.vgg import VGG16


class VictimSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: Literal["vgg16-bn"] = "vgg16-bn"
    width: PositiveFloat = 1.0
    classes: tuple[str, ...]


def stored(network: VGG16, settings: VictimSettings) -> Section:
    """The network in float16. From here on, those values are the reference."""
    state = network.state_dict().items()
    tensors = {name: value.half() if value.is_floating_point() else value for name, value in state}
    return Section.of(settings.model_dump(), tensors)


def bare_network(section: Section, schema: ImageSchema) -> VGG16:
    """The victim as it was trained, in float32: the reference for labels and for cost."""
    settings = VictimSettings(**section.settings)
    with torch.device("meta"):
        network = VGG16(schema.channels, len(settings.classes), settings.width)
    network.load_state_dict(section.tensors(), assign=True)
    return network.float().eval().requires_grad_(False)


class Victim:
    """Canonical queries -> logits, with batch norm folded into the convolutions."""

    def __init__(self, section: Section, schema: ImageSchema) -> None:
        self.network = bare_network(section, schema)
        for block in self.network.blocks:
            assert isinstance(block, nn.Sequential)
            for index, layer in enumerate(list(block)):
                if isinstance(layer, nn.Conv2d):
                    block[index] = fuse_conv_bn_eval(layer, block[index + 1])  # type: ignore[arg-type]
                    block[index + 1] = nn.Identity()
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def logits(self, queries: Tensor) -> Tensor:
        """Shape (n, classes)."""
        logits: Tensor = self.network(_floats(queries))
        return logits

    def trace(self, queries: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits and the output of each block, from one pass."""
        from captum.attr import LayerActivation

        layers = [*self.network.blocks, self.network.head]
        *activations, logits = LayerActivation(self.network, layers).attribute(_floats(queries))
        return logits, activations


def _floats(queries: Tensor) -> Tensor:
    return queries.contiguous(memory_format=torch.channels_last) / 255
