"""Effort goes only to the (example, rival class) pairs that might still reach the boundary.

Each pair climbs its rival's lead over the true class, in rounds. A pair enters a round if the gap that remains is small
beside what it has gained so far. No rule looks at another example.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from harness.attacks.climb import Climb
from harness.attacks.task import Attempt, Best, Task
from harness.engine import Engine
from harness.objectives import ANY_CLASS, gap, margin, pick, rival_lead, without
from harness.rows import dot

CLEAN_RIVALS = 9
LATE_RIVALS = 6  # with many classes: the further rivals that lead once the opening has moved the image


@dataclass(frozen=True)
class Round:
    attempt: Attempt
    # A pair enters if its gap is under slack x (its whole gain) + trend x (its example's best gain in the last round).
    slack: float = math.inf
    trend: float = 0.0
    leaders: int = 0  # each example's closest pairs enter whatever they have gained
    # A climb may start from the pair's best point, or from that point with a window of it drawn anew.
    start: Literal["random", "best", "hop"] = "random"
    exact: bool = False  # on the model itself, and not its fast copy


class Pairs:
    """Tables with a row per example and a column per target. Column 0 has no target, and opens the search."""

    def __init__(self, engine: Engine, task: Task, opening: Climb) -> None:
        self.engine, self.task, self.rounds = engine, task, 0
        center, labels = task.ball.center, task.labels
        self.best = Best(center)
        clean = engine.logits(center)
        rivals = without(clean, labels).topk(min(CLEAN_RIVALS + LATE_RIVALS, clean.shape[1] - 1)).indices
        self.targets = torch.cat([torch.full_like(labels[:, None], ANY_CLASS), rivals], 1)
        self.clean_gaps = pick(clean, labels)[:, None] - clean.gather(1, torch.cat([rivals[:, :1], rivals], 1))
        self.gaps, self.trend = self.clean_gaps.clone(), torch.zeros_like(self.clean_gaps[:, :1])
        self.promises = torch.zeros_like(self.gaps)
        # Read only where a pair has gained, so most of it is never touched.
        self.points = center.new_empty(*self.targets.shape, *center.shape[1:])
        self._play(Round(opening, start="best"), self.targets == ANY_CLASS)

        if (late := rivals.shape[1] - CLEAN_RIVALS) > 0:
            moved = without(engine.logits(self.best.points), labels)
            risen = moved.scatter(1, rivals[:, :CLEAN_RIVALS], -math.inf).topk(late).indices
            self.targets[:, -late:] = risen
            self.gaps[:, -late:] = self.clean_gaps[:, -late:] = pick(clean, labels)[:, None] - clean.gather(1, risen)

    def play(self, round_: Round) -> None:
        self._play(round_, self._hopeful(round_))

    def _hopeful(self, round_: Round) -> Tensor:
        standing = (self.best.scores >= -self.engine.exact.noise)[:, None]
        if round_.slack == math.inf:
            return standing & (self.targets != ANY_CLASS)
        gains = self.clean_gaps - self.gaps
        # A gain far below what the clean gradient promised shows a rough surface, not a converged search.
        unexplained = (self.promises - 2 * gains).relu()
        reach = round_.slack * gains + round_.trend * self.trend + unexplained + self.engine.noise
        ranks = self.gaps.masked_fill(self.targets == ANY_CLASS, math.inf).argsort(stable=True).argsort()
        return standing & ((self.gaps < reach) | (ranks < round_.leaders))

    def _play(self, round_: Round, chosen: Tensor) -> None:
        self.rounds += 1
        engine, before = self.engine.exact if round_.exact else self.engine, self.gaps.clone()
        for batch in chosen.nonzero().split(engine.meter.batch_size) if chosen.any() else ():
            rows, columns = batch.unbind(1)
            task = self.task[rows].fork(self.rounds).fork_rows(self.targets[rows, columns])
            found = self._attempt(round_, engine, task, rows, columns)
            # A success on the fast copy is only a claim, until the exact model has scored it.
            if engine.original and len(claims := (found.scores < 0).nonzero().flatten()):
                found.scores[claims] = margin(engine.exact.logits(found.points[claims]), task.labels[claims])
            self.best.merge(rows, found.points, found.scores)
            if isinstance(found, Corner):
                self.promises[rows, columns] = found.promises
            better = (found.scores < self.gaps[rows, columns]).nonzero().flatten()
            self.points[rows[better], columns[better]] = found.points[better]
            self.gaps[rows[better], columns[better]] = found.scores[better]
        self.trend = (before - self.gaps).amax(1, keepdim=True)

    def _attempt(self, round_: Round, engine: Engine, task: Task, rows: Tensor, columns: Tensor) -> Best:
        targets = self.targets[rows, columns]
        if round_.start == "random":
            return round_.attempt(engine, task, targets)
        start = task.ball.center.clone()
        gained = (self.gaps < self.clean_gaps)[rows, columns].nonzero().flatten()
        start[gained] = self.points[rows[gained], columns[gained]]
        assert isinstance(round_.attempt, Climb)
        return round_.attempt(engine, task, targets, _hop(task, start) if round_.start == "hop" else start)


class Corner(Best):
    """An attempt of one step, to the best point of the ball if the model were linear."""

    def __init__(self, engine: Engine, task: Task, targets: Tensor) -> None:
        _, _, self.gradient = engine.gradient(task.ball.center, rival_lead(task.labels, targets))
        super().__init__(task.ball.tight_step(task.ball.center, self.gradient, 1))
        self.scores = gap(task.labels, targets)(engine.logits(self.points))
        self.promises = dot(self.gradient, self.points - task.ball.center).flatten()


def _hop(task: Task, points: Tensor) -> Tensor:
    draws, (height, width) = task.draws.fork("hop"), points.shape[2:]
    row, column, reach = draws.uniform(3, 1, 1, 1).unbind(1)
    rows, columns = (torch.linspace(0, 1, side, device=points.device) for side in (height, width))
    window = torch.maximum((rows[:, None] - row).abs(), (columns - column).abs()) < 0.15 + 0.25 * reach
    return task.ball.project(points.lerp(2 * task.ball.sample(task.draws) - points, window.float()))
