"""PGD adversarial training (Madry et al., 2018): min CE(z(x'), y), with x' from PGD at a random start."""

from torch import Tensor

from harness.objectives import cross_entropy
from zoo.batches import Batch
from zoo.defense import Defense


class PgdAt(Defense):
    replayable = True

    def perturb(self, batch: Batch) -> Tensor:
        return self.attack(cross_entropy(batch.targets), batch.ball, batch.ball.sample(batch.draws))
