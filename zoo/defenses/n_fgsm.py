"""N-FGSM (de Jorge et al., 2022): stronger noise, one step, and no projection back onto the ball."""

from torch import Tensor

from harness.ball import Ball
from harness.draws import Draws
from harness.objectives import Objective, cross_entropy
from zoo.batches import Batch
from zoo.defense import Defense


class NFgsm(Defense):
    replayable = True
    noise: float = 2.0  # in radii

    def perturb(self, batch: Batch) -> Tensor:
        return self.noisy_step(batch.ball, batch.draws, cross_entropy(batch.targets))

    def noisy_step(self, ball: Ball, draws: Draws, objective: Objective) -> Tensor:
        noisy = ball.scaled(self.noise).sample(draws) if self.noise else ball.center
        _, _, gradient = self.frozen().gradient(noisy, objective)
        return (noisy + ball.radius * ball.direction(gradient)).clamp(0, 1)
