"""A faster copy of a model to search on. Each speed-up is kept only if the copy still agrees with the original."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from harness.engine import Engine, Forward
from harness.fixed_shapes import FixedShapes, compiled, graphed
from harness.frozen_layers import speed_up_gradients
from harness.hardware import fast_dtype
from harness.lanes import LANES, lanes_pay
from harness.objectives import margin
from harness.rows import TINY, per_row
from harness.subject import as_logits

# Below this many FLOPs per image, casting costs more than 16 bits save.
LOW_PRECISION_FLOPS = 1e6
# Jobs of fewer FLOPs end before compilation has paid for itself.
COMPILE_FLOPS = {"cpu": 3e14, "cuda": 3e16}
GRAPH_PASSES = 2e5
LANE_PASSES = 1000  # per example; a short search has too many small batches, where threads only contend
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
            self.flops += 2 * output.numel() * args[1][0].numel()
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


def _copy(model: nn.Module, device: torch.device, dtype: torch.dtype, rewrite: bool) -> Forward:
    net: nn.Module = copy.deepcopy(_Whole(model)).eval().requires_grad_(False)
    if rewrite and any(isinstance(layer, nn.BatchNorm2d) for layer in net.modules()):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # not every model can be traced
            net = fuse(net).requires_grad_(False)
    layers = {name: layer for name, layer in net.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
    if dtype != torch.float32 and layers and isinstance(layers[last := next(reversed(layers))], nn.Linear):
        # 16-bit logits tie too often for attacks that compare losses.
        net.set_submodule(last, _Float32(layers.pop(last)))
    for layer in layers.values():
        layer.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if rewrite and device.type == "cpu":
        speed_up_gradients(net)

    def forward(images: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            return as_logits(net(images))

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


def _candidates(model: nn.Module, device: torch.device, cost: Cost) -> Iterator[Callable[[], Forward]]:
    dtype = fast_dtype(device) if cost.flops >= LOW_PRECISION_FLOPS else torch.float32
    for precision in dict.fromkeys((dtype, torch.float32)):
        for rewrite in True, False:
            yield partial(_copy, model, device, precision, rewrite)


def fast_engine(
    exact: Engine, model: nn.Module, images: Tensor, labels: Tensor, cost: Cost, examples: int, passes_each: int
) -> Engine:
    """The fastest engine that agrees with `exact` on the images, for a job of the given size."""

    def lead(logits: Tensor) -> Tensor:
        return margin(logits, labels)

    _, true_margin, true_gradient = exact.gradient(images, lead)
    for build in _candidates(model, images.device, cost):
        try:
            engine = replace(exact.through(build()), tolerant=False)
            _, fast_margin, gradient = engine.gradient(images, lead)
        except Exception:  # anything can go wrong in copying a stranger's model
            continue
        error = float((fast_margin - true_margin).abs().max())
        cosine = F.cosine_similarity(gradient.flatten(1), true_gradient.flatten(1), eps=1e-30).median()
        if cosine >= MIN_COSINE and error <= 0.1 * float(true_margin.abs().max()):
            break
    else:
        return exact

    forward, size, passes = engine.forward, exact.meter.batch_size, examples * passes_each
    if cost.flops * passes >= COMPILE_FLOPS.get(images.device.type, float("inf")):
        forward = FixedShapes(forward, compiled, [size])
    elif lanes_pay(images.device) and passes_each >= LANE_PASSES:
        # A copy each, since a model may keep state between its layers.
        engine = replace(engine, lanes=(forward, *(build() for _ in range(LANES - 1))))
    if images.is_cuda and passes >= GRAPH_PASSES:
        forward = FixedShapes(forward, graphed, [1 << power for power in range(size.bit_length())])
    return replace(engine, forward=forward, noise=exact.noise + 2 * error, original=exact)
