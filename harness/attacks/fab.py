"""Targeted FAB (Croce and Hein, 2020): walk along the linearized boundary towards the clean image."""

import math

import torch
from torch import Tensor

from harness.attacks.task import Attempt, Best, Task
from harness.ball import Ball
from harness.engine import Engine
from harness.objectives import gap, margin, rival_lead
from harness.rows import TINY, choose, dot, peak, per_row

OVERSHOOT = 1.05
MAX_BIAS = 0.1
PULL_BACK = 0.9


def fab(steps: int = 100) -> Attempt:
    def attempt(engine: Engine, task: Task, targets: Tensor) -> Best:
        ball, objective = task.ball, rival_lead(task.labels, targets)
        points, closest = ball.center, Best(ball.center)
        for _ in range(steps):
            _, lead, normal = engine.gradient(points, objective)
            points = _towards_plane(ball, points, lead, normal)
            wrong = margin(engine.logits(points), task.labels) < 0
            closest.offer(points, ball.distance(points).masked_fill(~wrong, math.inf))
            points = choose(wrong, ball.center.lerp(points, PULL_BACK), points)

        best = Best(ball.center)
        for candidate in ball.project(closest.points), ball.project(points):
            best.offer(candidate, gap(task.labels, targets)(engine.logits(candidate)))
        return best

    return attempt


def _towards_plane(ball: Ball, points: Tensor, lead: Tensor, normal: Tensor) -> Tensor:
    """Just past the plane on which the lead would be 0, with a bias towards the clean image."""
    scale = peak(normal) + TINY
    normal, rise = normal / scale, -per_row(lead) / scale
    from_point = ball.move_to_plane(points, normal, rise.clamp(-1e9, 1e9))
    from_center = ball.move_to_plane(ball.center, normal, (rise + dot(normal, points - ball.center)).clamp(-1e9, 1e9))
    near, far = ball.size(from_point).clamp_min(1e-8), ball.size(from_center).clamp_min(1e-8)
    return torch.lerp(
        points.add(from_point, alpha=OVERSHOOT),
        ball.center.add(from_center, alpha=OVERSHOOT),
        (near / (near + far)).clamp_max(MAX_BIAS),
    ).clamp_(0, 1)
