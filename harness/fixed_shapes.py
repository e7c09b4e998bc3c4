"""Compilation and CUDA graphs, which both need batches of a known size."""

from collections.abc import Callable

import torch
from torch import Tensor

from harness.engine import Forward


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
                with torch.enable_grad():
                    sample, trial = (padded.detach().clone().requires_grad_() for _ in range(2))
                    self.prepared[size] = self.prepare(self.forward, sample)
                    torch.autograd.grad(self.prepared[size](trial).sum(), trial)
            return self.prepared[size](padded)[:count].clone()
        except Exception:
            self.sizes.remove(size)
            return self.forward(images)


def compiled(forward: Forward, _: Tensor) -> Forward:
    return torch.compile(forward, dynamic=False)


def graphed(forward: Forward, sample: Tensor) -> Forward:
    replayed: Forward = torch.cuda.make_graphed_callables(forward, (sample,))  # type: ignore[assignment]
    return replayed
