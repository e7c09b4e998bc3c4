"""An attack's only access to a model: counted forward and gradient passes."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.errors import InputError, summary
from harness.hardware import out_of_memory
from harness.objectives import Objective
from harness.patching import Patcher
from harness.windows import Patch

Forward = Callable[[Tensor], Tensor]
T = TypeVar("T")
LARGEST_LOGIT = 1e30
WHOLE_BATCH = 2**30  # for training, where splitting a batch would change the method
# What torch says of a model that has no derivative, as opposed to one whose backward pass is broken.
NO_DERIVATIVE = re.compile(
    r"call numpy\(\) on Tensor that requires grad|derivative for .* is not implemented"
    r"|must implement either the backward|don't support automatic differentiation|no autograd formula was registered"
)


class _NoDerivativeError(Exception):
    pass


@dataclass
class Meter:
    """Shared by all the engines of one evaluation."""

    batch_size: int = WHOLE_BATCH
    forward: int = 0
    backward: int = 0

    def halve_after(self, error: BaseException, count: int) -> None:
        """Make room after `count` rows ran out of memory. Any other error, or no room to make, is raised."""
        if not out_of_memory(error) or self.batch_size == WHOLE_BATCH or min(self.batch_size, count) == 1:
            raise error
        self.batch_size = min(self.batch_size, count) // 2


@dataclass(frozen=True)
class Sizes:
    """Some models squeeze a batch of one, and some are built for a single batch size."""

    least: int = 1
    most: int = WHOLE_BATCH

    def fit(self, forward: Forward) -> Forward:
        def fitted(images: Tensor) -> Tensor:
            if len(images) > self.most:
                return torch.cat([fitted(part) for part in images.split(self.most)])
            if len(images) >= self.least:
                return forward(images)
            filler = images[:1].detach().expand(self.least - len(images), -1, -1, -1)
            return forward(torch.cat([images, filler]))[: len(images)]

        return forward if self == Sizes() else fitted


def finite(logits: Tensor) -> Tensor:
    return logits.nan_to_num(-LARGEST_LOGIT).clamp(-LARGEST_LOGIT, LARGEST_LOGIT)


def magnitude(logits: Tensor) -> float:
    """The size of the logits that decide, for tolerances to scale with. Classes hidden with -1e9 do not count."""
    first, second = logits.nan_to_num(0, 0).flatten(0, -2).topk(2).values.unbind(1)
    return float(torch.maximum(first.abs().max(), second.abs().min()))


@dataclass(frozen=True)
class Engine:
    forward: Forward
    meter: Meter = field(default_factory=Meter)
    # How far a margin from this engine may lie from the verdict's.
    noise: float = 0.0
    # Passes to average, for a random model (expectation over transformation).
    repeats: int = 1
    # Whether the model is a stranger's, which may have no gradient: that counts as zero, and the probes flag it.
    tolerant: bool = False
    # The batches that the model can take, to which `forward` is already fitted.
    sizes: Sizes = field(default_factory=Sizes)
    # Copies of `forward` that may run at the same time.
    lanes: tuple[Forward, ...] = ()
    # Makes a `Patcher` for a batch, where the network allows one.
    patcher: Callable[[Tensor], Patcher] | None = None
    # Set where `forward` is a faster, less exact copy.
    original: "Engine | None" = None

    @property
    def exact(self) -> "Engine":
        return self.original or self

    def through(self, forward: Forward, noise: float = 0.0) -> "Engine":
        return replace(self, forward=self.sizes.fit(forward), noise=noise, original=None, lanes=(), patcher=None)

    def outputs(self, points: Tensor) -> Tensor:
        """One pass, just as the model answers."""
        with torch.no_grad():
            outputs = _joined(self._in_batches(len(points), lambda rows: self.forward(points[rows])))
        self.meter.forward += len(points)
        return outputs

    def logits(self, points: Tensor) -> Tensor:
        return _mean([finite(self.outputs(points)) for _ in range(self.repeats)])

    def patched_logits(self, points: Tensor, change: Patch, patcher: Patcher | None) -> Tensor:
        """Logits of the points with one window replaced. A patcher must hold their activations."""
        if patcher:
            self.meter.forward += len(points)
            return finite(patcher.logits(change))
        (window, patch), changed = change, points.clone()
        window.of(changed).copy_(patch)
        return self.logits(changed)

    def raw_gradient(self, points: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, the objective's value and its input gradient, which is zero where the model gives none."""

        def one_batch(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            leaf = points[rows].detach().requires_grad_()
            with self._blaming_the_model():
                logits = finite(self.forward(leaf))
            # The objective knows the labels of all the rows, so a part of them is padded out.
            padding = (0, 0, rows.start, len(points) - rows.start - len(leaf))
            value = objective(F.pad(logits, padding))[rows] if any(padding) else objective(logits)
            if self.tolerant and not value.requires_grad:
                return logits, value, torch.zeros_like(leaf)
            with self._blaming_the_model():
                (gradient,) = torch.autograd.grad(value.sum(), leaf, materialize_grads=self.tolerant)
            return logits.detach(), value.detach(), gradient.detach().contiguous()

        try:
            with torch.enable_grad():
                logits, value, gradient = map(_joined, zip(*self._in_batches(len(points), one_batch), strict=True))
        except _NoDerivativeError:
            logits = finite(self.outputs(points))
            value, gradient = objective(logits), torch.zeros_like(points)
        self.meter.forward += len(points)
        self.meter.backward += len(points)
        return logits, value, gradient

    @contextmanager
    def _blaming_the_model(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.tolerant or out_of_memory(error) or isinstance(error, InputError):
                raise
            if NO_DERIVATIVE.search(str(error)):
                raise _NoDerivativeError from error
            raise InputError(f"the model fails when its input gradient is taken: {summary(error)}") from error

    def _in_batches(self, count: int, work: Callable[[slice], T]) -> list[T]:
        while True:
            size = self.meter.batch_size
            try:
                return [work(slice(start, start + size)) for start in range(0, count, size)]
            except (RuntimeError, MemoryError) as error:
                self.meter.halve_after(error, count)

    def gradient(self, points: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        logits, value, gradient = self.raw_gradient(points, objective)
        gradient = gradient.nan_to_num(0, 0, 0)
        for count in range(2, self.repeats + 1):
            more_logits, more_value, more_gradient = self.raw_gradient(points, objective)
            logits, value = logits.lerp(more_logits, 1 / count), value.lerp(more_value, 1 / count)
            gradient = gradient.lerp(more_gradient.nan_to_num(0, 0, 0), 1 / count)
        return logits, value, gradient


def _mean(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(0)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
