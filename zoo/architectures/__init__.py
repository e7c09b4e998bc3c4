"""Networks by name. Each is an nn.Sequential from images in [0, 1] to logits."""

import math
import re
from collections.abc import Callable
from functools import partial

from torch import nn

from harness.errors import lookup
from zoo.architectures import convnets, resnets
from zoo.architectures.convnets import Activation, Shape
from zoo.architectures.phase_heads import PhaseHeads

ACTIVATIONS: dict[str, Activation] = {
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "softplus": nn.Softplus,
}
ARCHITECTURES: dict[str, Callable[[Shape, int, Activation], nn.Module]] = {
    "demo": convnets.demo,
    "small": convnets.small,
    "slim": convnets.slim,
    "slim-wide": partial(convnets.slim, widths=(32, 64, 128, 256)),
    "cnn7": convnets.cnn7,
    "resnet18": resnets.resnet18,
    "preact-resnet18": resnets.preact_resnet18,
    "preact-resnet18-wong": partial(resnets.preact_resnet18, raw_skip=True),
    "wrn-28-10": partial(resnets.wide_resnet, 28, 10),
}
WIDE = re.compile(r"wrn-(\d{2,3})-(\d{1,2})")


def is_architecture(name: str) -> bool:
    return name in ARCHITECTURES or bool(WIDE.fullmatch(name))


def build(name: str, shape: Shape, classes: int, activation: str = "relu", phases: int = 0) -> nn.Module:
    wide = WIDE.fullmatch(name)
    factory = (
        partial(resnets.wide_resnet, int(wide[1]), int(wide[2]))
        if wide
        else lookup(ARCHITECTURES, name, "architecture")
    )
    outputs = classes * (2 * phases - 1) if phases else classes
    network: nn.Module = factory(shape, outputs, lookup(ACTIVATIONS, activation, "activation"))
    return PhaseHeads(network, math.prod(shape), phases) if phases else network
