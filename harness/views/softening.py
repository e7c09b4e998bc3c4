"""Gradients through ReLUs that are off.

Networks that were trained on large radii switch their units off over most of the ball. The true gradient then says
nothing of the pixels that would switch them on.
"""

from typing import Any

import torch
from torch import Tensor

from harness.engine import Forward
from harness.rows import TINY
from harness.views.watching import Call, has_gradient, watched


class _SoftRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, softness: float, in_place: bool) -> Tensor:
        # Each map has its own scale, and the features of a dense layer share one.
        scale = inputs.abs().mean((2, 3) if inputs.ndim == 4 else -1, keepdim=True)
        ctx.save_for_backward((inputs / (softness * scale + TINY)).sigmoid_())
        if in_place:
            ctx.mark_dirty(inputs)
        return inputs.relu_() if in_place else inputs.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None


def softened(forward: Forward, softness: float) -> Forward:
    """The same outputs, with a sigmoid for each ReLU's slope. Its width is `softness` times the mean input."""

    def handler(call: Call) -> Any:
        if call.name in ("relu", "relu_") and has_gradient(call.input):
            return _SoftRelu.apply(call.input, softness, call.name == "relu_" or call.kwargs.get("inplace", False))
        return call()

    return watched(forward, handler)
