"""Targeted FAB (Croce and Hein, 2020): walk along the linearized boundary towards the clean image."""

import math

import torch
from torch import Tensor

from harness.attacks.task import Best, Task
from harness.engine import Engine
from harness.objectives import margin, rival_lead
from harness.rows import TINY, choose, dot, peak, per_row

STEPS = 100
OVERSHOOT = 1.05
MAX_BIAS = 0.1
PULL_BACK = 0.9


def fab(engine: Engine, task: Task, targets: Tensor) -> Best:
    """One pass per step both classifies the point and gives the plane.

    The original pulls a misclassified point back and then takes a second pass there. Here the plane
    from before the pull-back serves.
    """
    ball, objective = task.ball, rival_lead(task.labels, targets)
    points, closest = ball.center, Best(ball.center)
    for _ in range(STEPS):
        logits, lead, normal = engine.gradient(points, objective)
        wrong = margin(logits, task.labels) < 0
        closest.offer(points, ball.distance(points).masked_fill(~wrong, math.inf))
        scale = peak(normal) + TINY
        normal = normal / scale
        rise = dot(normal, points - ball.center)
        center_gap = rise - per_row(lead) / scale
        points = choose(wrong, ball.center.lerp(points, PULL_BACK), points)
        gap = center_gap - choose(wrong, PULL_BACK * rise, rise)
        from_point = ball.move_to_plane(points, normal, gap.clamp(-1e9, 1e9))
        from_center = ball.move_to_plane(ball.center, normal, center_gap.clamp(-1e9, 1e9))
        near, far = ball.size(from_point).clamp_min(1e-8), ball.size(from_center).clamp_min(1e-8)
        points = torch.lerp(
            points.add(from_point, alpha=OVERSHOOT),
            ball.center.add(from_center, alpha=OVERSHOOT),
            (near / (near + far)).clamp_max(MAX_BIAS),
        ).clamp_(0, 1)

    best = Best(ball.center)
    for candidate in ball.project(closest.points), ball.project(points):
        best.offer(candidate, margin(engine.logits(candidate), task.labels))
    return best
