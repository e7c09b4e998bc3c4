"""Windows of feature maps, and what a convolution or a pooling layer makes of one."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn
from torch.nn import functional as F

from harness.layers import has_hooks

FEW_POSITIONS = 6  # up to here, one matrix product is faster than a convolution


class Window(NamedTuple):
    rows: range
    columns: range

    @classmethod
    def whole(cls, maps: Tensor) -> "Window":
        return cls(*map(range, maps.shape[2:]))

    @classmethod
    def around(cls, windows: Iterable["Window"]) -> "Window":
        return cls(
            *(range(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*windows, strict=True))
        )

    def __and__(self, other: "Window") -> "Window":
        return Window(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self, other, strict=True)))

    @property
    def positions(self) -> int:
        return len(self.rows) * len(self.columns)

    def of(self, maps: Tensor, origin: "Window | None" = None) -> Tensor:
        """A view of this window, in maps that begin where `origin` does."""
        top, left = (origin.rows.start, origin.columns.start) if origin else (0, 0)
        return maps.narrow(2, self.rows.start - top, len(self.rows)).narrow(
            3, self.columns.start - left, len(self.columns)
        )


Patch = tuple[Window, Tensor]
Sliding = nn.Conv2d | nn.MaxPool2d


def _geometry(layer: Sliding) -> list[tuple[int, ...]]:
    """Kernel size, stride and padding, for each axis."""
    pairs: Any = (v if isinstance(v, tuple) else (v, v) for v in (layer.kernel_size, layer.stride, layer.padding))
    return list(zip(*pairs, strict=True))


def slides(layer: nn.Module | None) -> TypeGuard[Sliding]:
    if has_hooks(layer):
        return False
    if type(layer) is nn.Conv2d:
        return layer.padding_mode == "zeros" and layer.dilation == (1, 1) and isinstance(layer.padding, tuple)
    return type(layer) is nn.MaxPool2d and layer.dilation == 1 and not layer.ceil_mode and not layer.return_indices


def reach(layer: Sliding, changed: Window, extent: Window) -> tuple[Window, Window]:
    """The outputs within `extent` that see a changed input, and the inputs that those read, padding included."""
    outputs, inputs = [], []
    for span, whole, (size, stride, padding) in zip(changed, extent, _geometry(layer), strict=True):
        # A stride beyond the kernel's size may skip the change. One output is then computed all the same.
        first = min(max((span.start + padding - size) // stride + 1, 0), whole.stop - 1)
        last = max(min((span.stop - 1 + padding) // stride, whole.stop - 1), first)
        outputs.append(range(first, last + 1))
        inputs.append(range(first * stride - padding, last * stride - padding + size))
    return Window(*outputs), Window(*inputs)


def padded(layer: Sliding, values: Tensor, inside: Window, wanted: Window) -> Tensor:
    """The values of the window `inside`, filled out to `wanted` as the layer pads."""
    pads = [p for want, has in zip(wanted, inside, strict=True) for p in (want.stop - has.stop, has.start - want.start)]
    return F.pad(values, pads[::-1], value=-math.inf if isinstance(layer, nn.MaxPool2d) else 0) if any(pads) else values


def slide(layer: Sliding, values: Tensor, outputs: Window) -> Tensor:
    """The layer on values that are padded already."""
    if isinstance(layer, nn.MaxPool2d):
        return F.max_pool2d(values, layer.kernel_size, layer.stride)
    if outputs.positions > FEW_POSITIONS or layer.groups > 1:
        return F.conv2d(values, layer.weight, layer.bias, layer.stride, groups=layer.groups)
    for axis, (size, stride, _) in enumerate(_geometry(layer), 2):
        values = values.unfold(axis, size, stride)
    weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
    return F.linear(values.permute(0, 2, 3, 4, 5, 1).flatten(3), weight, layer.bias).permute(0, 3, 1, 2)
