"""Auto-PGD (Croce and Hein, 2020) and its L1 form (Croce and Hein, 2021)."""

import math

import torch
from torch import Tensor

from harness.attacks.task import Attempt, Best, Task
from harness.ball import Ball, L1Ball, LinfBall
from harness.engine import Engine
from harness.objectives import Aimed, Objective, gap
from harness.rows import TINY, choose, peak, spend, total


def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which the step size is reviewed, each with the length of its window."""
    window, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    windows, step = {}, window
    while step <= steps:
        windows[step] = window
        window = max(window - shrink, shortest)
        step += window
    return windows


class _Climber:
    """The current point, and the point of highest loss to which APGD may return."""

    def __init__(self, engine: Engine, objective: Objective, start: Tensor) -> None:
        self.engine, self.objective = engine, objective
        self.points = self.top_points = start
        self.logits, self.loss, self.gradient = engine.gradient(start, objective)
        self.top_loss, self.top_gradient = self.loss, self.gradient

    def move(self, points: Tensor) -> None:
        self.points = points
        self.logits, self.loss, self.gradient = self.engine.gradient(points, self.objective)
        higher = self.loss > self.top_loss
        self.top_points = choose(higher, points, self.top_points)
        self.top_gradient = choose(higher, self.gradient, self.top_gradient)
        self.top_loss = torch.maximum(self.loss, self.top_loss)

    def return_to_top(self, rows: Tensor) -> None:
        self.points = choose(rows, self.top_points, self.points)
        self.gradient = choose(rows, self.top_gradient, self.gradient)


def _start(ball: Ball, task: Task) -> Tensor:
    if not isinstance(ball, LinfBall):
        return ball.sample(task.draws)
    noise = task.draws.symmetric(*ball.center.shape[1:])
    return ball.project(ball.center + ball.radius * noise / peak(noise))


def _with_momentum(engine: Engine, task: Task, objective: Objective, score: Objective, steps: int) -> Best:
    ball, windows = task.ball, checkpoints(steps)
    climber, best = _Climber(engine, objective, _start(ball, task)), Best(ball.center)
    best.offer(climber.points, score(climber.logits))
    size = torch.full_like(ball.radius, 2)
    previous, reviewed_loss = climber.points, climber.loss
    rises, last_loss = torch.zeros_like(climber.loss), torch.zeros_like(climber.loss)
    halved = torch.ones_like(rises, dtype=torch.bool)
    for step in range(1, steps + 1):
        points = ball.step(climber.points, climber.gradient, size)
        if step > 1:
            points = ball.project(points.lerp(2 * climber.points - previous, 0.25))
        previous = climber.points
        climber.move(points)
        best.offer(points, score(climber.logits))
        rises, last_loss = rises + (climber.loss > last_loss), climber.loss
        if step in windows:
            halved = (rises <= 0.75 * windows[step]) | (~halved & (climber.top_loss <= reviewed_loss))
            size = choose(halved, size / 2, size)
            climber.return_to_top(halved)
            rises, reviewed_loss = torch.zeros_like(rises), climber.top_loss
    return best


def _sparse(engine: Engine, task: Task, objective: Objective, score: Objective, steps: int) -> Best:
    """Three phases in shrinking balls. Each step moves the steepest pixels, as many as the best point uses."""
    best, points = Best(task.ball.center), task.ball.center + task.draws.normal(*task.ball.center.shape[1:])
    ones, early = torch.ones_like(points), math.ceil(0.3 * steps)
    for factor, length in (3, early), (2, early), (1, steps - 2 * early):
        ball = task.ball.scaled(factor)
        climber = _Climber(engine, objective, ball.project(points))
        size, used = ball.radius, total(ones)
        moving = total((climber.points - ball.center).sign().abs()) / 1.5
        for _ in range(length):
            heading = climber.gradient.sign() * spend(moving.clamp_min(1), climber.gradient.abs(), ones)
            climber.move(ball.project(climber.points + size * heading / (total(heading.abs()) + TINY)))
            if factor == 1:
                best.offer(climber.points, score(climber.logits))
            before, used = used, total((climber.top_points - ball.center).sign().abs())
            sparser = used < 0.95 * before
            size = choose(sparser, ball.radius, torch.maximum(size / 1.5, ball.radius / 10))
            moving = used / 1.5
            climber.return_to_top(sparser)
        points = climber.top_points
    return best


def apgd(loss: Aimed, steps: int = 100) -> Attempt:
    def attempt(engine: Engine, task: Task, targets: Tensor) -> Best:
        run = _sparse if isinstance(task.ball, L1Ball) else _with_momentum
        return run(engine, task, loss(task.labels, targets), gap(task.labels, targets), steps)

    return attempt
