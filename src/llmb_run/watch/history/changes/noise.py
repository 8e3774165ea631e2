"""How large a move in a series must be before it is unlikely to be noise."""

import itertools
import math
from collections.abc import Sequence

from llmb_run.report.statistics import MIN_NOISE

# A higher correlation between consecutive nights is a real move, and must not count as noise.
_MAX_CORRELATION = 0.7
# Tuned with benchmarks/history.py.
_BIAS = 1.5


def required_gain(residuals: Sequence[float], dof: int, limit: float) -> float:
    """Return how much a move must lower the sum of squares, given the fit's residuals.

    `limit` is the square of a normal value that is as rare as a false alarm should be.
    """
    squares = sum(residual * residual for residual in residuals)
    together = sum(first * second for first, second in itertools.pairwise(residuals))
    correlation = together / (squares + len(residuals) * MIN_NOISE**2)
    # A fit absorbs part of the correlation, and more of it with more parameters.
    correlation *= 1 + _BIAS * (len(residuals) - dof) / len(residuals)
    correlation = min(max(correlation, 0), _MAX_CORRELATION)
    # With correlated nights, a mean of many nights is less certain.
    variance = max(squares / dof, MIN_NOISE**2) * (1 + correlation) / (1 - correlation)
    # The square of the t that is as rare as that normal value.
    return variance * dof * math.expm1(limit / dof)


def share_of_noise(residuals: Sequence[float]) -> float:
    """Return the share of the residuals' squares that can be noise and not a missed curve."""
    squares = sum(residual * residual for residual in residuals)
    jumps = sum((second - first) ** 2 for first, second in itertools.pairwise(residuals))
    return min(jumps / 2 / (1 - _MAX_CORRELATION) / squares, 1) if squares else 1
