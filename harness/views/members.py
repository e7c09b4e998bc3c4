"""The logits inside a model: those before a softmax, of an ensemble's members, or of a defense's base network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.engine import Forward, magnitude
from harness.objectives import margin
from harness.subject import two_sided
from harness.views.watching import LAYERS, Call, valued_as, watched

DECISIONS = {"softmax", "log_softmax", "sigmoid", "tanh", "argmax", "max", "topk"}
MAGNITUDE = 10  # of the logits that attacks see, at which cross-entropy neither saturates nor is flat
LEAD = 0.02
# A tensor's place among those seen, and which of the batches in it. Batches are stacked, or else interleaved.
Place = tuple[int, int, bool]


def _seen(forward: Forward, images: Tensor) -> tuple[dict[Place, Tensor], Tensor]:
    """Whatever is shaped like the output on the way to it, and the output."""
    seen: dict[int, Tensor] = {}

    def handler(call: Call) -> Any:
        output = call()
        scores = output if call.name in LAYERS else call.input if call.name in DECISIONS else None
        if isinstance(scores, Tensor) and scores.is_floating_point() and 0 < scores.ndim < 4:
            seen.setdefault(id(scores), scores)
        return output

    outputs = watched(forward, handler)(images)
    count, classes = outputs.shape
    found: dict[Place, Tensor] = {}
    for place, scores in enumerate(map(two_sided, seen.values())):
        if scores.shape[-1] == classes and not scores.numel() % outputs.numel():
            stacked, interleaved = scores.reshape(-1, count, classes), scores.reshape(count, -1, classes).unbind(1)
            found |= {(place, part, True): batch for part, batch in enumerate(stacked)}
            found |= {(place, part, False): batch for part, batch in enumerate(interleaved) if len(stacked) > 1}
    return found, outputs


def _graded(scores: Tensor) -> bool:
    """Not squashed into [0, 1] or [-1, 1], and not a count."""
    bounded = scores.abs().max() <= 1 and (scores.min() >= 0 or scores.abs().max() > 0.9)
    return not bounded and 8 * len(scores.unique()) > scores.numel()


def _deciding_as(outputs: Tensor, logits: Tensor) -> Tensor:
    """Where the logits pick another class, the model's own is put just on top: the less, the further behind it was."""
    picked = outputs.argmax(1)
    behind = -margin(logits.detach(), picked)[:, None]
    lift = (behind + LEAD**2 / (2 * LEAD + behind.relu())) * (behind >= 0)
    return valued_as(logits.detach().scatter_add(1, picked[:, None], lift), logits)


@dataclass(frozen=True)
class Inside:
    """Where a model's logits are, as found on a sample."""

    members: list[Place]
    outputs: Callable[[Tensor], Tensor] | None  # how its outputs serve as logits, if they can
    scales: tuple[float, float]  # of those, and of the members' logits

    @classmethod
    def of(cls, forward: Forward, images: Tensor) -> "Inside":
        with torch.no_grad():
            seen, outputs = _seen(forward, images)
        members = [
            place
            for place, scores in seen.items()
            if _graded(scores) and (scores.argmax(1) == outputs.argmax(1)).float().mean() > 0.5
        ]
        usable: Callable[[Tensor], Tensor] | None = Tensor.float
        if not _graded(outputs):
            # The mean of several members' probabilities is what decides, so it is kept while it does not underflow.
            probabilities = outputs.min() >= 0 and outputs.max() <= 1
            if members and not (probabilities and len(members) > 1 and outputs.min() > 0):
                usable = None
            elif probabilities:
                usable = _logarithm
        inner = torch.stack([seen[place] for place in members]).mean(0) if members else outputs
        own = usable(outputs) if usable else outputs
        return cls(members, usable, (_scale(own), _scale(inner)))

    def logits(self, forward: Forward) -> Forward:
        """The nearest thing to logits that decides as the model does."""
        if not (usable := self.outputs):
            return self.mean(forward, self.members)
        return lambda images: usable(forward(images)) / self.scales[0]

    def mean(self, forward: Forward, members: Sequence[Place]) -> Forward:
        def view(images: Tensor) -> Tensor:
            seen, outputs = _seen(forward, images)
            # A model whose steps depend on its input may not reach them all.
            found = [seen[place].float() for place in members if place in seen] or [outputs]
            return _deciding_as(outputs, torch.stack(found).mean(0) / self.scales[1])

        return view


def _logarithm(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(1e-37).log()


def _scale(logits: Tensor) -> float:
    return magnitude(logits.detach()) / MAGNITUDE or 1.0
