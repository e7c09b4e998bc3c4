"""Danskin's descent direction (Latorre et al., 2023).

The shortest vector in the hull of K attacks' weight gradients.
"""

from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from harness.rows import TINY
from zoo.batches import Batch
from zoo.defenses.pgd_at import PgdAt
from zoo.updates import Updates


def onto_simplex(point: Tensor, counts: Tensor) -> Tensor:
    levels = (point.sort(descending=True).values.cumsum(0) - 1) / counts
    return (point - levels.amax()).relu()


def shortest_in_hull(vectors: Tensor) -> Tensor:
    """Accelerated projected gradient descent on the Gram matrix."""
    gram = vectors @ vectors.T
    descend = torch.eye(len(gram), device=gram.device) - gram / (gram.norm() + TINY)
    counts = torch.arange(1, len(gram) + 1, device=gram.device)
    shares = ahead = gram.new_full((len(gram),), 1 / len(gram))
    for step in range(100):
        previous, shares = shares, onto_simplex(descend @ ahead, counts)
        ahead = shares.lerp(previous, -step / (step + 3))
    return shares @ vectors


class Ddi(PgdAt):
    replayable = True
    attacks: PositiveInt = 10

    def step(self, batch: Batch, updates: Updates) -> None:
        weights, gradients = list(self.net.parameters()), []
        for attempt in range(self.attacks):
            adversarial = self.perturb(replace(batch, draws=batch.draws.fork(attempt)))
            gradients.append(
                torch.cat([g.flatten() for g in updates.gradients(self.loss(batch, adversarial), weights)])
            )
        direction = shortest_in_hull(torch.stack(gradients))
        direction /= direction.norm() + TINY
        for weight, part in zip(weights, direction.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = torch.empty_like(weight).copy_(part.view(weight.shape))
        updates.update()
