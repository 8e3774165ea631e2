"""How much a move in a series must explain before it cannot be put down to noise."""

import itertools
import math
from collections.abc import Sequence

from llmb_run.report.statistics import MIN_NOISE

# More than this between one night and the next is a real move, and must not hide itself.
_MAX_CORRELATION = 0.7
# Set with benchmarks/history.py.
_BIAS = 1.5


def least_gain(offsets: Sequence[float], freedom: int, limit: float) -> float:
    """By how much a move must lower the sum of squares, given the offsets from the whole fit.

    `limit` is the square of a normal value that is as rare as a false alarm should be.
    """
    squares = sum(offset * offset for offset in offsets)
    together = sum(first * second for first, second in itertools.pairwise(offsets))
    correlation = together / (squares + len(offsets) * MIN_NOISE**2)
    # A fit absorbs part of the correlation, and more of it with more parameters.
    correlation *= 1 + _BIAS * (len(offsets) - freedom) / len(offsets)
    correlation = min(max(correlation, 0), _MAX_CORRELATION)
    # Where each night takes after the one before, a mean of many is less sure.
    variance = max(squares / freedom, MIN_NOISE**2) * (1 + correlation) / (1 - correlation)
    # The square of the t that is as rare as that normal value.
    return variance * freedom * math.expm1(limit / freedom)


def share_of_noise(offsets: Sequence[float]) -> float:
    """The share of their squares that can be noise. The rest is a curve that the fit has missed."""
    squares = sum(offset * offset for offset in offsets)
    jumps = sum((second - first) ** 2 for first, second in itertools.pairwise(offsets))
    return min(jumps / 2 / (1 - _MAX_CORRELATION) / squares, 1) if squares else 1
