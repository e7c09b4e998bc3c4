"""Instance-adaptive adversarial training (Balaji et al., 2019).

Each example has a radius that follows attack success.
"""

import torch
from torch import Tensor

from harness.attacks.pgd import ascend
from harness.objectives import cross_entropy
from harness.rows import TINY, per_row
from zoo.batches import Batch
from zoo.defense import Defense


class AdaptiveEps(Defense):
    replayable = True
    gamma: float = 1.9 / 8  # in multiples of eps
    smoothing: float = 0.1
    warmup: float = 0.09

    radii: Tensor

    def prepare(self) -> None:
        self.register_buffer("radii", torch.full((self.setup.examples,), self.recipe.eps))

    def branch(self, batch: Batch) -> str:
        return "warm-up" if batch.progress < self.warmup else "adapting"

    def perturb(self, batch: Batch) -> Tensor:
        engine, recipe = self.frozen(), self.recipe

        def attack(radii: Tensor) -> Tensor:
            ball = type(batch.ball)(batch.images, radii)
            step_size = (recipe.attack_step_size * recipe.eps / (per_row(radii) + TINY)).clamp_min(0.2)
            return ascend(
                engine, ball, cross_entropy(batch.targets), ball.sample(batch.draws), recipe.attack_steps, step_size
            )

        def correct(images: Tensor) -> Tensor:
            return engine.logits(images).argmax(1) == batch.labels

        radii, gamma = self.radii[batch.index], self.gamma * recipe.eps
        if self.branch(batch) == "warm-up":
            return attack(radii * correct(batch.images))
        smaller = torch.where(correct(attack(radii)), radii, (radii - gamma).relu())
        candidate = torch.where(correct(attack(radii + gamma)), radii + gamma, smaller) * correct(batch.images)
        radii = radii.lerp(candidate, self.smoothing)
        self.share(self.radii, batch.index, radii)
        return attack(radii)
