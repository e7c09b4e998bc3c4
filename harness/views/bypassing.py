"""Gradients around whatever the model does to an image before it classifies it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.engine import Forward
from harness.views.watching import LAYERS, Call, valued_as, watched


def _stand_in(images: Tensor, inputs: Tensor) -> Tensor | None:
    """The images in the shape of a layer's input, if that may be one or more processed copies of them."""
    if not inputs.ndim or len(inputs) % len(images) or not inputs.is_floating_point():
        return None
    copies = images.repeat(len(inputs) // len(images), 1, 1, 1)
    if inputs.ndim == 4 and inputs.shape[1] == images.shape[1]:
        return F.interpolate(copies, inputs.shape[2:], mode="bilinear")
    return copies.flatten(1) if inputs.shape[1:] == (math.prod(images.shape[1:]),) else None


def bypassed(forward: Forward) -> Forward:
    """Gradients go straight from the last layer that takes an image: past JPEG, NumPy, filters and purifiers."""

    def view(images: Tensor) -> Tensor:
        def handler(call: Call) -> Any:
            if call.name in LAYERS and (source := _stand_in(images, call.input)) is not None:
                return call.on(valued_as(call.input, source))
            return call()

        return watched(forward, handler)(images.detach()) if images.requires_grad else forward(images)

    return view


class _ReachedError(Exception):
    pass


def _first_input(forward: Forward, images: Tensor) -> Tensor:
    def handler(call: Call) -> Any:
        if call.name in LAYERS:
            raise _ReachedError(call.input)
        return call()

    try:
        watched(forward, handler)(images)
    except _ReachedError as reached:
        inputs: Tensor = reached.args[0]
        return inputs
    raise ValueError("the model has no layer")


def secant(forward: Forward, step: float) -> Forward:
    """For a code of each pixel on its own, such as a thermometer: its slope between the pixel less and plus `step`."""

    def view(images: Tensor) -> Tensor:
        if not images.requires_grad:
            return forward(images)
        lines = []
        for channel, move in enumerate(step * torch.eye(images.shape[1], device=images.device)[:, :, None, None]):
            up, down = (_first_input(forward, (images.detach() + m).clamp(0, 1)) for m in (move, -move))
            slopes = (up - down).reshape(len(images), -1, *images.shape[2:])
            lines.append((slopes * images[:, channel, None]).view(up.shape))

        def handler(call: Call) -> Any:
            if call.name not in LAYERS or not lines:
                return call()
            source = torch.stack(lines).sum(0)
            lines.clear()
            return call.on(valued_as(call.input, source))

        return watched(forward, handler)(images.detach())

    return view
