"""Networks by name. Each is an nn.Sequential from images in [0, 1] to logits."""

import math
import re
from collections.abc import Callable
from functools import partial

from torch import nn

from harness.data import Data
from harness.errors import lookup, unknown
from zoo.architectures import convnets, resnets
from zoo.architectures.convnets import Activation, Shape
from zoo.architectures.inputs import normalizing
from zoo.architectures.mirrored import Mirrored
from zoo.architectures.phase_heads import PhaseHeads
from zoo.card import Card
from zoo.recipe import Recipe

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
    "compact": resnets.compact,
    "cnn7": convnets.cnn7,
    "resnet18": resnets.resnet18,
    "preact-resnet18": resnets.preact_resnet18,
    "preact-resnet18-wong": partial(resnets.preact_resnet18, raw_skip=True),
    "wrn-28-10": partial(resnets.wide_resnet, 28, 10),
}
WIDE = re.compile(r"wrn-(\d{2,3})-(\d{1,2})")


def is_architecture(name: str) -> bool:
    return name in ARCHITECTURES or bool(WIDE.fullmatch(name))


def check_names(name: str, activation: str) -> None:
    lookup(ACTIVATIONS, activation, "activation")
    if not is_architecture(name):
        raise unknown(name, ARCHITECTURES, "architecture")


def build(name: str, shape: Shape, classes: int, activation: str = "relu", phases: int = 0) -> nn.Module:
    """The bare architecture, into which public checkpoints load."""
    wide = WIDE.fullmatch(name)
    factory = (
        partial(resnets.wide_resnet, int(wide[1]), int(wide[2]))
        if wide
        else lookup(ARCHITECTURES, name, "architecture")
    )
    outputs = classes * (2 * phases - 1) if phases else classes
    network: nn.Module = factory(shape, outputs, lookup(ACTIVATIONS, activation, "activation"))
    return PhaseHeads(network, math.prod(shape), phases) if phases else network


def of_recipe(recipe: Recipe, shape: Shape, classes: int, data: Data | None = None) -> nn.Module:
    """The network that a recipe trains. Its normalization is that of `data`, or comes with the weights."""
    outputs = classes * (2 * recipe.phases - 1) if recipe.phases else classes
    network = build(recipe.architecture, shape, outputs, recipe.activation)
    if recipe.normalize:
        network = normalizing(network, recipe.normalize, shape[0], data)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = recipe.norm_momentum
    return PhaseHeads(network, math.prod(shape), recipe.phases) if recipe.phases else network


def of_card(card: Card) -> nn.Module:
    """The finished model, ready for its weights."""
    network = of_recipe(card.recipe, card.data.shape, card.classes)
    return Mirrored.of(network) if card.recipe.mirror and card.recipe.flip else network
