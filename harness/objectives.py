"""What attacks maximize: functions from logits to one value per example."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

Objective = Callable[[Tensor], Tensor]
ANY_CLASS = -1


class Aimed(Protocol):
    def __call__(self, labels: Tensor, targets: Tensor, /) -> Objective: ...


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None]).squeeze(1)


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -math.inf)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The true class's lead over its best rival; negative where the example is misclassified."""
    return pick(logits, labels) - without(logits, labels).amax(1)


def gap(labels: Tensor, targets: Tensor) -> Objective:
    """How far an attack still has to go: the lead over its target, or the margin once any class has overtaken."""
    untargeted, classes = targets == ANY_CLASS, targets.clamp_min(0)

    def score(logits: Tensor) -> Tensor:
        margins = margin(logits, labels)
        return torch.where(untargeted | (margins < 0), margins, pick(logits, labels) - pick(logits, classes))

    return score


def cross_entropy(labels: Tensor) -> Objective:
    """Labels are classes, or distributions over them."""
    return lambda logits: F.cross_entropy(logits, labels, reduction="none")


def kl(first: Tensor, second: Tensor) -> Tensor:
    """KL(softmax(first) || softmax(second)) per example."""
    log_first = first.log_softmax(1)
    return (log_first.exp() * (log_first - second.log_softmax(1))).sum(1)


def rival_lead(labels: Tensor, targets: Tensor) -> Objective:
    """z_target - z_label. ANY_CLASS takes a soft maximum, which points as cross-entropy does but never underflows."""

    def objective(logits: Tensor) -> Tensor:
        soft = without(logits, labels).logsumexp(1)
        return torch.where(targets == ANY_CLASS, soft, pick(logits, targets.clamp_min(0))) - pick(logits, labels)

    return objective


def chance_of_error(labels: Tensor, width: float) -> Objective:
    """A step at the boundary, blurred over `width`. Its mean over a random model's draws is the share that is wrong."""
    return lambda logits: (-margin(logits, labels) / width).sigmoid()


def dlr(labels: Tensor, targets: Tensor) -> Objective:
    """The difference-of-logits ratio; the plain difference where there are too few classes for its scale."""

    def objective(logits: Tensor) -> Tensor:
        untargeted = targets == ANY_CLASS
        rivals = torch.where(untargeted, without(logits, labels).argmax(1), targets)
        lead = pick(logits, rivals) - pick(logits, labels)
        if logits.shape[1] < 4:
            return lead
        first, _, third, fourth = logits.topk(4).values.unbind(1)
        return lead / (first - torch.where(untargeted, third, (third + fourth) / 2) + 1e-12)

    return objective
