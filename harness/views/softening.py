"""Gradients through ReLUs that are off.

Networks that were trained on large radii switch their units off over most of the ball. The true gradient then says
nothing of the pixels that would switch them on.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.engine import Forward
from harness.rows import TINY
from harness.views.watching import Call, has_gradient, watched


@dataclass(frozen=True)
class Kinks:
    """A function with slope 1 between `low` and `high`, and slope `leak` outside."""

    low: float = 0.0
    high: float | None = None
    leak: float = 0.0

    def slopes(self, inputs: Tensor, softness: float) -> Tensor:
        # Each map has its own scale, and the features of a dense layer share one.
        width = softness * inputs.abs().mean((2, 3) if inputs.ndim == 4 else -1, keepdim=True) + TINY
        inside = ((inputs - self.low if self.low else inputs) / width).sigmoid_()
        if self.high is not None:
            inside *= ((self.high - inputs) / width).sigmoid_()
        return inside.mul_(1 - self.leak).add_(self.leak) if self.leak else inside


def _kinks(call: Call) -> Kinks | None:
    def given(place: int, name: str, default: Any = None) -> Any:
        return call.args[place] if len(call.args) > place else call.kwargs.get(name, default)

    match call.name.removesuffix("_"):
        case "relu":
            return Kinks()
        case "relu6":
            return Kinks(high=6)
        case "hardtanh":
            return Kinks(given(1, "min_val", -1), given(2, "max_val", 1))
        case "leaky_relu":
            return Kinks(leak=given(1, "negative_slope", 0.01))
        case "clamp" | "clamp_min" if isinstance(given(1, "min"), int | float) and given(2, "max") is None:
            return Kinks(given(1, "min"))
    return None


class _Softened(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, call: Call, kinks: Kinks, softness: float) -> Tensor:
        ctx.save_for_backward(kinks.slopes(inputs, softness))
        outputs: Tensor = call.on(inputs)
        if outputs is inputs:
            ctx.mark_dirty(inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient * ctx.saved_tensors[0], None, None, None


def softened(forward: Forward, softness: float) -> Forward:
    """The same outputs, with a sigmoid for the slope at each kink. Its width is `softness` times the mean input."""

    def handler(call: Call) -> Any:
        if has_gradient(call.input) and call.input.ndim > 1 and (kinks := _kinks(call)):
            return _Softened.apply(call.input, call, kinks, softness)
        return call()

    return watched(forward, handler)
