"""A plain function as a module, whose children are the networks that it calls."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from harness.errors import InputError

Model = Callable[[Tensor], Any]
DEPTH = 4  # of references that are followed, such as function, object, list, network


class PlainFunction(nn.Module):
    def __init__(self, function: Model) -> None:
        super().__init__()
        self.function = function
        self.networks = nn.ModuleList(dict.fromkeys(_networks(function, DEPTH)))

    def forward(self, images: Tensor) -> Any:
        return self.function(images)

    def __deepcopy__(self, memo: object) -> "PlainFunction":
        raise TypeError("a copy of a function would go on calling the original's networks")


def as_module(model: Model) -> nn.Module:
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InputError(f"the model must be a torch.nn.Module or a function from images to logits, not {given}")
    return model if isinstance(model, nn.Module) else PlainFunction(model)


def _networks(value: object, depth: int) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif depth and not isinstance(value, ModuleType | type):
        for other in _references(value):
            yield from _networks(other, depth - 1)


def _references(value: object) -> Iterator[object]:
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
        yield from value.__defaults__ or ()
        yield from (value.__kwdefaults__ or {}).values()
        yield from (value.__globals__.get(name) for name in _names(value.__code__))
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, list | tuple):
        yield from value
    else:
        yield from (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
