"""This project's recipe for the most robustness per second: sum_i w_i CE(z(x'_i), y_i), with x' from N-FGSM.

w_i is proportional to sg(p_y(x'_i))^focus. Capacity then goes to the examples that can be made robust and not to the
hopeless ones, at some cost in clean accuracy.
"""

from torch import Tensor

from harness.objectives import cross_entropy
from zoo.batches import Batch
from zoo.defense import ramp
from zoo.defenses.n_fgsm import NFgsm


class Speedrun(NFgsm):
    replayable = True
    noise: float = 1.0
    focus: float = 0.4
    radii: tuple[float, float] = 1.0, 1.0  # multiples of eps: at the start, and from half-way on
    sharpness: float = 1.0  # the attack sees the logits times this, and so aims at the nearest rival

    def perturb(self, batch: Batch) -> Tensor:
        (first, last), loss = self.radii, cross_entropy(batch.targets)
        ball = batch.ball.scaled(first + (last - first) * ramp(batch.clock, 0, 0.5))
        return self.noisy_step(ball, batch.draws, lambda logits: loss(self.sharpness * logits))

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        losses = cross_entropy(batch.targets)(self.net(adversarial))
        return (-self.focus * losses.detach()).softmax(0) @ losses
