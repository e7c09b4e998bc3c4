"""Residual networks for small images.

Parameters carry the names that public CIFAR checkpoints use, and no input is normalized, so those load as they are.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from harness.errors import InputError
from zoo.architectures.convnets import Activation, Shape, units

Block = Callable[[int, int, int], nn.Module]


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs), nn.BatchNorm2d(outputs)
        projection = [_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)] if inputs != outputs else []
        self.shortcut, self.act = nn.Sequential(*projection), activation()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.act(self.bn2(self.conv2(self.act(self.bn1(self.conv1(x))))) + self.shortcut(x))
        return output


class PreActBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, activation: Activation, wide: bool = False, raw_skip: bool = False
    ) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), _conv(outputs, outputs)
        self.act, self.projection, self.raw_skip = activation(), "", raw_skip
        if inputs != outputs or stride > 1:
            conv = _conv(inputs, outputs, 1, stride)
            self.projection = "convShortcut" if wide else "shortcut"
            self.add_module(self.projection, conv if wide else nn.Sequential(conv))

    def forward(self, x: Tensor) -> Tensor:
        activated = self.act(self.bn1(x))
        skipped = getattr(self, self.projection)(x if self.raw_skip else activated) if self.projection else x
        output: Tensor = self.conv2(self.act(self.bn2(self.conv1(activated)))) + skipped
        return output


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + self.body(x)
        return output


def _stages(block: Block, inputs: int, widths: list[int], depth: int) -> list[nn.Sequential]:
    return [
        nn.Sequential(block(before, width, 2 if stage else 1), *(block(width, width, 1) for _ in range(depth - 1)))
        for stage, (before, width) in enumerate(zip([inputs, *widths], widths, strict=False))
    ]


def _layers18(block: Block) -> dict[str, nn.Module]:
    return {f"layer{number}": stage for number, stage in enumerate(_stages(block, 64, [64, 128, 256, 512], 2), 1)}


def _pool() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def resnet18(shape: Shape, classes: int, activation: Activation) -> nn.Module:
    layers = _layers18(partial(BasicBlock, activation=activation))
    return _named(
        conv1=_conv(shape[0], 64),
        bn1=nn.BatchNorm2d(64),
        act=activation(),
        **layers,
        pool=_pool(),
        linear=nn.Linear(512, classes),
    )


def preact_resnet18(shape: Shape, classes: int, activation: Activation, raw_skip: bool = False) -> nn.Module:
    """With `raw_skip`, as in Wong et al., shortcuts project a block's input from before its activation."""
    layers = _layers18(partial(PreActBlock, activation=activation, raw_skip=raw_skip))
    return _named(
        conv1=_conv(shape[0], 64),
        **layers,
        bn=nn.BatchNorm2d(512),
        act=activation(),
        pool=_pool(),
        linear=nn.Linear(512, classes),
    )


def compact(shape: Shape, classes: int, activation: Activation) -> nn.Module:
    """3M parameters for a sixth of ResNet-18's arithmetic: three times, halve the image and add two convolutions."""
    layers: list[nn.Module] = []
    for before, width in pairwise((shape[0], 64, 160, 320)):
        halving = nn.Conv2d(before, width, 3 if layers else 4, 2, 1, bias=False), nn.BatchNorm2d(width), activation()
        layers += [*halving, Residual(*units(width, [(width, 1)] * 2, activation))]
    return nn.Sequential(*layers, _pool(), nn.Linear(width, classes))


def wide_resnet(depth: int, width: int, shape: Shape, classes: int, activation: Activation) -> nn.Module:
    if (depth - 4) % 6 or not width:
        raise InputError(f"there is no wrn-{depth}-{width}: the depth must be 6n + 4, and the width 1 or more")
    widths = [16 * width, 32 * width, 64 * width]
    stages = _stages(partial(PreActBlock, activation=activation, wide=True), 16, widths, (depth - 4) // 6)
    blocks = {f"block{number}": _named(layer=stage) for number, stage in enumerate(stages, 1)}
    return _named(
        conv1=_conv(shape[0], 16),
        **blocks,
        bn1=nn.BatchNorm2d(widths[-1]),
        act=activation(),
        pool=_pool(),
        fc=nn.Linear(widths[-1], classes),
    )
