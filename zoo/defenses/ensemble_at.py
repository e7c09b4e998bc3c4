"""Ensemble adversarial training (Tramèr et al., 2018). It claims robustness to transferred attacks only.

(CE(z(x), y) + CE(z(x'), y)) / 2, where x' is FGSM on a random source, frozen or the model itself, against the
source's own prediction.
"""

from torch import Tensor
from torch.nn import functional as F

from harness.attacks.pgd import ascend
from harness.draws import stable_hash
from zoo.batches import Batch
from zoo.defense import Defense


def own_prediction(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, logits.argmax(1), reduction="none")


class EnsembleAt(Defense):
    replayable = True

    def branch(self, batch: Batch) -> int:
        return stable_hash(self.recipe.seed, batch.number) % (1 + len(self.recipe.parents))

    def perturb(self, batch: Batch) -> Tensor:
        sources = [self.net, *(self.setup.parents[name] for name in self.recipe.parents)]
        source = sources[self.branch(batch)]
        return ascend(self.frozen(source), batch.ball, own_prediction, batch.images, steps=1, step_size=1)

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        return (super().loss(batch, batch.images) + super().loss(batch, adversarial)) / 2
