"""The Square attack (Andriushchenko et al., 2020): random search that needs no gradients.

As in AutoAttack, a query's windows are the same for all examples. They depend on the seed and the
query's number alone; signs are drawn per example.
"""

import math
from bisect import bisect_left
from functools import cache
from random import Random

import torch
from torch import Tensor

from harness.attacks.task import Attempt, Best, Task
from harness.ball import Ball, L1Ball, LinfBall
from harness.engine import Engine
from harness.objectives import margin
from harness.rows import TINY, choose, peak
from harness.windows import Patch, Window

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
QUERIES_PER_ROUND = 50  # between rounds, the host drops the examples that have fallen
FIRST_SMALL_WINDOW = 200


def side(query: int, height: int, width: int) -> int:
    return round(math.sqrt(0.8 / 2 ** bisect_left(HALVINGS, query) * height * width))


def _window(images: Tensor, size: int, random: Random) -> Window:
    top, left = (random.randint(0, extent - size) for extent in images.shape[2:])
    return Window(range(top, top + size), range(left, left + size))


@cache
def _dipole(size: int, power: int, transposed: bool, device: torch.device) -> Tensor:
    """A peak above a trough, of unit norm in L2 (power 2) or L1 (power 4)."""
    order = 2 if power == 2 else 1

    def bump(rows: int) -> Tensor:
        rings = max(rows // 2, size // 2) + 1
        heights = torch.arange(1.0, rings + 1).pow(-power).flip(0).cumsum(0).flip(0)
        ring = torch.maximum((torch.arange(rows) - rows // 2).abs()[:, None], (torch.arange(size) - size // 2).abs())
        normalized: Tensor = heights[ring] / (heights[ring].norm(order) + TINY)
        return normalized

    dipole = torch.cat([bump(size // 2), -bump(size - size // 2)])
    dipole /= dipole.norm(order)
    return (dipole.T if transposed else dipole).to(device)


def _stripes(task: Task, random: Random) -> Tensor:
    ball = task.ball
    return ball.project(ball.center + ball.radius * task.draws.signs(ball.center.shape[1], 1, ball.center.shape[3]))


def _flip_window(ball: Ball, points: Tensor, signs: Tensor, size: int, random: Random) -> Patch:
    window = _window(points, min(max(size, 1), *points.shape[2:]), random)
    center, move = window.of(ball.center), ball.radius * signs
    patch = (center + move).clamp_(0, 1)
    # A query that would change nothing takes the opposite signs instead.
    return window, choose(peak(patch - window.of(points)) == 0, (center - move).clamp_(0, 1), patch)


def _to_surface(ball: Ball, delta: Tensor) -> Tensor:
    if isinstance(ball, L1Ball):
        return ball.project(ball.center + delta)
    return torch.addcmul(ball.center, delta, ball.radius / (ball.size(delta) + TINY)).clamp_(0, 1)


def _tiles(task: Task, random: Random) -> Tensor:
    ball = task.ball
    _, channels, height, width = ball.center.shape
    size = min(max(height // 5, 1), width)
    rows, columns = height // size, width // size
    top, left = (height - rows * size) // 2, (width - columns * size) // 2
    signs, delta = task.draws.signs(rows, columns, channels, 1, 1), torch.zeros_like(ball.center)
    for row in range(rows):
        for column in range(columns):
            tile = _dipole(size, 4 if isinstance(ball, L1Ball) else 2, random.random() < 0.5, delta.device)
            y, x = top + row * size, left + column * size
            delta[:, :, y : y + size, x : x + size] = tile * signs[:, row, column]
    return _to_surface(ball, delta)


def _move_mass(ball: Ball, points: Tensor, signs: Tensor, size: int, random: Random) -> Patch:
    """Empty one window, and spend what it held on another."""
    order = 1 if isinstance(ball, L1Ball) else 2
    size, channels = min(max(size, 3) | 1, *points.shape[2:]), points.shape[1]
    filled, emptied = _window(points, size, random), _window(points, size, random)

    def mass(patch: Tensor) -> Tensor:
        return patch.abs().pow(order).sum((2, 3), keepdim=True)

    delta = points - ball.center
    unused = (ball.radius**order - ball.size(delta) ** order).relu()
    patch = filled.of(delta) / (mass(filled.of(delta)) ** (1 / order) + TINY)
    patch += signs * _dipole(size, 4 // order, random.random() < 0.5, delta.device)
    freed = mass(emptied.of(delta))
    emptied.of(delta).zero_()
    freed += mass(filled.of(delta))
    budget = unused + channels * freed if order == 1 else unused / channels + freed
    filled.of(delta).copy_(patch * (budget / (mass(patch) + TINY)) ** (1 / order))
    return Window.whole(points), _to_surface(ball, delta)


def square(queries: int = 5000) -> Attempt:
    def attempt(engine: Engine, task: Task, _targets: Tensor) -> Best:
        start, propose = (_stripes, _flip_window) if isinstance(task.ball, LinfBall) else (_tiles, _move_mass)
        random = Random(task.seed)
        _, channels, height, width = task.ball.center.shape
        best = Best(start(task, random))
        best.offer(best.points, margin(engine.logits(best.points), task.labels))
        for first in range(0, queries, QUERIES_PER_ROUND):
            rows = (best.scores >= -engine.noise).nonzero().flatten()
            if not len(rows):
                break
            active, points, scores = task[rows], best.points[rows], best.scores[rows]
            signs = active.draws.fork(first).signs(QUERIES_PER_ROUND, channels, 1, 1)
            local = propose is _flip_window and first >= FIRST_SMALL_WINDOW
            patcher = engine.patcher(points) if engine.patcher and local else None
            for query in range(first, min(first + QUERIES_PER_ROUND, queries)):
                window, patch = propose(
                    active.ball, points, signs[:, query - first], side(query, height, width), random
                )
                tried = margin(engine.patched_logits(points, (window, patch), patcher), active.labels)
                better, scores = tried < scores, torch.minimum(tried, scores)
                window.of(points).copy_(choose(better, patch, window.of(points)))
                if patcher:
                    patcher.keep(better.nonzero().flatten())
            best.merge(rows, points, scores)
        return best

    return attempt
