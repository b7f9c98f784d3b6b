"""ResNet-18 for 224 pixels, from the attacks' own blocks, since timm would bring torchvision."""

import safetensors.torch
import torch
from torch import nn

from flowguard.attacks import networks

NAMES = {
    "conv1": "body.0.0",
    "bn1": "body.0.1",
    "conv2": "body.2.0",
    "bn2": "body.2.1",
    "downsample": "skip",
}


def resnet18(weights):
    small = networks.resnet18((3, 224, 224), 1000)
    stem = nn.Sequential(
        nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.MaxPool2d(3, 2, 1)
    )
    model, state = nn.Sequential(stem, *small[1:]), {}
    for name, tensor in safetensors.torch.load_file(weights).items():
        first, *rest = name.split(".")
        if first.startswith("layer"):
            rest = [str(2 * int(first[-1]) + int(rest[0])), NAMES[rest[1]], *rest[2:]]
        else:
            rest = [{"conv1": "0.0", "bn1": "0.1", "fc": "12"}[first], *rest]
        state[".".join(rest)] = tensor
    model.load_state_dict(state)
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)
