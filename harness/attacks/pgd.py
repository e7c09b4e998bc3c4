"""Projected gradient descent, shared by evaluation and training."""

from collections.abc import Callable

from torch import Tensor

from harness.attacks.task import Attempt, Best, Task
from harness.ball import Ball
from harness.engine import Engine
from harness.objectives import Objective, cross_entropy, margin


def ascend(
    engine: Engine,
    ball: Ball,
    objective: Objective,
    start: Tensor,
    steps: int,
    step_size: float | Tensor,
    visit: Callable[[Tensor, Tensor], None] = lambda points, logits: None,
) -> Tensor:
    """The last iterate. `step_size` is in radii."""
    points = start
    for _ in range(steps):
        logits, _, gradient = engine.gradient(points, objective)
        visit(points, logits)
        points = ball.step(points, gradient, step_size)
    return points


def pgd(steps: int = 20, step_size: float = 0.25, random_start: bool = True) -> Attempt:
    """PGD on cross-entropy. Any iterate that is misclassified counts."""

    def attempt(engine: Engine, task: Task, _: Tensor) -> Best:
        best = Best(task.ball.center)
        start = task.ball.sample(task.draws) if random_start else task.ball.center

        def visit(points: Tensor, logits: Tensor) -> None:
            best.offer(points, margin(logits, task.labels))

        last = ascend(engine, task.ball, cross_entropy(task.labels), start, steps, step_size, visit)
        visit(last, engine.logits(last))
        return best

    return attempt


fgsm = pgd(steps=1, step_size=1, random_start=False)
