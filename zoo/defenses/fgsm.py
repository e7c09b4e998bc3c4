"""FGSM adversarial training (Goodfellow et al., 2015): x' = clip(x + eps sign(grad CE))."""

from torch import Tensor

from harness.attacks.pgd import ascend
from harness.objectives import cross_entropy
from zoo.batches import Batch
from zoo.defense import Defense


class Fgsm(Defense):
    replayable = True

    def perturb(self, batch: Batch) -> Tensor:
        return ascend(self.frozen(), batch.ball, cross_entropy(batch.targets), batch.images, steps=1, step_size=1)
