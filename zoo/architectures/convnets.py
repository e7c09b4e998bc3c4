"""Small convolutional networks. Interval bounds can pass through all but `brisk`."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from harness.layers import Normalize

Activation = Callable[[], nn.Module]
Shape = tuple[int, int, int]
Stage = tuple[int, int, int, int]  # width, kernel, stride, convolutions in the residual branch


def _features(shape: Shape, channels: int, halvings: int) -> int:
    return channels * math.prod(math.ceil(side / 2**halvings) for side in shape[1:])


def _units(channels: int, plan: list[tuple[int, int]], activation: Activation) -> list[nn.Module]:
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
    return nn.Sequential(Normalize([0.47], [0.25]), *_units(shape[0], plan, activation), nn.Flatten(), head)


def cnn7(shape: Shape, classes: int, activation: Activation) -> nn.Module:
    """The network of Shi et al. (2021) for certified training."""
    plan = [(64, 1), (64, 1), (128, 2), (128, 1), (128, 1)]
    return nn.Sequential(
        Normalize([0.47], [0.25]),
        *_units(shape[0], plan, activation),
        nn.Flatten(),
        nn.Linear(_features(shape, 128, 1), 512), nn.BatchNorm1d(512), activation(),
        nn.Linear(512, classes),
    )  # fmt: skip


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + super().forward(x)  # type: ignore[no-untyped-call]
        return output


def brisk(stages: Sequence[Stage], pool: bool, shape: Shape, classes: int, activation: Activation) -> nn.Module:
    """Each stage is a strided convolution and a residual branch. Attacks can fold every BatchNorm."""
    layers: list[nn.Module] = [Normalize([0.47], [0.25])]
    channels, *sides = shape
    for width, kernel, stride, depth in stages:
        padding = (kernel - stride + 1) // 2
        layers += [nn.Conv2d(channels, width, kernel, stride, padding, bias=False), nn.BatchNorm2d(width), activation()]
        layers += [Residual(*_units(width, [(width, 1)] * depth, activation))] if depth else []
        channels, sides = width, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    if pool:
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * math.prod(sides), classes))
