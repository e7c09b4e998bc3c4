"""Fast IBP (Shi et al., 2021).

CE(-m, y) + lambda (1 - eps_t / eps) (L_tight + L_relu), from weights that keep bounds narrow.
"""

import math

import torch
from torch import Tensor, nn

from harness.ball import LinfBall
from harness.bounds import layers_of
from harness.layers import Normalize
from harness.rows import above
from zoo.batches import Batch
from zoo.defenses.ibp import Ibp

SMALL = 1e-12
KNEE, POWER = 0.25, 4


def smoothed(along: Tensor) -> Tensor:
    """A ramp from 0 to 1 that starts as a power, and from the knee on follows its tangent."""
    slope = POWER * KNEE ** (POWER - 1)
    return (along.clamp_max(KNEE) ** POWER + slope * (along - KNEE).relu()) / (KNEE**POWER + slope * (1 - KNEE))


def shortfall(ratio: Tensor, tolerance: float) -> Tensor:
    return (tolerance - ratio).relu() / tolerance


def imbalance(center: Tensor, radius: Tensor, tolerance: float) -> Tensor:
    """How unequal the always-active and always-inactive units are, in mean and in variance; 0 without both."""
    with torch.no_grad():
        active, inactive = above(center, radius), above(-radius, center)
    squares = (center - center.mean()).square()
    means = (center * active).sum(), -(center * inactive).sum()
    variances = (squares * active).sum(), (squares * inactive).sum()
    ratios = torch.stack([torch.minimum(*pair) / (torch.maximum(*pair) + SMALL) for pair in (means, variances)])
    return shortfall(ratios, tolerance).sum() * active.amax() * inactive.amax()


class FastIbp(Ibp):
    replayable = True
    overshoot: float = 1.0
    weight: float = 0.5
    tolerance: float = 0.5

    def prepare(self) -> None:
        layers = list(layers_of(self.net.model))
        for layer in layers[:-1]:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())
        self.input_scale = 1 / float(layers[0].std.mean()) if isinstance(layers[0], Normalize) else 1.0

    def grown(self, batch: Batch) -> Tensor:
        return smoothed(super().grown(batch))

    def ball(self, batch: Batch) -> LinfBall:
        # Tightness is a ratio of radii, so it needs one above 0 from the first step.
        return LinfBall(batch.images, super().ball(batch).radius.clamp_min(self.recipe.eps / 1000))

    def branch(self, batch: Batch) -> str:
        return "grown" if batch.progress >= self.warmup + self.ramp else "growing"

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        if self.branch(batch) == "grown":
            return self.bound(batch)[1]
        ball, penalties = self.ball(batch), []
        input_radius = self.input_scale * (ball.high - ball.low).mean() / 2

        def at_relu(center: Tensor, radius: Tensor) -> None:
            looseness = shortfall(input_radius / (radius.mean() + SMALL), self.tolerance)
            penalties.append(looseness + imbalance(center, radius, self.tolerance))

        _, worst = self.bound(batch, at_relu)
        return worst + self.weight * (1 - self.grown(batch)) * sum(penalties) / max(len(penalties), 1)
