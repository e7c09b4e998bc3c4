"""NuAT (Sriramanan et al., 2021): CE(Z(X), Y) + lambda ||Z(X') - Z(X)||_* / B, with a single-step attack."""

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.attacks.pgd import ascend
from zoo.batches import Batch
from zoo.defense import Defense, ramp
from zoo.polar import polar


class Nuat(Defense):
    replayable = True
    norms = ("Linf",)
    weight: float = 4.5
    ramp: float = 0.9

    def penalty(self, batch: Batch, clean: Tensor, perturbed: Tensor) -> Tensor:
        difference = perturbed - clean
        nuclear = (polar(difference.detach()) * difference).sum()
        return self.weight * ramp(batch.clock, 0, self.ramp) * nuclear / len(clean)

    def branch(self, batch: Batch) -> str:
        return "penalized" if batch.number % 2 else "plain"

    def perturb(self, batch: Batch) -> Tensor:
        with torch.no_grad():  # in training mode, as the authors have it, though the attack is not
            clean = self.net.eager(batch.images)
        engine, ball, penalized = self.frozen(), batch.ball, self.branch(batch) == "penalized"

        def objective(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, batch.targets) + (self.penalty(batch, clean, logits) if penalized else 0)

        start = ball.project(batch.images + ball.radius / 2 * batch.draws.signs(*batch.images.shape[1:]))
        return ascend(engine, ball, objective, start, steps=1, step_size=1)

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        perturbed, clean = self.net(adversarial), self.net(batch.images)
        return F.cross_entropy(clean, batch.targets) + self.penalty(batch, clean, perturbed)
