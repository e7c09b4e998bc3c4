"""Fast adversarial training (Wong et al., 2020): one step of alpha radii from a random start."""

from torch import Tensor

from harness.attacks.pgd import ascend
from harness.objectives import cross_entropy
from zoo.batches import Batch
from zoo.defense import Defense


class Fast(Defense):
    replayable = True
    alpha: float = 1.25

    def perturb(self, batch: Batch) -> Tensor:
        start = batch.ball.sample(batch.draws)
        return ascend(self.frozen(), batch.ball, cross_entropy(batch.targets), start, steps=1, step_size=self.alpha)
