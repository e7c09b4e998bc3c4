"""Adversarial weight perturbation (Wu et al., 2020): descend at W + v, where v_l = gamma ||W_l|| G_l / ||G_l||."""

import torch

from harness.rows import TINY
from harness.subject import buffers_kept
from zoo.batches import Batch
from zoo.defenses.pgd_at import PgdAt
from zoo.updates import Updates


class Awp(PgdAt):
    replayable = True
    gamma: float = 0.01
    warmup: float = 0.0  # the share of training before the weights are shifted

    def branch(self, batch: Batch) -> str:
        return "warm-up" if batch.progress < self.warmup else "shifted"

    def step(self, batch: Batch, updates: Updates) -> None:
        if self.branch(batch) == "warm-up":
            super().step(batch, updates)
            return
        adversarial = self.perturb(batch)
        weights = [weight for weight in self.net.parameters() if weight.ndim > 1]
        with buffers_kept(self):
            gradients = updates.gradients(self.loss(batch, adversarial), weights)
        with torch.no_grad():
            shifts = [self.gamma * w.norm() * g / (g.norm() + TINY) for w, g in zip(weights, gradients, strict=True)]
            torch._foreach_add_(list(weights), shifts)
        updates.backward(self.loss(batch, adversarial))
        updates.update()
        with torch.no_grad():
            torch._foreach_sub_(list(weights), shifts)
