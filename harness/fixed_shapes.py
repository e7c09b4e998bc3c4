"""Compilation and CUDA graphs, which both need batches of a known size."""

from collections.abc import Callable

import torch
from torch import Tensor

from harness.engine import Forward, finite
from harness.hardware import working_on

# Shares that rounding in 16 bits stays within: of the logits' change between two batches, and of the gradient.
LOGIT_ERROR = 0.2
SLOPE_ERROR = 0.5


class FixedShapes:
    """Pads batches to a few sizes, each prepared once. Other batches, and sizes that fail, run as they are."""

    def __init__(self, forward: Forward, prepare: Callable[[Forward, Tensor], Forward], sizes: list[int]) -> None:
        self.forward, self.prepare, self.sizes = forward, prepare, sizes
        self.prepared: dict[int, Forward] = {}

    def __call__(self, images: Tensor) -> Tensor:
        count = len(images)
        size = next((size for size in self.sizes if size // 2 < count <= size), None)
        if size is None:
            return self.forward(images)
        padded = images if count == size else torch.cat([images, images[: size - count].detach()])
        try:
            if size not in self.prepared:
                self.prepared[size] = self._checked(padded.detach())
            return self.prepared[size](padded)[:count].clone()
        except Exception:
            self.sizes.remove(size)
            return self.forward(images)

    @torch.enable_grad()
    def _checked(self, sample: Tensor) -> Forward:
        """Tried on other images than it was prepared on: a graph that missed some kernels replays stale values."""
        prepared, other = self.prepare(self.forward, sample.clone().requires_grad_()), 1 - sample
        with torch.no_grad():
            stale = finite(self.forward(sample))
        true, true_slope = _answers(self.forward, other)
        logits, slope = _answers(prepared, other, true.argmax(1, keepdim=True))
        if not (
            (logits - true).norm() <= LOGIT_ERROR * (stale - true).norm()
            and (slope - true_slope).norm() <= SLOPE_ERROR * true_slope.norm()
        ):
            raise ValueError("it computes something else than the model")
        return prepared


def _answers(forward: Forward, images: Tensor, classes: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The logits, and the gradient of one for each image: the top one, unless `classes` says which."""
    leaf = images.clone().requires_grad_()
    logits = finite(forward(leaf))
    chosen = logits.gather(1, logits.argmax(1, keepdim=True) if classes is None else classes)
    return logits.detach(), torch.autograd.grad(chosen.sum(), leaf)[0].clone()


def compiled(forward: Forward, _: Tensor) -> Forward:
    return torch.compile(forward, dynamic=False)


def graphed(forward: Forward, sample: Tensor) -> Forward:
    with working_on(sample.device):
        replayed: Forward = torch.cuda.make_graphed_callables(forward, (sample,))  # type: ignore[assignment]
    return replayed
