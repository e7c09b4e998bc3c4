"""A faster copy of a model to search on. Each speed-up is kept only if the copy still agrees with the original."""

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from harness.engine import Engine, Forward
from harness.fixed_shapes import FixedShapes, compiled, graphed
from harness.frozen_layers import speed_up_gradients
from harness.hardware import fast_dtype
from harness.lanes import LANES, lanes_pay
from harness.objectives import margin
from harness.patching import Patcher
from harness.rows import TINY, per_row
from harness.subject import as_logits
from harness.windows import Window

# Below this many FLOPs per image, casting costs more than 16 bits save.
LOW_PRECISION_FLOPS = 1e6
# Jobs of fewer FLOPs end before compilation has paid for itself.
COMPILE_FLOPS = {"cpu": 3e14, "cuda": 3e16}
GRAPH_PASSES = 2e5
LANE_PASSES = 1000  # per example; a short search has too many small batches, where threads only contend
PATCH_FLOPS = 5e8  # per batch; below it, cutting windows out costs more than it saves
CPU_ACTIVATIONS = 1.2e7  # values per batch: about what a last-level cache holds
MIN_COSINE = 0.9


@dataclass
class Cost(TorchFunctionMode):
    """Counts the FLOPs and activations of convolutions and dense layers."""

    flops: float = 0
    activations: float = 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in (F.conv2d, F.linear) and len(args) > 1:
            self.flops += 2 * output.numel() * args[1].shape[1:].numel()
            self.activations += output.numel()
        return output


def cost_per_image(engine: Engine, images: Tensor) -> Cost:
    with Cost() as cost:
        engine.outputs(images)
    return Cost(cost.flops / len(images), cost.activations / len(images) + images[0].numel())


def fitting_batch_size(cost: Cost, device: torch.device) -> int:
    """A power of two that fits the cache or the card."""
    if device.type == "cuda":
        # About 32 bytes per activation are kept for the backward pass; use a quarter of the card.
        low, high, fits = (8, 2048, torch.cuda.get_device_properties(device).total_memory / 128 / cost.activations)
    else:
        low, high, fits = 16, 512, CPU_ACTIVATIONS / cost.activations
    return 1 << (int(min(max(fits, low), high)).bit_length() - 1)


class _Whole(nn.Module):
    """Makes the model a submodule, so that tracing sees its own hooks too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(images)


class _Float32(_Whole):
    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, enabled=False):
            return self.model(images.float())


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, _Float32) or super().is_leaf_module(module, name)


def _precision(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    low = dtype != torch.float32
    return torch.autocast(device.type, dtype if low else None, enabled=low, cache_enabled=False)


def _folded(net: nn.Module) -> nn.Module:
    """BatchNorm folded into the layer before it, unless weights are used twice: they would be folded twice."""
    traced = fx.symbolic_trace(net)
    layers = [traced.get_submodule(str(node.target)) for node in traced.graph.nodes if node.op == "call_module"]
    stateful = [layer for layer in layers if layer.state_dict()]
    return fuse(traced, no_trace=True) if len(set(stateful)) == len(stateful) else net


def _frozen(model: nn.Module, dtype: torch.dtype, rewrite: bool) -> nn.Module:
    net: nn.Module = copy.deepcopy(_Whole(model)).requires_grad_(False)
    if rewrite and any(isinstance(layer, nn.BatchNorm2d) for layer in net.modules()):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # not every model can be traced
            net = _folded(net).requires_grad_(False)
    layers = {name: layer for name, layer in net.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
    if dtype != torch.float32 and layers and isinstance(layers[last := next(reversed(layers))], nn.Linear):
        # 16-bit logits tie too often for attacks that compare losses.
        net.set_submodule(last, _Float32(layers.pop(last)))
    for layer in layers.values():
        layer.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return net


def _copy(model: nn.Module, device: torch.device, dtype: torch.dtype, rewrite: bool) -> Forward:
    net = _frozen(model, dtype, rewrite)
    if rewrite and device.type == "cpu":
        speed_up_gradients(net)

    def forward(images: Tensor) -> Tensor:
        with _precision(device, dtype):
            return as_logits(net(images.clone())).clone()  # the model may write to either in place

    return _with_scaled_gradients(forward) if dtype == torch.float16 else forward


def _with_scaled_gradients(forward: Forward) -> Forward:
    """Carry each example's gradient through float16 at unit scale, where a confident loss would underflow."""

    def scaled(images: Tensor) -> Tensor:
        if not images.requires_grad:
            return forward(images)
        scales: list[Tensor] = []

        def shrink(gradient: Tensor) -> Tensor:
            scales.append(gradient.abs().amax(1, keepdim=True) + TINY)
            return gradient / scales[-1]

        inputs = images.view_as(images)
        inputs.register_hook(lambda gradient: gradient * per_row(scales.pop()))
        logits = forward(inputs)
        logits.register_hook(shrink)
        return logits

    return scaled


