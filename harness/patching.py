"""Logits of images that differ from known ones inside one window, from only the activations that the window reaches."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx

from harness.layers import has_hooks
from harness.subject import as_logits
from harness.windows import FEW_POSITIONS, Patch, Sliding, Window, padded, reach, slide, slides

# Layers, functions and methods that treat each position by itself, by their names in lower case.
POINTWISE = frozenset(
    {"relu", "leakyrelu", "silu", "gelu", "elu", "softplus", "sigmoid", "tanh", "identity", "dropout", "batchnorm2d"}
    | {"add", "sub", "mul", "div", "truediv"}
)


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
        if slides(layer := self.layers.get(node)):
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
        return len(extents) == 1 and None not in extents and (slides(self.layers.get(node)) or self._is_pointwise(node))

    def _read(self, node: fx.Node, window: Window) -> Tensor:
        changed, patch = self.patches[node]
        if window == changed:
            return patch
        values, shared = window.of(self.maps[node]).clone(), window & changed
        if all(shared):
            shared.of(values, window).copy_(shared.of(patch, changed))
        return values

    def _slide(self, node: fx.Node, layer: Sliding, changed: Window) -> Patch:
        (source,) = node.all_input_nodes
        outputs, inputs = reach(layer, changed, self.local[node])
        if outputs == self.local[node] and outputs.positions > FEW_POSITIONS:
            return outputs, layer(self._read(source, self.local[source]))
        inside = inputs & self.local[source]
        return outputs, slide(layer, padded(layer, self._read(source, inside), inside, inputs), outputs)
