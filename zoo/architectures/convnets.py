"""Plain convolutional networks, which interval bounds can pass through."""

import math
from collections.abc import Callable, Sequence

from torch import nn

from harness.layers import Normalize

Activation = Callable[[], nn.Module]
Shape = tuple[int, int, int]


def _features(shape: Shape, channels: int, halvings: int) -> int:
    return channels * math.prod(math.ceil(side / 2**halvings) for side in shape[1:])


def units(channels: int, plan: list[tuple[int, int]], activation: Activation) -> list[nn.Module]:
    """Convolution, BatchNorm and activation for each (width, stride)."""
    layers: list[nn.Module] = []
    for width, stride in plan:
        layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), activation()]
        channels = width
    return layers


def demo(shape: Shape, classes: int, activation: Activation) -> nn.Module:
    return nn.Sequential(
        Normalize([0.3], [0.4]),
        nn.Conv2d(shape[0], 16, 3, 2, 1), activation(),
        nn.Flatten(),
        nn.Linear(_features(shape, 16, 1), 128), activation(),
        nn.Linear(128, classes),
    )  # fmt: skip


def small(shape: Shape, classes: int, activation: Activation) -> nn.Module:
    """0.3M parameters. It halves the image twice at once, since a CPU is slowest on wide maps of few channels."""
    plan = [(32, 2), (64, 2), (64, 1), (128, 2), (128, 1)]
    head = nn.Linear(_features(shape, 128, 3), classes)
    return nn.Sequential(Normalize([0.47], [0.25]), *units(shape[0], plan, activation), nn.Flatten(), head)


def slim(shape: Shape, classes: int, activation: Activation, widths: Sequence[int] = (16, 48, 96, 256)) -> nn.Module:
    """0.3M parameters for under a third of `small`'s arithmetic: every layer halves the image."""
    stem = nn.Conv2d(shape[0], widths[0], 4, 2, 1, bias=False), nn.BatchNorm2d(widths[0]), activation()
    body = units(widths[0], [(width, 2) for width in widths[1:]], activation)
    head = nn.Linear(_features((widths[0], shape[1] // 2, shape[2] // 2), widths[-1], len(widths) - 1), classes)
    return nn.Sequential(Normalize([0.47], [0.25]), *stem, *body, nn.Flatten(), head)


def cnn7(shape: Shape, classes: int, activation: Activation) -> nn.Module:
    """The network of Shi et al. (2021) for certified training."""
    plan = [(64, 1), (64, 1), (128, 2), (128, 1), (128, 1)]
    return nn.Sequential(
        Normalize([0.47], [0.25]),
        *units(shape[0], plan, activation),
        nn.Flatten(),
        nn.Linear(_features(shape, 128, 1), 512), nn.BatchNorm1d(512), activation(),
        nn.Linear(512, classes),
    )  # fmt: skip
