"""Watching a model at work, to tell it from another that has the same weights."""

import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from harness.engine import Engine
from harness.identity import Function
from harness.subject import seed_globally, values_of

OFF_GRID = 0.013  # images are moved this far towards grey, so that rounding to 8 bits shows


def observe(net: nn.Module, engine: Engine, images: Tensor, random: bool) -> Function:
    images = images + OFF_GRID * (0.5 - images)
    parts, leads, slopes = _watch(net, engine, images)
    if random:  # what differs even under one seed comes from a generator of its own
        parts = [part for part, again in zip(parts, _watch(net, engine, images)[0], strict=True) if part == again]
        leads = slopes = []
    steps = [step for layer in net.modules() if isinstance(step := getattr(layer, "description", None), str)]
    return Function(sha256=_sha256([*parts, *_unseen(net)]), steps=steps, leads=leads, slopes=slopes)


def _watch(net: nn.Module, engine: Engine, images: Tensor) -> tuple[list[str], list[float], list[float]]:
    trace, leads, slopes = _Trace(net), [], []

    def traced(image: Tensor) -> Tensor:
        with trace:
            return engine.forward(image)

    seed_globally(0, images.device)
    # A model can be compiled only if the compiler is loaded, which takes seconds.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with eager, _noting_code() as called:
        for image in images.split(1):  # alone, so that the batch size changes nothing
            _, lead, slope = replace(engine, forward=traced).gradient(image, _lead)
            leads.append(float(lead))
            slopes.append(float(slope.cpu().double().norm()))
    code = sorted({_sha256(_instructions(each)) for each in called if not _in_a_library(each.co_filename)})
    return [_sha256(trace.operations), _sha256(trace.constants), _sha256(code)], leads, slopes


def _lead(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.unbind(1)
    return first - second


def _sha256(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class _Trace(TorchFunctionMode):
    """The calls that make or change tensors, and the values of the tensors that come from elsewhere."""

    def __init__(self, net: nn.Module) -> None:
        self.operations: list[object] = []
        self.constants: list[str] = []
        # Each is kept beside its number, since a freed tensor's id is used again. The weights have their own hash.
        self.seen: dict[int, tuple[int, Tensor]] = {}
        for weight in net.parameters():
            self._number(weight)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments = [self._shown(value) for value in tree_leaves((args, kwargs or {}))]
        output = func(*args, **(kwargs or {}))
        made = [(self._number(each), each.requires_grad) for each in tree_leaves(output) if isinstance(each, Tensor)]
        if made or output is None:
            # A property such as `.data` arrives as its descriptor's `__get__`.
            names = [getattr(each, "__name__", "") for each in (func, getattr(func, "__self__", None))]
            self.operations.append((names, arguments, made))
        return output

    def _number(self, tensor: Tensor) -> int:
        return self.seen.setdefault(id(tensor), (len(self.seen), tensor))[0]

    def _shown(self, value: object) -> object:
        if isinstance(value, slice):
            return [self._shown(end) for end in (value.start, value.stop, value.step)]
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float | str | torch.dtype) else type(value).__name__
        if id(value) not in self.seen and value.grad_fn is None:
            with suppress(RuntimeError):  # such as a tensor inside vmap, which has no values
                self.constants.append(hashlib.sha256(values_of(value)).hexdigest())
        return self._number(value)


@contextmanager
def _noting_code() -> Iterator[set[CodeType]]:
    """The Python functions that run, backward passes included."""
    called, before = set[CodeType](), sys.getprofile()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            called.add(frame.f_code)

    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            yield called
        finally:
            if hasattr(before, "enable"):  # cProfile, which is no function
                before.enable()  # type: ignore[union-attr]
            else:
                sys.setprofile(before)


def _in_a_library(file: str) -> bool:
    """What a library does to tensors is traced. Its code is left out, since it also logs, imports and cleans up."""
    homes = {Path(__file__).parent, Path(sysconfig.get_path("stdlib"))}
    return any(home in homes or home.name.endswith("-packages") for home in Path(file).parents) or "<frozen" in file


def _instructions(value: object) -> object:
    """Code without its comments, line numbers and file name."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_instructions(constant) for constant in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _unseen(net: nn.Module) -> Iterator[object]:
    """What neither a trace nor the hash of the weights shows: TorchScript, and packed quantized weights."""
    for layer in net.modules():
        if isinstance(layer, torch.jit.ScriptModule) and hasattr(layer, "code"):
            yield re.sub(r"___torch_mangle_\d+\.", "", str(layer.code))
    packed = [value for value in net.state_dict().values() if not isinstance(value, Tensor)]
    yield from (hashlib.sha256(values_of(each)).digest() for each in tree_leaves(packed) if isinstance(each, Tensor))
