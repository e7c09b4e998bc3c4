"""The polar factor U V^T of a matrix U S V^T, by matrix products alone: an SVD makes a GPU wait for the host."""

import torch
from torch import Tensor

from harness.rows import TINY

# (a, b, c) of the map s -> a s + b s^3 + c s^5 on singular values
Polynomial = tuple[float, float, float]
CONVERGING: Polynomial = 15 / 8, -10 / 8, 3 / 8
STEEP: Polynomial = 3.4445, -4.7750, 2.0315  # Jordan et al. (2024): it only gets near 1, but in few steps


def polar(matrix: Tensor, steps: int = 20, polynomial: Polynomial = CONVERGING) -> Tensor:
    """Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return polar(matrix.T, steps, polynomial).T
    a, b, c = polynomial
    factor: Tensor = matrix / (matrix.norm() + TINY)
    for _ in range(steps):
        gram = factor @ factor.T
        factor = torch.addmm(factor, torch.addmm(gram, gram, gram, beta=b, alpha=c), factor, beta=a)
    return factor
