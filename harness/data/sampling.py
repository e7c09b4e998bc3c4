"""Which n examples stand for a data set."""

import math

import numpy as np
import torch
from torch import Tensor

from harness.errors import InputError

BEYOND_CHANCE = 5  # standard errors


def sample_rows(labels: Tensor, n: int | None, source: str, in_turn: bool = False) -> slice | Tensor:
    """The first `n` rows, unless the order follows the labels. `in_turn` says that the classes take turns already."""
    if n is not None and not 0 < n <= len(labels):
        raise InputError(f"n must be from 1 to {len(labels)}, the size of {source}, but is {n}")
    if n in (None, len(labels)):
        return slice(None)
    _, classes, counts = np.unique(labels.numpy(), return_inverse=True, return_counts=True)
    slighted = n < len(counts) if in_turn else _in_runs(classes, counts) or _lopsided(classes[:n], counts)
    return torch.from_numpy(_spread(classes, counts)[:n]).sort().values if slighted else slice(n)


def _in_runs(classes: np.ndarray, counts: np.ndarray) -> bool:
    """Whether neighbours share their class far more often than after a shuffle."""
    pairs, same = len(classes) - 1, int((classes[1:] == classes[:-1]).sum())
    if 0 < same == len(classes) - len(counts):
        return True
    chance = float(((counts / len(classes)) ** 2).sum())
    excess = same - pairs * chance
    return excess > max(0.2 * pairs * (1 - chance), BEYOND_CHANCE * math.sqrt(pairs * chance * (1 - chance)))


def _lopsided(head: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the classes' shares among the first rows are far from their shares in the whole (a G-test)."""
    seen, expected = np.bincount(head, minlength=len(counts)), counts * len(head) / counts.sum()
    present = seen > 0
    distance = 2 * float((seen[present] * np.log(seen[present] / expected[present])).sum())
    # The second term keeps the slight drift of a large, honest set from counting.
    return distance > max(1.5 * len(counts) + 2 * BEYOND_CHANCE * math.sqrt(2 * len(counts)), 0.1 * len(head))


def _spread(classes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """An order that starts with one row of each class, and then keeps the classes in proportion."""
    grouped = classes.argsort(kind="stable")
    turn = np.empty(len(classes))
    turn[grouped] = np.arange(len(classes)) - (counts.cumsum() - counts)[classes[grouped]]
    # Neighbouring classes are often alike. NumPy keeps this stream fixed.
    scattered = np.random.RandomState(0).permutation(len(counts))
    return np.lexsort((scattered[classes], turn / counts[classes]))
