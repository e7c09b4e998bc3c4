"""Improved KL (Cui et al., 2023), with AWP.

CE(z(x), y) + alpha/4 sum_jk s_j s_k (D_j - D_k)^2 - beta sum_j sg(p_j(x)) log p_j(x'), where D = z(x) - z(x')
and s is the last epoch's mean softened output for the example's class.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.objectives import cross_entropy
from zoo.batches import Batch
from zoo.defense import near, ramp
from zoo.defenses.awp import Awp


def weighted_squares(difference: Tensor, weights: Tensor) -> Tensor:
    """1/4 sum_jk s_j s_k (D_j - D_k)^2 for s that sums to 1: half a variance, with no K x K table."""
    centered = difference - (weights * difference).sum(1, keepdim=True)
    return (weights * centered.square()).sum(1) / 2


class Ikl(Awp):
    replayable = True
    alpha: float = 20.0
    beta: float = 4.0
    gamma: float = 0.005
    warmup: float = 0.05
    temperature: float = 4.0
    ramp: float = 0.5

    class_weights: Tensor
    class_sums: Tensor

    def prepare(self) -> None:
        classes = self.setup.classes
        self.register_buffer("class_weights", torch.full((classes, classes), 1 / classes))
        self.register_buffer("class_sums", torch.zeros(classes, classes))

    def perturb(self, batch: Batch) -> Tensor:
        engine, ball = self.frozen(), batch.ball.scaled(ramp(batch.clock, 0, self.ramp))
        return self.attack(cross_entropy(engine.logits(batch.images).softmax(1)), ball, near(batch), engine)

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        clean, perturbed = self.net(batch.images), self.net(adversarial)
        self.class_sums.index_add_(0, batch.labels, (clean.detach() / self.temperature).softmax(1))
        squares = weighted_squares(clean - perturbed, self.class_weights[batch.labels]).mean()
        soft = F.cross_entropy(perturbed, clean.detach().softmax(1))
        return F.cross_entropy(clean, batch.targets) + self.alpha * squares + self.beta * soft

    def finish_epoch(self) -> None:
        sums = self.setup.cluster.total(self.class_sums) + 1e-8
        self.class_weights.copy_(sums / sums.sum(1, keepdim=True))
        self.class_sums.zero_()
