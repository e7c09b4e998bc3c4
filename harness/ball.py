"""The allowed inputs around a batch: a norm ball cut by the [0, 1] box. All that differs by norm is here."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from harness.draws import Draws
from harness.rows import BISECTIONS, TINY, above, choose, length, peak, per_row, spend, total, water_level
from harness.threat import Norm

# float32 cannot hold centre + eps exactly. A grey level is 40,000 times the absolute slack.
ABSOLUTE_SLACK = 1e-7
RELATIVE_SLACK = 1e-6


def room(points: Tensor, heading: Tensor) -> Tensor:
    """How far each pixel can move with the sign `heading` before it leaves the box."""
    return (0.5 - points).mul_(heading).add_(0.5)


class Ball(ABC):
    def __init__(self, center: Tensor, radius: float | Tensor) -> None:
        self.center = center
        self.radius = per_row(radius if isinstance(radius, Tensor) else center.new_full((len(center),), radius))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.center[rows], self.radius[rows])

    def scaled(self, factor: float | Tensor) -> Self:
        return type(self)(self.center, self.radius * factor)

    @staticmethod
    @abstractmethod
    def size(delta: Tensor) -> Tensor:
        """The norm of each row."""

    def limit(self, delta: Tensor) -> Tensor:
        """A perturbation brought within the radius, whatever the box."""
        return delta * (self.radius / (self.size(delta) + TINY)).clamp_max(1)

    @abstractmethod
    def project(self, points: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, draws: Draws) -> Tensor:
        """A random starting point."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The step of unit size that ascends the fastest."""

    @staticmethod
    @abstractmethod
    def _lengths_to_plane(slope: Tensor, rooms: Tensor, gap: Tensor) -> Tensor:
        """The least move, of at most `rooms`, with sum(slope * move) = gap."""

    def step(self, points: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        """A projected ascent step of `size` radii."""
        return self.project(torch.addcmul(points, self.direction(gradient), self.radius * size))

    def tight_step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """A step that loses none of the radius to the box."""
        return self.step(points, gradient, size)

    def move_to_plane(self, points: Tensor, normal: Tensor, gap: Tensor) -> Tensor:
        """The shortest move inside the box that changes normal . points by `gap`."""
        heading = normal.sign().mul_(gap.sign())
        return self._lengths_to_plane(normal.abs(), room(points, heading), gap.abs()).mul_(heading)

    def distance(self, points: Tensor) -> Tensor:
        return self.size(points - self.center).flatten()

    def contains(self, points: Tensor) -> Tensor:
        """Whether each row is finite, in the box and in the ball. NaN fails every comparison."""
        limit = self.radius.flatten() * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK
        pixels = points.flatten(1)
        return (self.distance(points) <= limit) & (pixels.amin(1) >= 0) & (pixels.amax(1) <= 1)

    def pull_inside(self, points: Tensor) -> Tensor:
        """Undo the rounding that leaves a projected point just outside, so that no success is lost to it."""
        for shrink in (1e-6, 1e-4, 1e-2):
            factor = (self.radius / (per_row(self.distance(points)) + TINY)).clamp_max(1) * (1 - shrink)
            points = choose(self.contains(points), points, torch.lerp(self.center, points, factor).clamp_(0, 1))
        return points


class LinfBall(Ball):
    @staticmethod
    def size(delta: Tensor) -> Tensor:
        return peak(delta)

    @cached_property
    def low(self) -> Tensor:
        return (self.center - self.radius).clamp_min_(0)

    @cached_property
    def high(self) -> Tensor:
        return (self.center + self.radius).clamp_max_(1)

    def limit(self, delta: Tensor) -> Tensor:
        return delta.clamp(-self.radius, self.radius)

    def project(self, points: Tensor) -> Tensor:
        return points.clamp(self.low, self.high)

    def sample(self, draws: Draws) -> Tensor:
        return self.project(torch.addcmul(self.center, draws.symmetric(*self.center.shape[1:]), self.radius))

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    @staticmethod
    def _lengths_to_plane(slope: Tensor, rooms: Tensor, gap: Tensor) -> Tensor:
        return torch.minimum(rooms, water_level(slope, rooms, gap))


class L2Ball(Ball):
    @staticmethod
    def size(delta: Tensor) -> Tensor:
        return length(delta)

    def project(self, points: Tensor) -> Tensor:
        """Shrink, then clip: feasible, as in AutoAttack, though not the nearest point."""
        return self.limit(points - self.center).add_(self.center).clamp_(0, 1)

    def sample(self, draws: Draws) -> Tensor:
        return self.step(self.center, draws.normal(*self.center.shape[1:]), 1)

    def direction(self, gradient: Tensor) -> Tensor:
        # Squares of a small gradient underflow, so bring it to unit scale first.
        gradient = gradient / (peak(gradient) + TINY)
        return gradient / (length(gradient) + TINY)

    def tight_step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        delta = torch.addcmul(points - self.center, self.direction(gradient), self.radius * size)
        squares, rooms = delta.square(), room(self.center, delta.sign())
        stretch = water_level(squares, rooms.square() / (squares + TINY), self.radius.square(), steps=4).sqrt()
        return torch.addcmul(self.center, delta, stretch.clamp_max(4)).clamp_(0, 1)

    @staticmethod
    def _lengths_to_plane(slope: Tensor, rooms: Tensor, gap: Tensor) -> Tensor:
        return torch.minimum(rooms, slope * water_level(slope.square(), rooms / (slope + TINY), gap))


class L1Ball(Ball):
    @staticmethod
    def size(delta: Tensor) -> Tensor:
        return total(delta.abs())

    def project(self, points: Tensor) -> Tensor:
        """The nearest point of ball and box together: every pixel shrinks by one amount, found by bisection."""
        delta = points - self.center
        heading, lengths = delta.sign(), delta.abs()
        rooms = room(self.center, heading)

        def shrunk(amount: Tensor) -> Tensor:
            return torch.minimum((lengths - amount).relu_(), rooms)

        width = peak(lengths)
        low = torch.zeros_like(width)
        for _ in range(BISECTIONS):
            width = width / 2
            low = low + width * above(total(shrunk(low + width)), self.radius)
        inside, outside = shrunk(low + width), shrunk(low)
        share = ((self.radius - total(inside)) / (total(outside - inside) + TINY)).clamp_(0, 1)
        return torch.addcmul(self.center, torch.lerp(inside, outside, share), heading).clamp_(0, 1)

    def sample(self, draws: Draws) -> Tensor:
        return self.project(self.center + draws.normal(*self.center.shape[1:]))

    def direction(self, gradient: Tensor) -> Tensor:
        """Towards the best corner: the steepest pixels, each as far as the box lets it go."""
        heading = gradient.sign()
        rooms = room(self.center, heading)
        return heading * rooms * spend(self.radius, gradient.abs(), rooms) / (self.radius + TINY)

    def tight_step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """A dense step over the pixels that can move; the projection makes it sparse."""
        movable = gradient * room(points, gradient.sign()).sign_()
        movable = movable / (peak(movable) + TINY)
        return self.project(torch.addcmul(points, movable, self.radius * size / (length(movable) + TINY)))

    @staticmethod
    def _lengths_to_plane(slope: Tensor, rooms: Tensor, gap: Tensor) -> Tensor:
        return rooms * spend(gap, slope, slope * rooms)


BALLS: dict[Norm, type[Ball]] = {"Linf": LinfBall, "L2": L2Ball, "L1": L1Ball}
