"""Danskin's descent direction (Latorre et al., 2023).

The shortest vector in the hull of K attacks' weight gradients.
"""

from dataclasses import replace

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from harness.rows import TINY
from zoo.batches import Batch
from zoo.defenses.pgd_at import PgdAt
from zoo.updates import Updates


def onto_simplex(point: np.ndarray) -> np.ndarray:
    levels = (np.sort(point)[::-1].cumsum() - 1) / np.arange(1, len(point) + 1)
    return np.asarray(np.maximum(point - levels.max(), 0))


def shortest_in_hull(vectors: Tensor) -> Tensor:
    """Accelerated projected gradient descent on the Gram matrix, which is small enough for the host."""
    gram = (vectors @ vectors.T).nan_to_num(0, 0, 0).cpu().double().numpy()
    gram /= np.linalg.norm(gram, 2) + TINY
    shares = ahead = np.full(len(gram), 1 / len(gram))
    for step in range(100):
        previous, shares = shares, onto_simplex(ahead - gram @ ahead)
        ahead = shares + step / (step + 3) * (shares - previous)
    return torch.from_numpy(shares).to(vectors) @ vectors


class Ddi(PgdAt):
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
