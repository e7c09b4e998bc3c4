"""Views of a model that decide as it does, but have gradients that an attack can use.

Each view watches the torch functions that the model calls, so none needs to know how the model is built.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.engine import Forward

STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
LAYERS = {"conv2d", "linear", "matmul", "__matmul__", "mm"}
SQUASHES = {"softmax", "log_softmax", "sigmoid", "tanh", "argmax"}

Call = Callable[..., Any]
Handler = Callable[[str, Call, Sequence[Any]], Any]


class _Intercept(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.handler(getattr(func, "__name__", ""), lambda *given: func(*given, **(kwargs or {})), args)


def _intercepted(forward: Forward, handler: Handler, images: Tensor) -> Tensor:
    with _Intercept(handler):
        return forward(images)


def _valued_as(value: Tensor, source: Tensor) -> Tensor:
    """Equal to `value`, with the gradient of `source`."""
    return _Graft.apply(source, value.data)  # type: ignore[no-any-return]


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(forward: Forward) -> Forward:
    """Rounding and other steps pass gradients on as the identity does (BPDA)."""

    def handler(name: str, call: Call, args: Sequence[Any]) -> Any:
        if name in STEPS and args[0].requires_grad:
            return _valued_as(call(*args), args[0])
        if name.removesuffix("_") in STEPS and args[0].requires_grad:
            call(args[0].data, *args[1:])  # in place, unseen by autograd
            return args[0]
        return call(*args)

    return lambda images: _intercepted(forward, handler, images)


def attached(forward: Forward) -> Forward:
    """`detach` and `no_grad` inside the model cut nothing."""

    def handler(name: str, call: Call, args: Sequence[Any]) -> Any:
        if name == "detach":
            return args[0]
        if name in ("numpy", "__array__"):
            return call(args[0].data, *args[1:])
        return None if name == "_set_grad_enabled" else call(*args)

    return lambda images: _intercepted(forward, handler, images)


def bypassed(forward: Forward) -> Forward:
    """Gradients skip all that comes before the first layer: JPEG, NumPy, filters, quantization."""

    def view(images: Tensor) -> Tensor:
        pending = True

        def handler(name: str, call: Call, args: Sequence[Any]) -> Any:
            nonlocal pending
            # A layer that keeps the number of values is taken for a filter, and so for preprocessing.
            if pending and name in LAYERS and args[0].numel() == images.numel() != call(*args).numel():
                pending = False
                return call(_valued_as(args[0], images.reshape(args[0].shape)), *args[1:])
            return call(*args)

        return _intercepted(forward, handler, images.detach())

    return view


def smoothed(forward: Forward, noise: Callable[[Tensor], Tensor]) -> Forward:
    """Gradients are those of a pair of nearby points, which averages fine ripples away."""

    def view(images: Tensor) -> Tensor:
        outputs = forward(images.detach())
        if not images.requires_grad:
            return outputs
        offset = noise(images)
        return _valued_as(outputs, forward((images + offset).clamp(0, 1)) + forward((images - offset).clamp(0, 1)))

    return view


def guided_by(forward: Forward, surrogate: Forward) -> Forward:
    """The model's outputs with another network's gradients: a transfer attack that is scored at every step."""

    def view(images: Tensor) -> Tensor:
        outputs = forward(images.detach())
        return _valued_as(outputs, surrogate(images)) if images.requires_grad else outputs

    return view


def _class_scores(forward: Forward, images: Tensor) -> list[Tensor]:
    """Every tensor on the way that might hold the logits, and last the output itself."""
    seen: list[Tensor] = []

    def handler(name: str, call: Call, args: Sequence[Any]) -> Any:
        output = call(*args)
        if name in LAYERS or name in SQUASHES:
            seen.append(output if name in LAYERS else args[0])
        return output

    outputs = _intercepted(forward, handler, images)
    return [scores for scores in seen if scores.shape == outputs.shape and scores.is_floating_point()] + [outputs]


def unsquashed(forward: Forward, images: Tensor) -> Forward:
    """The logits from before a softmax or other squashing, else log-probabilities, at a moderate scale."""
    with torch.no_grad():
        *inner, outputs = _class_scores(forward, images)
    top = outputs.amax(1)

    def decides_alike(scores: Tensor) -> bool:
        return bool((outputs.gather(1, scores.argmax(1, keepdim=True)).squeeze(1) == top).all())

    # Searching from the end: earlier tensors may belong to one member of an ensemble.
    places = [place for place, scores in enumerate(inner) if decides_alike(scores) and not _squashed(scores)]
    place = places[-1] if places else -1
    logarithm = not places and _squashed(outputs)

    def logits(images: Tensor) -> Tensor:
        scores = _class_scores(forward, images)[place].float()
        return scores.clamp_min(1e-37).log() if logarithm else scores

    with torch.no_grad():
        scale = float(logits(images).nan_to_num(0, 0, 0).std(1).median()) / 3 or 1.0
    return lambda images: logits(images) / scale


def _squashed(scores: Tensor) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)
