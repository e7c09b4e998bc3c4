"""Gradients where the model's own code cuts them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.engine import Forward
from harness.views.watching import Call, has_gradient, valued_as, watched

STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
READ_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


def straight_through(forward: Forward) -> Forward:
    """Rounding and other steps pass gradients on as the identity does (BPDA)."""

    def handler(call: Call) -> Any:
        if call.name in STEPS and has_gradient(call.input):
            return valued_as(call(), call.input)
        if call.name.removesuffix("_") in STEPS and has_gradient(call.input):
            call.on(call.input.data)  # in place, unseen by autograd
            return call.input
        return call()

    return watched(forward, handler)


def attached(forward: Forward) -> Forward:
    """`detach`, `.data` and `no_grad` inside the model cut nothing."""

    def handler(call: Call) -> Any:
        if has_gradient(call.input) and (call.name == "detach" or call.function == READ_DATA):
            return call.input.clone()
        if call.name in ("numpy", "__array__"):
            return call.on(call.input.data)
        if call.name in ("grad", "backward"):  # the model's own, which would free what we need
            return replace(call, kwargs=call.kwargs | {"retain_graph": True})()
        return None if call.name == "_set_grad_enabled" else call()

    return lambda images: (watched(forward, handler) if images.requires_grad else forward)(images)


def guided_by(forward: Forward, guide: Forward) -> Forward:
    """The model's outputs with another function's gradients: a transfer attack that is scored at every step."""

    def view(images: Tensor) -> Tensor:
        with torch.no_grad():
            outputs = forward(images.detach())
        return valued_as(outputs, guide(images)) if images.requires_grad else outputs

    return view


def smoothed(forward: Forward, noise: Callable[[Tensor], Tensor]) -> Forward:
    """Gradients are those of a pair of nearby points, which averages fine ripples away."""

    def nearby(images: Tensor) -> Tensor:
        offset = noise(images)
        return forward((images + offset).clamp(0, 1)) + forward((images - offset).clamp(0, 1))

    return guided_by(forward, nearby)
