"""The verdict. It alone decides what is correct or broken, on the user's own model in float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness.draws import Draws
from harness.engine import Engine
from harness.objectives import margin
from harness.subject import seed_globally

VOTES = 32


@dataclass(frozen=True)
class Verdict:
    predictions: Tensor
    margins: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Judge:
    engine: Engine
    random: bool

    def __call__(self, points: Tensor, labels: Tensor, draws: Draws) -> Verdict:
        """A NaN output is no class, and so is wrong. A random model must be right in more than half of its draws."""
        if not self.random:
            logits = self.engine.outputs(points)
            return Verdict(_classes(logits), margin(logits, labels), logits)
        outputs = torch.stack([self._draw(point, key) for point, key in zip(points, draws.keys.tolist(), strict=True)])
        votes = _classes(outputs)
        right = votes == labels[:, None]
        # Where the label lacks a majority, report a wrong vote.
        wrong_vote = votes.gather(1, right.int().argmin(1, keepdim=True)).squeeze(1)
        logits = outputs.mean(1)
        return Verdict(torch.where(right.sum(1) > VOTES // 2, labels, wrong_vote), margin(logits, labels), logits)

    def _draw(self, point: Tensor, key: int) -> Tensor:
        # One call per vote: many defenses draw once for a whole batch.
        seed_globally(key, point.device)
        return torch.cat([self.engine.outputs(point[None]) for _ in range(VOTES)])


def _classes(logits: Tensor) -> Tensor:
    return logits.argmax(-1).masked_fill(logits.isnan().any(-1), -1)