def _patcher(
    model: nn.Module, dtype: torch.dtype, engine: Engine, images: Tensor
) -> Callable[[Tensor], Patcher] | None:
    """Only if it agrees with the engine while windows change in both corners and between them."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # not every model can be traced
        net = _frozen(model, dtype, rewrite=True)
        start = partial(Patcher, fx.GraphModule(net, _Tracer().trace(net)), partial(_precision, images.device, dtype))
        patcher, images = start(images), images.clone()
        for place in 0, 0.4, 1:
            starts = (round(place * (side - side // 4)) for side in images.shape[2:])
            window = Window(*(range(at, at + side // 4) for at, side in zip(starts, images.shape[2:], strict=True)))
            window.of(images).neg_().add_(1)
            if not torch.allclose(
                patcher.logits((window, window.of(images))), engine.logits(images), 1e-4, 2 * engine.noise
            ):
                return None
            patcher.keep(torch.arange(len(images)))
        return start if len(patcher.maps) > 1 else None
    return None


def fast_engine(
    exact: Engine,
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    cost: Cost,
    examples: int,
    passes_each: int,
    float32: bool = False,
) -> Engine:
    """The fastest engine that agrees with `exact` on the images, for a job of the given size."""

    def lead(logits: Tensor) -> Tensor:
        return margin(logits, labels)

    _, true_margin, true_gradient = exact.gradient(images, lead)
    fastest = fast_dtype(images.device) if cost.flops >= LOW_PRECISION_FLOPS and not float32 else torch.float32
    for dtype, rewrite in product(dict.fromkeys((fastest, torch.float32)), (True, False)):
        build = partial(_copy, model, images.device, dtype, rewrite)
        try:
            engine = replace(exact.through(build()), tolerant=False)
            _, fast_margin, gradient = engine.gradient(images, lead)
            engine.outputs(images[:1])  # a model that takes gradients itself fails without them
        except Exception:  # anything can go wrong in copying a stranger's model
            continue
        error = float((fast_margin - true_margin).abs().max())
        cosine = F.cosine_similarity(gradient.flatten(1), true_gradient.flatten(1), eps=1e-30).median()
        if cosine >= MIN_COSINE and error <= 0.1 * float(true_margin.abs().max()):
            break
    else:
        return exact

    engine = replace(engine, noise=exact.noise + 2 * error, original=exact)
    forward, size, passes = engine.forward, exact.meter.batch_size, examples * passes_each
    if images.device.type == "cpu" and passes_each >= LANE_PASSES and cost.flops * min(examples, size) >= PATCH_FLOPS:
        engine = replace(engine, patcher=_patcher(model, dtype, engine, images))
    if cost.flops * passes >= COMPILE_FLOPS.get(images.device.type, float("inf")):
        forward = FixedShapes(forward, compiled, [size])
    elif lanes_pay(images.device) and passes_each >= LANE_PASSES:
        # A copy each, since a model may keep state between its layers.
        engine = replace(engine, lanes=(forward, *(exact.sizes.fit(build()) for _ in range(LANES - 1))))
    if images.is_cuda and passes >= GRAPH_PASSES:
        forward = FixedShapes(forward, graphed, [1 << power for power in range(size.bit_length())])
    return replace(engine, forward=forward)
