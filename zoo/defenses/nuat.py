"""NuAT (Sriramanan et al., 2021): CE(Z(X), Y) + lambda ||Z(X') - Z(X)||_* / B, with a single-step attack."""

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.attacks.pgd import ascend
from zoo.batches import Batch
from zoo.defense import Defense, ramp


class Nuat(Defense):
    norms = ("Linf",)
    weight: float = 4.5
    ramp: float = 0.9

    def penalty(self, batch: Batch, clean: Tensor, perturbed: Tensor) -> Tensor:
        # An SVD raises on NaN, which the trainer should get to see in the loss.
        nuclear: Tensor = torch.linalg.matrix_norm((perturbed - clean).nan_to_num(0, 0, 0), "nuc")
        return self.weight * ramp(batch.progress, 0, self.ramp) * nuclear / len(clean)

    def perturb(self, batch: Batch) -> Tensor:
        engine, ball = self.frozen(), batch.ball
        clean = engine.logits(batch.images) if batch.number % 2 else None

        def objective(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, batch.targets) + (0 if clean is None else self.penalty(batch, clean, logits))

        start = ball.project(batch.images + ball.radius / 2 * batch.draws.signs(*batch.images.shape[1:]))
        return ascend(engine, ball, objective, start, steps=1, step_size=1)

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        clean = self.net(batch.images)
        return F.cross_entropy(clean, batch.targets) + self.penalty(batch, clean, self.net(adversarial))
