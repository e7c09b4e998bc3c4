"""Per-example arithmetic on batches of images, with no sorting and no host sync.

Masks are floats throughout: on a CPU, `torch.where` costs twenty times a multiplication.
"""

import torch
from torch import Tensor

TINY = 1e-30
BISECTIONS = 18
NEWTON_STEPS = 8  # fewer leave FAB short of its plane where most pixels lie on the box


def per_row(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def total(images: Tensor) -> Tensor:
    return images.sum((1, 2, 3), keepdim=True)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return total(a * b)


def length(images: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
    return norms


def peak(images: Tensor) -> Tensor:
    return images.abs().amax((1, 2, 3), keepdim=True)


def cosines(a: Tensor, b: Tensor) -> Tensor:
    # Squares of a small gradient underflow, so bring it to unit scale first.
    a, b = (images / (peak(images) + TINY) for images in (a, b))
    return torch.cosine_similarity(a.flatten(1), b.flatten(1))


def choose(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """Rows of `chosen` where the condition holds. Exact, because the weights are 0 and 1."""
    return torch.lerp(otherwise, chosen, per_row(condition).to(chosen.dtype))


def above(values: Tensor, level: Tensor) -> Tensor:
    return (values - level).sign_().relu_()


def water_level(weights: Tensor, depths: Tensor, volume: Tensor, steps: int = NEWTON_STEPS) -> Tensor:
    """The level at which sum(weights * min(level, depths)) equals `volume`.

    The sum is concave and piecewise linear in the level, so Newton's method rises to it from below.
    """
    level = volume / (total(weights) + TINY)
    for _ in range(steps):
        missing = (volume - dot(weights, torch.minimum(depths, level))).relu_()
        level = (level + missing / (dot(weights, above(depths, level)) + TINY)).clamp_max_(1 / TINY)
    return level


def spend(budget: Tensor, priority: Tensor, cost: Tensor) -> Tensor:
    """The share of each pixel that `budget` buys at `cost`, in order of falling priority."""
    width = peak(priority)
    low = torch.zeros_like(width)
    for _ in range(BISECTIONS):
        width = width / 2
        low = low + width * above(dot(cost, above(priority, low + width)), budget)
    whole = above(priority, low + width)
    marginal = above(priority, low) - whole
    return whole + marginal * ((budget - dot(cost, whole)) / (dot(cost, marginal) + TINY)).clamp_(0, 1)
