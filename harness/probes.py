"""Cheap tests for masked gradients, on a few examples."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from harness.attacks.task import Task
from harness.engine import Engine, Forward, magnitude
from harness.objectives import margin, rival_lead
from harness.rows import TINY, cosines, dot, length, peak
from harness.views.reconnecting import attached, straight_through
from harness.views.watching import LAYERS, Call, watched

REPEATS = 12  # a coin tossed once per batch escapes notice 1 time in 2,000
WATCHED_VALUES = 4096
UNDERFLOW_MARGIN = 87.0  # exp(-87) is the least normal float32
NUDGE = 0.5 / 255  # each way, so that 8-bit rounding shows
NUDGED_VALUES = 3072  # moving more at once takes a healthy network out of its linear range
MAX_SLOPE_ERROR = 0.6
MIN_AGREEMENT = 0.98
SAME = 0.999


def jitter(engine: Engine, images: Tensor) -> float:
    """How much outputs vary between calls with the same input; 0 for a model that is not random.

    A vote hides its randomness wherever it is sure, so the last layer inside the model is watched too.
    """
    layers: list[Tensor] = []

    def remember(call: Call) -> Any:
        output = call()
        if call.name in LAYERS and isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            layers[-1] = output.detach().float().flatten()[:WATCHED_VALUES].clone()
        return output

    def outputs() -> Tensor:
        layers.append(images.new_zeros(1))
        return watching.logits(images[:2])

    watching = engine.through(watched(engine.forward, remember))
    drawn = torch.stack([outputs() for _ in range(REPEATS)])
    spread, inner = float(drawn.std(0).amax(1).mean()), pad_sequence(layers)
    # Some GPU kernels add in a varying order.
    if spread > 2e-5 * magnitude(drawn):
        return spread
    return float(inner.std(1).max()) if inner.std(1).max() > 1e-3 * inner.abs().max() else 0.0


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())


def slope_error(engine: Engine, task: Task, gradient: Tensor) -> float:
    """How wrongly gradients predict central differences along random directions: near 0 is right, 1 useless."""
    images, objective = task.ball.center, rival_lead(task.labels, task.rivals[:, 0])
    share = min(NUDGED_VALUES / images[0].numel(), 1)
    predicted, measured = [], []
    for direction in range(2):
        noise = task.draws.fork("nudge", direction).symmetric(*images.shape[1:])
        nudge = NUDGE * noise.sign() * (noise.abs() < share)
        up, down = (images + nudge).clamp(0, 1), (images - nudge).clamp(0, 1)
        predicted.append(dot(gradient, up - down).flatten())
        measured.append(objective(engine.logits(up)) - objective(engine.logits(down)))
    expected, actual = torch.cat(predicted), torch.cat(measured)
    # An example's error is measured against its own slope, so that steep examples do not drown the rest.
    scale = torch.maximum(2 * NUDGE * share**0.5 * length(gradient).flatten().repeat(2), actual.abs()) + TINY
    return float(((actual - expected) / scale).square().mean().sqrt())


def probe(engine: Engine, task: Task, random: bool) -> list[str]:
    """The flags that a model earns on correctly classified examples."""
    images, objective = task.ball.center, rival_lead(task.labels, task.rivals[:, 0])
    outputs, _, gradient = engine.raw_gradient(images, objective)
    finite = bool(gradient.isfinite().all())
    gradient = gradient.nan_to_num(0, 0, 0)
    found = {
        "random": random,
        "softmax-output": are_probabilities(outputs),
        "saturated-output": bool(margin(outputs, task.labels).median() > UNDERFLOW_MARGIN),
        "nan-gradient": not finite,
        "zero-gradient": finite and bool((peak(gradient) == 0).float().mean() >= 0.25),
    }
    if not any(found.values()):
        stepless = straight_through(engine.forward)
        unstepped, uncut = (gradient_through(engine, view, task) for view in (stepless, attached(stepless)))
        found["misleading-gradient"] = (
            (unstepped is not None and agreement(gradient, unstepped) < MIN_AGREEMENT)
            or (unstepped is not None and uncut is not None and agreement(unstepped, uncut) < SAME)
            or slope_error(engine, task, gradient) > MAX_SLOPE_ERROR
        )
    return [flag for flag, fired in found.items() if fired]


def gradient_through(engine: Engine, view: Forward, task: Task) -> Tensor | None:
    """None if the model's code does not run under this view, or gives no gradient."""
    try:
        objective = rival_lead(task.labels, task.rivals[:, 0])
        _, _, gradient = replace(engine.through(view), repeats=1).gradient(task.ball.center, objective)
    except Exception:  # a view may break a stranger's code in any way
        return None
    return gradient if gradient.any() else None


def agreement(first: Tensor, second: Tensor) -> float:
    """The median cosine between two batches of gradients."""
    return float(cosines(first, second).median())
