"""What an attack is given, and the bookkeeping that attacks share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.ball import Ball
from harness.draws import Draws
from harness.engine import Engine
from harness.objectives import ANY_CLASS
from harness.rows import choose


@dataclass(frozen=True)
class Task:
    ball: Ball
    labels: Tensor
    draws: Draws
    rivals: Tensor  # the likeliest wrong classes, best first
    index: Tensor  # positions in the data set, on the CPU
    seed: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Task":
        index = self.index[rows if isinstance(rows, slice) else rows.cpu()]
        return Task(self.ball[rows], self.labels[rows], self.draws[rows], self.rivals[rows], index, self.seed)

    def fork(self, *purpose: object) -> "Task":
        return replace(self, draws=self.draws.fork(*purpose))

    def fork_rows(self, salts: Tensor) -> "Task":
        return replace(self, draws=self.draws.fork_rows(salts))


class Best:
    """The point of least score that each row has visited. Below 0, it is adversarial."""

    def __init__(self, points: Tensor) -> None:
        self.points = points.clone()
        self.scores = points.new_full((len(points),), math.inf)

    def offer(self, points: Tensor, scores: Tensor) -> None:
        self.points = choose(scores < self.scores, points, self.points)
        self.scores = torch.minimum(scores, self.scores)

    def merge(self, rows: Tensor, points: Tensor, scores: Tensor) -> None:
        """Offer points to the given rows, which may repeat; the first of equals wins."""
        least = self.scores.scatter_reduce(0, rows, scores, "amin")
        wins = ((scores == least[rows]) & (scores < self.scores[rows])).nonzero().flatten()
        # In floats, since Apple's GPUs cannot reduce int64.
        first = torch.full_like(least, len(rows)).scatter_reduce(0, rows[wins], wins.to(least.dtype), "amin").long()
        first = first[first < len(rows)]
        self.points[rows[first]] = points[first]
        self.scores = least


# An attack returns one point per example.
Attack = Callable[[Engine, Task], Tensor]
# One run of an attack on one batch, in which each row has its own target class.
Attempt = Callable[[Engine, Task, Tensor], Best]


def each_target(attempt: Attempt, ranks: int = 0, restarts: int = 1) -> Attack:
    """Run `attempt` against the first `ranks` rivals in turn, or with no target, until an example falls.

    (example, target) pairs wait in one queue, so that batches stay full as examples leave it.
    """

    def attack(engine: Engine, task: Task) -> Tensor:
        columns = task.rivals[:, :ranks] if ranks else torch.full_like(task.labels[:, None], ANY_CLASS)
        targets = columns.repeat(1, restarts).T.flatten()
        queue = torch.arange(len(targets), device=targets.device)
        best = Best(task.ball.center)
        while len(queue):
            pairs, queue = queue[: engine.meter.batch_size], queue[engine.meter.batch_size :]
            rows, turn = pairs % len(task), pairs // len(task)
            found = attempt(engine, task[rows].fork_rows(turn), targets[pairs])
            best.merge(rows, found.points, found.scores)
            queue = queue[best.scores[queue % len(task)] >= -engine.noise]
        return task.ball.pull_inside(best.points)

    return attack
