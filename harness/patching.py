"""Logits of images that differ from known ones inside one window, from only the activations that the window reaches."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from harness.layers import has_hooks
from harness.subject import as_logits

# Layers, functions and methods that treat each position by itself, by their names in lower case.
POINTWISE = frozenset(
    {"relu", "leakyrelu", "silu", "gelu", "elu", "softplus", "sigmoid", "tanh", "identity", "dropout", "batchnorm2d"}
    | {"add", "sub", "mul", "div", "truediv"}
)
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


def _slides(layer: nn.Module | None) -> TypeGuard[Sliding]:
    if has_hooks(layer):
        return False
    if type(layer) is nn.Conv2d:
        return layer.padding_mode == "zeros" and layer.dilation == (1, 1) and isinstance(layer.padding, tuple)
    return type(layer) is nn.MaxPool2d and layer.dilation == 1 and not layer.ceil_mode and not layer.return_indices


class Patcher(fx.Interpreter):
    """A traced network's activations for one batch. `logits` tries a change, and `keep` adopts rows of it."""

    def __init__(
        self, net: fx.GraphModule, precision: Callable[[], AbstractContextManager[Any]], images: Tensor
    ) -> None:
        super().__init__(net)
        self.precision, self.extra_traceback = precision, False
        self.layers = {
            node: net.get_submodule(str(node.target)) for node in net.graph.nodes if node.op == "call_module"
        }
        self.local: dict[fx.Node, Window] = {}  # the nodes that can be computed on a window, with their extents
        self.maps: dict[fx.Node, Tensor] = {}
        self.patches: dict[fx.Node, Patch] = {}
        self._run(images.clone())  # a layer may work in place

    def logits(self, change: Patch) -> Tensor:
        window, patch = change
        self.patches = {next(iter(self.local)): (window, patch.clone())}
        return self._run()

    def keep(self, rows: Tensor) -> None:
        for node, maps in self.maps.items():
            window, patch = self.patches[node]
            window.of(maps).index_copy_(0, rows, patch.index_select(0, rows))

    def _run(self, *images: Tensor) -> Tensor:
        with torch.no_grad(), self.precision():
            return as_logits(self.run(*images))

    def run_node(self, node: fx.Node) -> Any:
        if not self.patches:
            return self._remember(node, super().run_node(node))
        if node in self.patches:
            return None
        inputs = [source for source in node.all_input_nodes if source in self.local]
        if node not in self.local:
            return self._on(node, {source: self._read(source, self.local[source]) for source in inputs})
        window = Window.around(self.patches[source][0] for source in inputs)
        if _slides(layer := self.layers.get(node)):
            self.patches[node] = self._slide(node, layer, window)
        else:
            self.patches[node] = window, self._on(node, {source: self._read(source, window) for source in inputs})
        return None

    def _on(self, node: fx.Node, inputs: dict[fx.Node, Tensor]) -> Any:
        self.env.update(inputs)
        return super().run_node(node)

    def _remember(self, node: fx.Node, value: Any) -> Any:
        if node.op == "placeholder" or self._is_local(node):
            self.local[node] = Window.whole(value)
            # A patch that only goes through pointwise layers is never read beyond its own window.
            if not all(self._is_pointwise(user) and self._sources(user) == [node] for user in node.users):
                self.maps[node] = value.clone()
        return value

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        return [source for source in node.all_input_nodes if source.op != "get_attr"]

    def _is_pointwise(self, node: fx.Node) -> bool:
        layer = self.layers.get(node)
        name = getattr(node.target, "__name__", str(node.target)) if layer is None else type(layer).__name__
        constants = (self.fetch_attr(str(n.target)) for n in node.all_input_nodes if n.op == "get_attr")
        uniform = all(constant.ndim <= 4 and math.prod(constant.shape[-2:]) == 1 for constant in constants)
        return name.lower().replace("_", "") in POINTWISE and uniform and not has_hooks(layer)

    def _is_local(self, node: fx.Node) -> bool:
        extents = {self.local.get(source) for source in self._sources(node)}
        return (
            len(extents) == 1 and None not in extents and (_slides(self.layers.get(node)) or self._is_pointwise(node))
        )

    def _read(self, node: fx.Node, window: Window) -> Tensor:
        changed, patch = self.patches[node]
        if window == changed:
            return patch
        values, shared = window.of(self.maps[node]).clone(), window & changed
        if all(shared):
            shared.of(values, window).copy_(shared.of(patch, changed))
        return values

    def _slide(self, node: fx.Node, layer: Sliding, changed: Window) -> Patch:
        (source,), outputs, inputs = node.all_input_nodes, [], []
        for span, extent, (size, stride, padding) in zip(changed, self.local[node], _geometry(layer), strict=True):
            # A stride beyond the kernel's size may skip the change. One output is then computed all the same.
            first = min(max((span.start + padding - size) // stride + 1, 0), extent.stop - 1)
            last = max(min((span.stop - 1 + padding) // stride, extent.stop - 1), first)
            outputs.append(range(first, last + 1))
            inputs.append(range(first * stride - padding, last * stride - padding + size))
        window = Window(*outputs)
        few = len(window.rows) * len(window.columns) <= FEW_POSITIONS
        if window == self.local[node] and not few:
            return window, layer(self._read(source, self.local[source]))
        inside = Window(*inputs) & self.local[source]
        pads = [
            pad
            for all_, real in zip(inputs, inside, strict=True)
            for pad in (all_.stop - real.stop, real.start - all_.start)
        ]
        values = self._read(source, inside)
        if any(pads):
            values = F.pad(values, pads[::-1], value=-math.inf if isinstance(layer, nn.MaxPool2d) else 0)
        if isinstance(layer, nn.MaxPool2d):
            return window, F.max_pool2d(values, layer.kernel_size, layer.stride)
        if few and layer.groups == 1:
            fields = values.unfold(2, layer.kernel_size[0], layer.stride[0]).unfold(
                3, layer.kernel_size[1], layer.stride[1]
            )
            weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
            return window, F.linear(fields.permute(0, 2, 3, 4, 5, 1).flatten(3), weight, layer.bias).permute(0, 3, 1, 2)
        return window, F.conv2d(values, layer.weight, layer.bias, layer.stride, groups=layer.groups)
