"""Interval bound propagation (Gowal et al., 2019).

kappa CE(z(x), y) + (1 - kappa) CE(-m, y), m bounding the margins.
"""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

from harness.ball import LinfBall
from harness.bounds import margin_bounds
from zoo.batches import Batch
from zoo.defense import Defense, ramp
from zoo.network import recording_statistics


class Ibp(Defense):
    replayable = True
    norms = ("Linf",)
    warmup: float = 0.05
    ramp: float = 0.5
    overshoot: float = 1.1  # the training radius, in multiples of eps
    final_kappa: float = 0.5

    def grown(self, batch: Batch) -> Tensor:
        return ramp(batch.clock, self.warmup, self.ramp)

    def ball(self, batch: Batch) -> LinfBall:
        return LinfBall(batch.images, batch.ball.radius * self.overshoot * self.grown(batch))

    def bound(self, batch: Batch, at_relu: Callable[[Tensor, Tensor], None] = lambda *_: None) -> tuple[Tensor, Tensor]:
        """The clean logits, and the loss at the worst logits that the bounds allow."""
        with recording_statistics(self.net) as statistics:
            clean = self.net.eager(batch.images)
        margins = margin_bounds(self.net.model, self.ball(batch), batch.labels, statistics, at_relu)
        return clean, F.cross_entropy(-margins, batch.labels)

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        clean, worst = self.bound(batch)
        kappa = 1 - (1 - self.final_kappa) * self.grown(batch)
        return kappa * F.cross_entropy(clean, batch.targets) + (1 - kappa) * worst
