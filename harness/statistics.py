"""Uncertainty of accuracies."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, betaincinv


def interval(successes: int, n: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of a proportion."""
    low = betaincinv(successes, n - successes + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, n - successes, 0.975) if successes < n else 1.0
    return float(low), float(high)


def paired_p(lost: ArrayLike, gained: ArrayLike) -> NDArray[np.float64]:
    """Exact one-sided McNemar test: the chance that equal models lose this many of the examples that differ."""
    return np.asarray(bdtr(gained, np.add(lost, gained), 0.5))
