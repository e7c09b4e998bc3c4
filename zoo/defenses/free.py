"""Free adversarial training (Shafahi et al., 2019).

Each replay's one backward pass moves both weights and perturbation.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor

from zoo.batches import Batch
from zoo.defense import Defense
from zoo.updates import Updates


class Free(Defense):
    replayable = True
    norms = ("Linf", "L2")
    replays: PositiveInt = 8

    delta: Tensor  # carries over to the next batch

    def prepare(self) -> None:
        self.register_buffer("delta", torch.zeros(self.recipe.batch_size, *self.setup.data.shape))

    def updates_per_batch(self) -> int:
        return self.replays

    def step(self, batch: Batch, updates: Updates) -> None:
        ball, delta = batch.ball, self.delta[batch.slots]
        for _ in range(self.replays):
            adversarial = (batch.images + delta).clamp(0, 1).requires_grad_()
            updates.backward(self.loss(batch, adversarial))
            updates.update()
            assert adversarial.grad is not None
            delta = ball.limit(delta + ball.radius * ball.direction(adversarial.grad))
        self.delta.copy_(self.setup.cluster.concatenate(delta))
