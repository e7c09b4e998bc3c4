"""N-FGSM (de Jorge et al., 2022): stronger noise, one step, and no projection back onto the ball."""

from torch import Tensor

from harness.objectives import cross_entropy
from zoo.batches import Batch
from zoo.defense import Defense


class NFgsm(Defense):
    replayable = True
    noise: float = 2.0  # in radii

    def perturb(self, batch: Batch) -> Tensor:
        ball = batch.ball
        noisy = ball.scaled(self.noise).sample(batch.draws)
        _, _, gradient = self.frozen().gradient(noisy, cross_entropy(batch.targets))
        return (noisy + ball.radius * ball.direction(gradient)).clamp(0, 1)
