"""The adaptive search: effort goes only to the (example, rival class) pairs that might still reach the boundary.

Each pair climbs its rival's lead over the true class, in rounds of growing length. A pair enters a round if the gap
that remains is small beside what its own example has gained so far. No rule looks at another example.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.attacks.task import Attack, Best, Task
from harness.engine import Engine
from harness.objectives import ANY_CLASS, margin, pick, rival_lead, without
from harness.rows import TINY, peak
from harness.threat import Norm

CLEAN_RIVALS = 9
LATE_RIVALS = 6  # with many classes: the further rivals that rise the most under attack
MOMENTUM = 0.6


@dataclass(frozen=True)
class Round:
    steps: int
    step_size: float  # the first step, in radii; the rest decay along a cosine
    # A pair enters if its gap is below slack x (its whole gain) + trend x (its example's gain in the last round).
    slack: float = 0.0
    trend: float = 0.0
    restart: bool = False
    exact: bool = False


OPENING = Round(2, 1.0)
ROUNDS = (
    Round(1, 1.0, slack=math.inf),
    Round(4, 1.0, slack=0.6, trend=2.0),
    Round(12, 0.6, slack=0.10, trend=1.5),
    Round(30, 1.0, slack=0.04, trend=1.5, restart=True),
    Round(60, 2.0, slack=0.02, trend=1.5, restart=True),
    Round(100, 2.0, slack=0.008, trend=1.0, restart=True),
    Round(40, 0.15, slack=0.004, trend=0.5, exact=True),
)
# Steps in L1 move few pixels each, so they converge later.
EFFORT: dict[Norm, int] = {"Linf": 1, "L2": 1, "L1": 2}


def climb(engine: Engine, task: Task, targets: Tensor, points: Tensor, steps: int, step_size: float) -> Best:
    """Momentum ascent. A row's score is its gap to the target, or its margin once any class has overtaken."""
    objective, best = rival_lead(task.labels, targets), Best(points)
    untargeted, velocity = targets == ANY_CLASS, torch.zeros_like(points)

    def visit(points: Tensor, logits: Tensor, lead: Tensor) -> None:
        margins = margin(logits, task.labels)
        best.offer(points, torch.where(untargeted | (margins < 0), margins, -lead))

    for step in range(steps):
        logits, lead, gradient = engine.gradient(points, objective)
        visit(points, logits, lead)
        gradient = gradient / (peak(gradient) + TINY)
        velocity = gradient.div_(gradient.abs().mean((1, 2, 3), keepdim=True) + TINY).add_(velocity, alpha=MOMENTUM)
        points = task.ball.tight_step(points, velocity, step_size * (1 + math.cos(math.pi * step / steps)) / 2)
    logits = engine.logits(points)
    visit(points, logits, objective(logits))
    return best


class _Search:
    """Tables with a row per example and a column per target. Column 0 has no target."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self.task = engine, task
        self.best = Best(task.ball.center)
        self.fallen = torch.zeros_like(task.labels, dtype=torch.bool)
        clean = engine.logits(task.ball.center)
        self.targets = torch.full_like(task.labels[:, None], ANY_CLASS)
        self.clean_gaps = margin(clean, task.labels)[:, None]
        self.gaps, self.trend = self.clean_gaps.clone(), torch.zeros_like(self.clean_gaps)
        # Only the pairs of the last round keep a point, since few pairs get far.
        self.slots, self.points = torch.full_like(self.targets, -1), task.ball.center[:0]
        self.play(OPENING, ~self.fallen[:, None], 1)
        self._add_rivals(clean)

    def _add_rivals(self, clean: Tensor) -> None:
        labels, classes = self.task.labels, clean.shape[1]
        ranking = without(clean, labels)
        rivals = ranking.topk(min(CLEAN_RIVALS, classes - 1)).indices
        if late := min(LATE_RIVALS, classes - 1 - rivals.shape[1]):
            risen = without(self.engine.logits(self.best.points), labels).scatter(1, rivals, -math.inf)
            rivals = torch.cat([rivals, risen.topk(late).indices], 1)
        gaps = pick(clean, labels)[:, None] - clean.gather(1, rivals)
        self.targets = torch.cat([self.targets, rivals], 1)
        self.clean_gaps, self.gaps = torch.cat([self.clean_gaps, gaps], 1), torch.cat([self.gaps, gaps], 1)
        self.slots = torch.cat([self.slots, torch.full_like(rivals, -1)], 1)

    def hopeful(self, round_: Round, width: float) -> Tensor:
        gains = self.clean_gaps - self.gaps
        if round_.slack == math.inf:
            return (self.targets != ANY_CLASS) & ~self.fallen[:, None]
        reach = width * (round_.slack * gains + round_.trend * self.trend) + self.engine.noise
        pairs = (self.gaps < reach) & ~self.fallen[:, None]
        if round_ is not ROUNDS[1]:
            pairs[:, 0] &= ~pairs[:, 1:].any(1)
        return pairs

    def play(self, round_: Round, pairs: Tensor, effort: int) -> None:
        engine = self.engine.exact if round_.exact else self.engine
        before, reached = self.gaps.clone(), []
        for batch in pairs.nonzero().split(engine.meter.batch_size) if pairs.any() else ():
            rows, columns = batch.unbind(1)
            task, targets = self.task[rows], self.targets[rows, columns]
            start = self._start(round_, task.fork_rows(targets), self.slots[rows, columns])
            found = climb(engine, task, targets, start, round_.steps * (effort if round_.steps > 2 else 1), round_.step_size)
            self._confirm(engine, task, found)
            if round_.restart and (kept := self.slots[rows, columns] >= 0).any():
                keep = (kept & (self.gaps[rows, columns] < found.scores)).nonzero().flatten()
                found.points[keep] = self.points[self.slots[rows, columns][keep]]
            self.gaps[rows, columns] = torch.minimum(self.gaps[rows, columns], found.scores) if not round_.exact else found.scores
            if round_.exact:
                self.best.scores[rows] = self.best.scores[rows].clamp_min(self.engine.noise) + self.engine.noise
            self.best.merge(rows, found.points, found.scores)
            reached.append(found.points)
        self.fallen = self.best.scores < -engine.exact.noise
        self.trend = (before - self.gaps).amax(1, keepdim=True)
        if reached:
            self.points = torch.cat(reached)
            self.slots = torch.where(pairs, pairs.flatten().cumsum(0).view_as(pairs) - 1, -1)

    def _start(self, round_: Round, task: Task, slots: Tensor) -> Tensor:
        if round_.restart:
            return task.ball.sample(task.draws.fork(round_.steps))
        points = task.ball.center.clone()
        points[slots >= 0] = self.points[slots[slots >= 0]]
        return points

    def _confirm(self, engine: Engine, task: Task, found: Best) -> None:
        """A success on the fast copy is only a claim: score it again on the exact model."""
        if engine.original and len(rows := (found.scores < 0).nonzero().flatten()):
            found.scores[rows] = margin(engine.exact.logits(found.points[rows]), task.labels[rows])


def search(norm: Norm, wide: bool = False) -> Attack:
    """The wide search admits four times the gap, and gives each round twice the steps."""

    def attack(engine: Engine, task: Task) -> Tensor:
        state = _Search(engine, task)
        for round_ in ROUNDS:
            state.play(round_, state.hopeful(round_, 4 if wide else 1), EFFORT[norm] * (2 if wide else 1))
        return task.ball.pull_inside(state.best.points)

    return attack
