"""An attack's only access to a model: counted forward and gradient passes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from harness.hardware import out_of_memory
from harness.objectives import Objective

Forward = Callable[[Tensor], Tensor]
LARGEST_LOGIT = 1e30


@dataclass
class Meter:
    """Shared by all the engines of one evaluation."""

    batch_size: int = 128
    forward: int = 0
    backward: int = 0


def _finite(logits: Tensor) -> Tensor:
    return logits.nan_to_num(-LARGEST_LOGIT, LARGEST_LOGIT, -LARGEST_LOGIT)


@dataclass(frozen=True)
class Engine:
    forward: Forward
    meter: Meter = field(default_factory=Meter)
    # How far a margin from this engine may lie from the verdict's.
    noise: float = 0.0
    # Passes to average, for a random model (expectation over transformation).
    repeats: int = 1
    # Whether a failed backward pass counts as a zero gradient: only for a stranger's model, which the probes then flag.
    tolerant: bool = False
    # Copies of `forward` that may run at the same time.
    lanes: tuple[Forward, ...] = ()
    # Set where `forward` is a faster, less exact copy.
    original: "Engine | None" = None

    @property
    def exact(self) -> "Engine":
        return self.original or self

    def through(self, forward: Forward, noise: float = 0.0) -> "Engine":
        return replace(self, forward=forward, noise=noise, original=None, lanes=())

    def outputs(self, points: Tensor) -> Tensor:
        """One pass, just as the model answers."""
        with torch.no_grad():
            parts = [self.forward(batch) for batch in points.split(self.meter.batch_size)]
        self.meter.forward += len(points)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def logits(self, points: Tensor) -> Tensor:
        return _mean([_finite(self.outputs(points)) for _ in range(self.repeats)])

    def raw_gradient(self, points: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, the objective's value and its input gradient, which is zero where the model gives none."""
        self.meter.forward += len(points)
        self.meter.backward += len(points)
        with torch.enable_grad():
            leaf = points.detach().requires_grad_()
            try:
                logits = _finite(self.forward(leaf))
                value = objective(logits)
                (gradient,) = torch.autograd.grad(value.sum(), leaf)
            except RuntimeError as error:
                if out_of_memory(error) or not self.tolerant:
                    raise
                # The graph is cut or the model leaves torch. Any other error comes up again here.
                logits = _finite(self.outputs(points))
                value, gradient = objective(logits), torch.zeros_like(points)
        return logits.detach(), value.detach(), gradient.contiguous()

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
