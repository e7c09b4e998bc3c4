"""Gradient ascent on a rival's lead, which may begin on an easier surface and cool to the true one."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.attacks.task import Best, Task
from harness.engine import Engine
from harness.fixed_shapes import FixedShapes
from harness.objectives import Aimed, gap, rival_lead
from harness.rows import TINY, peak, total
from harness.views.softening import softened

WARM_SHARE = 0.7  # of the steps


@dataclass(frozen=True)
class Climb:
    steps: int
    step_size: float = 1.0  # the first step, in radii; the rest decay along a cosine
    momentum: float = 0.5
    # Three ways past local optima and flat regions, which all fade out over the warm steps.
    softness: float = 0.0  # of the ReLUs' slopes
    noise: float = 0.0  # where gradients are taken, as a share of the largest change to a pixel
    widening: float = 0.0  # of the ball, in radii
    # The draws of a random model for each gradient, if fewer than the engine's.
    draws: int | None = None
    loss: Aimed = rival_lead

    def __call__(self, engine: Engine, task: Task, targets: Tensor, start: Tensor | None = None) -> Best:
        objective, score = self.loss(task.labels, targets), gap(task.labels, targets)
        points = task.ball.scaled(1 + self.widening).sample(task.draws) if start is None else start
        best, velocity, wide = Best(task.ball.center), torch.zeros_like(points), bool(self.widening)
        # A score on few draws would pick the luckiest point, so then only the last is scored.
        stepping = replace(engine, repeats=min(self.draws, engine.repeats)) if self.draws else engine
        for step in range(self.steps):
            heat = self._heat(step)
            probe = self._shaken(task, points, heat, step)
            logits, _, gradient = self._surface(stepping, heat).gradient(probe, objective)
            if probe is points and not wide and not self.draws:
                best.offer(points, score(logits))
            velocity = gradient.div_(total(gradient.abs()) + TINY).add_(velocity, alpha=self.momentum)
            wide = bool(widening := self.widening * self._heat(step + 1))
            ball = task.ball.scaled(1 + widening) if wide else task.ball
            points = ball.tight_step(points, velocity, self.step_size * (1 + math.cos(math.pi * step / self.steps)) / 2)
        best.offer(points, score(engine.logits(points)))
        return best

    def _heat(self, step: int) -> float:
        return max(1 - step / (WARM_SHARE * self.steps), 0)

    def _shaken(self, task: Task, points: Tensor, heat: float, step: int) -> Tensor:
        if not heat * self.noise:
            return points
        noise = task.draws.fork("shake", step).symmetric(*points.shape[1:])
        return torch.addcmul(points, noise, peak(points - task.ball.center), value=heat * self.noise).clamp_(0, 1)

    def _surface(self, engine: Engine, heat: float) -> Engine:
        if not heat * self.softness:
            return engine
        forward = engine.forward
        while isinstance(forward, FixedShapes):  # compiled code and graphs make no calls that could be watched
            forward = forward.forward
        return engine.through(softened(forward, heat * self.softness))
