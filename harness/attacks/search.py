"""The adaptive search: effort goes only to the (example, rival class) pairs that might still reach the boundary.

Each pair climbs its rival's lead over the true class, in rounds of growing length. A pair enters a round if the gap
that remains is small beside what its own example has gained so far. No rule looks at another example.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from harness.attacks.apgd import apgd
from harness.attacks.task import Best, Task
from harness.ball import L1Ball
from harness.engine import Engine
from harness.objectives import ANY_CLASS, dlr, gap, margin, pick, rival_lead, without
from harness.rows import TINY, dot, total

CLEAN_RIVALS = 9
LATE_RIVALS = 6  # with many classes: the further rivals that lead once the opening has moved the image
MOMENTUM = 0.5
REFERENCE_PIXELS = 3 * 32 * 32
MAX_SPREAD = 8


@dataclass(frozen=True)
class Round:
    steps: int
    # A pair enters if its gap is under slack x (its whole gain) + trend x (its example's best gain in the last round).
    slack: float = math.inf
    trend: float = 0.0
    step_size: float = 2.0  # the first step, in radii; the rest decay along a cosine
    method: Literal["sweep", "continue", "restart", "apgd", "dlr", "float32"] = "continue"


OPENING = Round(2, step_size=1.5)
ROUNDS = (
    Round(1, method="sweep"),
    Round(3, slack=0.5, trend=0.6),
    Round(8, slack=0.1, trend=1.0, step_size=1.0),
    Round(25, slack=0.07, trend=1.0, method="restart"),
    # Another loss has other optima, which restarts on the lead seldom find.
    Round(100, slack=0.03, trend=1.0, method="dlr"),
    Round(50, slack=0.015, trend=1.0, method="restart"),
    Round(40, slack=0.004, trend=0.5, step_size=0.3, method="float32"),
)
# In L1, runs from different starts end far apart, so pairs get more slack and more restarts.
SPARSE_ROUNDS = (
    Round(5, method="apgd"),
    Round(12, slack=2.0, method="apgd"),
    Round(40, slack=0.8, method="apgd"),
    *(Round(100, slack=slack, method="apgd") for slack in (0.4, 0.3, 0.2, 0.15, 0.1, 0.1, 0.05, 0.05)),
    Round(40, slack=0.02, step_size=0.1, method="float32"),
)


def climb(engine: Engine, task: Task, targets: Tensor, points: Tensor, steps: int, step_size: float) -> Best:
    objective, score = rival_lead(task.labels, targets), gap(task.labels, targets)
    best, velocity = Best(points), torch.zeros_like(points)
    for step in range(steps):
        logits, _, gradient = engine.gradient(points, objective)
        best.offer(points, score(logits))
        velocity = gradient.div_(total(gradient.abs()) + TINY).add_(velocity, alpha=MOMENTUM)
        points = task.ball.tight_step(points, velocity, step_size * (1 + math.cos(math.pi * step / steps)) / 2)
    best.offer(points, score(engine.logits(points)))
    return best


class Pairs:
    """Tables with a row per example and a column per target. Column 0 has no target, and opens the search."""

    def __init__(self, engine: Engine, task: Task) -> None:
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
        self.play(OPENING, self.targets == ANY_CLASS)

        if (late := rivals.shape[1] - CLEAN_RIVALS) > 0:
            moved = without(engine.logits(self.best.points), labels)
            risen = moved.scatter(1, rivals[:, :CLEAN_RIVALS], -math.inf).topk(late).indices
            self.targets[:, -late:] = risen
            self.gaps[:, -late:] = self.clean_gaps[:, -late:] = pick(clean, labels)[:, None] - clean.gather(1, risen)

    def hopeful(self, round_: Round) -> Tensor:
        standing = (self.best.scores >= -self.engine.exact.noise)[:, None]
        if round_.slack == math.inf:
            return standing & (self.targets != ANY_CLASS)
        gains = self.clean_gaps - self.gaps
        # A gain far below what the clean gradient promised shows a rough surface, not a converged search.
        unexplained = (self.promises - 2 * gains).relu()
        reach = round_.slack * gains + round_.trend * self.trend + unexplained + self.engine.noise
        return standing & (self.gaps < reach)

    def play(self, round_: Round, chosen: Tensor) -> None:
        self.rounds += 1
        engine, before = self.engine.exact if round_.method == "float32" else self.engine, self.gaps.clone()
        for batch in chosen.nonzero().split(engine.meter.batch_size) if chosen.any() else ():
            rows, columns = batch.unbind(1)
            task = self.task[rows].fork(self.rounds).fork_rows(self.targets[rows, columns])
            found = self._attempt(round_, engine, task, rows, columns)
            # A success on the fast copy is only a claim, until the exact model has scored it.
            if engine.original and len(claims := (found.scores < 0).nonzero().flatten()):
                found.scores[claims] = margin(engine.exact.logits(found.points[claims]), task.labels[claims])
            self.best.merge(rows, found.points, found.scores)
            better = (found.scores < self.gaps[rows, columns]).nonzero().flatten()
            self.points[rows[better], columns[better]] = found.points[better]
            self.gaps[rows[better], columns[better]] = found.scores[better]
        self.trend = (before - self.gaps).amax(1, keepdim=True)

    def _attempt(self, round_: Round, engine: Engine, task: Task, rows: Tensor, columns: Tensor) -> Best:
        targets = self.targets[rows, columns]
        if round_.method == "sweep":
            _, _, gradient = engine.gradient(task.ball.center, rival_lead(task.labels, targets))
            corner = Best(task.ball.tight_step(task.ball.center, gradient, 1))
            corner.scores = gap(task.labels, targets)(engine.logits(corner.points))
            self.promises[rows, columns] = dot(gradient, corner.points - task.ball.center).flatten()
            return corner
        if round_.method in ("apgd", "dlr"):
            return apgd(dlr if round_.method == "dlr" else rival_lead, round_.steps)(engine, task, targets)
        if round_.method == "restart":
            start = task.ball.sample(task.draws)
        else:
            start = task.ball.center.clone()
            gained = (self.gaps < self.clean_gaps)[rows, columns].nonzero().flatten()
            start[gained] = self.points[rows[gained], columns[gained]]
        return climb(engine, task, targets, start, round_.steps, round_.step_size)


def spread(shape: Sequence[int]) -> float:
    """How much further apart local optima lie than on 32x32 colour images: fewer pixels average less away."""
    return min(max(math.sqrt(REFERENCE_PIXELS / math.prod(shape)), 1), MAX_SPREAD)


def _rounds(task: Task, width: int, effort: int) -> Iterator[Round]:
    sparse = isinstance(task.ball, L1Ball)
    factor = 1 if sparse else spread(task.ball.center.shape[1:])
    for planned in SPARSE_ROUNDS if sparse else ROUNDS:
        slack, trend = planned.slack * width * factor, planned.trend * width
        repeats = max(1, round(factor / effort)) if planned.method == "restart" else 1
        yield from [replace(planned, steps=planned.steps * effort, slack=slack, trend=trend)] * repeats


def search(engine: Engine, task: Task, width: int = 1, effort: int = 1) -> Tensor:
    pairs = Pairs(engine, task)
    for round_ in _rounds(task, width, effort):
        pairs.play(round_, pairs.hopeful(round_))
    return task.ball.pull_inside(pairs.best.points)


wide_search = partial(search, width=4, effort=2)
