"""MART (Wang et al., 2020): CE(z(x'), y) - log(1 - max_{k != y} p_k(x')) + lambda (1 - p_y(x)) KL(p(x) || p(x'))."""

from torch import Tensor

from harness.objectives import cross_entropy, kl, pick, without
from zoo.batches import Batch
from zoo.defense import Defense, near


class Mart(Defense):
    replayable = True
    weight: float = 5.0

    def perturb(self, batch: Batch) -> Tensor:
        return self.attack(cross_entropy(batch.targets), batch.ball, near(batch))

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        clean, perturbed = self.net(batch.images), self.net(adversarial)
        rival = without(perturbed.softmax(1), batch.labels).amax(1)
        boosted = cross_entropy(batch.targets)(perturbed) - (1.0001 - rival).log()
        doubt = 1 - pick(clean.softmax(1), batch.labels)
        return (boosted + self.weight * doubt * kl(clean, perturbed)).mean()
