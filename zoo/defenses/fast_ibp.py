"""Fast IBP (Shi et al., 2021).

CE(-m, y) + lambda (1 - eps_t / eps) (L_tight + L_relu), from weights that keep bounds narrow.
"""

import math

import torch
from torch import Tensor, nn

from harness.ball import LinfBall
from harness.bounds import layers_of
from harness.layers import Normalize
from zoo.batches import Batch
from zoo.defenses.ibp import Ibp

SMALL = 1e-12


def shortfall(ratio: Tensor, tolerance: float) -> Tensor:
    return (tolerance - ratio).relu() / tolerance


def imbalance(center: Tensor, radius: Tensor, tolerance: float) -> Tensor:
    """How unequal the always-active and always-inactive units are, in mean and in variance; 0 without both."""
    active, inactive = center > radius, center < -radius
    squares = (center - center.mean()).square()
    penalty = center.new_zeros(())
    for values in center.abs(), squares:
        on, off = (values * active).sum(), (values * inactive).sum()
        penalty = penalty + shortfall(torch.minimum(on, off) / (torch.maximum(on, off) + SMALL), tolerance)
    return penalty * (active.any() & inactive.any())


class FastIbp(Ibp):
    overshoot: float = 1.0
    weight: float = 0.5
    tolerance: float = 0.5

    def prepare(self) -> None:
        layers = list(layers_of(self.net.model))
        for layer in layers[:-1]:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())
        self.input_scale = 1 / float(layers[0].std.mean()) if isinstance(layers[0], Normalize) else 1.0

    def ball(self, batch: Batch) -> LinfBall:
        # Tightness is a ratio of radii, so it needs one above 0 from the first step.
        return LinfBall(batch.images, super().ball(batch).radius.clamp_min(self.recipe.eps / 1000))

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        if self.grown(batch) == 1:
            return self.bound(batch)[1]
        ball, penalties = self.ball(batch), []
        input_radius = self.input_scale * (ball.high - ball.low).mean() / 2

        def at_relu(center: Tensor, radius: Tensor) -> None:
            looseness = shortfall(input_radius / (radius.mean() + SMALL), self.tolerance)
            penalties.append(looseness + imbalance(center, radius, self.tolerance))

        _, worst = self.bound(batch, at_relu)
        return worst + self.weight * (1 - self.grown(batch)) * sum(penalties) / max(len(penalties), 1)
