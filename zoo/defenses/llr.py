"""Local linearity regularization (Qin et al., 2019): c l(x) + lambda g(d) + mu |d . grad l(x)|.

d maximizes g(d) = |l(x + d) - l(x) - d . grad l(x)|, where l is each example's cross-entropy.
"""

import torch
from torch import Tensor

from harness.engine import Engine
from harness.objectives import cross_entropy
from harness.rows import dot
from zoo.batches import Batch
from zoo.defense import Defense, ramp
from zoo.network import recording_statistics, reusing_statistics


def nonlinearity(moved: Tensor, clean: Tensor, gradient: Tensor, delta: Tensor) -> Tensor:
    return (moved - clean - dot(delta, gradient).flatten()).abs()


class Llr(Defense):
    replayable = True
    clean_weight: float = 2.0
    linearity_weight: float = 4.0
    slope_weight: float = 1.2
    ramp: float = 0.1  # the share of training over which eps grows

    def perturb(self, batch: Batch) -> Tensor:
        engine, losses = self.frozen(), cross_entropy(batch.targets)
        _, clean, gradient = engine.gradient(batch.images, losses)
        surface = Engine(lambda x: nonlinearity(losses(engine.forward(x)), clean, gradient, x - batch.images))
        ball = batch.ball.scaled(ramp(batch.clock, 0, self.ramp))
        return self.attack(lambda values: values, ball, ball.sample(batch.draws), surface)

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        images, losses = batch.images.detach().requires_grad_(), cross_entropy(batch.targets)
        with recording_statistics(self.net) as statistics:
            clean = losses(self.net.eager(images))
        with reusing_statistics(statistics):
            moved = losses(self.net.eager(adversarial))
        (gradient,) = torch.autograd.grad(clean.sum(), images, create_graph=True)
        delta = adversarial - batch.images
        return (
            self.clean_weight * clean
            + self.linearity_weight * nonlinearity(moved, clean, gradient, delta)
            + self.slope_weight * dot(delta, gradient).flatten().abs()
        ).mean()
