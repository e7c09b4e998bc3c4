"""YOPO-m-n (Zhang et al., 2019): after each of m full passes, n ascent steps through the first layer alone.

With h the first layer and q = dCE/dh, those steps maximize <sg q, h(x')>. After them the first layer also
gets that product's weight gradient, which about doubles its own. One update follows all m passes.
"""

import torch
from pydantic import PositiveInt
from torch.nn import functional as F

from zoo.batches import Batch
from zoo.defense import Defense
from zoo.updates import Updates


class Yopo(Defense):
    replayable = True
    passes: PositiveInt = 5
    inner_steps: PositiveInt = 3
    alpha: float = 0.25

    def step(self, batch: Batch, updates: Updates) -> None:
        stem, body, frozen_stem = self.net.split()
        adversarial = batch.ball.sample(batch.draws)
        for _ in range(self.passes):
            hidden = self.net.through(stem, adversarial)
            hidden.retain_grad()
            updates.backward(F.cross_entropy(self.net.logits_through(body, hidden), batch.targets))
            for _ in range(self.inner_steps):
                leaf = adversarial.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(frozen_stem(leaf), leaf, hidden.grad)
                adversarial = batch.ball.step(adversarial, gradient, self.alpha)
            self.net.through(stem, adversarial).backward(hidden.grad)
        updates.update()
