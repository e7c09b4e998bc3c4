"""Watching a forward pass, and giving its tensors other gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.engine import Forward

LAYERS = {"conv2d", "linear", "addmm", "matmul", "__matmul__", "mm"}


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """Without an exported graph's overload, as in `relu.default`."""
        return getattr(self.function, "__name__", "").partition(".")[0]

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else None

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def on(self, first: Tensor) -> Any:
        return self.function(first, *self.args[1:], **self.kwargs)


Handler = Callable[[Call], Any]


class _Watch(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.handler(Call(func, args, kwargs or {}))


def watched(forward: Forward, handler: Handler) -> Forward:
    """`handler` makes each torch call in the model's place."""

    def view(images: Tensor) -> Tensor:
        with _Watch(handler):
            return forward(images)

    return view


def has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def valued_as(value: Tensor, source: Tensor) -> Tensor:
    """Equal to `value`, with the gradient of `source`."""
    return _Graft.apply(source, value.data)  # type: ignore[no-any-return]


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
