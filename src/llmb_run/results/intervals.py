"""Means, Student's t intervals and outliers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from llmb_run.contract.files import Json

_MOST_REPEATS = 100


def summary(values: Sequence[float]) -> Json | None:
    if not values:
        return None
    count, mean = len(values), statistics.fmean(values)
    if count == 1:
        return {"mean": mean, "stdev": None, "ci95": None, "n": 1}
    stdev = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (count - 1))
    margin = t_quantile(count - 1) * stdev / math.sqrt(count)
    return {"mean": mean, "stdev": stdev, "ci95": [mean - margin, mean + margin], "n": count}


def outliers(values: Sequence[float]) -> list[bool]:
    """By the median and its deviation, which the outliers themselves cannot drag along."""
    middle = statistics.median(values)
    if len(values) == 2:  # no majority to go by, so suspect the slower
        return [value < 0.9 * max(values) for value in values]
    spread = statistics.median(abs(value - middle) for value in values) / 0.6745
    limit = min(max(3.5 * spread, 0.05 * middle), 0.25 * middle)
    return [abs(value - middle) > limit for value in values]


@dataclass(frozen=True)
class Estimate:
    """A mean of `count` observations, whose standard deviation is `spread` times the mean."""

    mean: float
    spread: float = 0.0
    count: int = 2

    @property
    def variance(self) -> float:
        return self.spread**2 / self.count


def ratio_interval(current: Estimate, reference: Estimate) -> tuple[float, float]:
    """Welch's 95% interval, on the logarithm of the ratio."""
    ratio, variance = current.mean / reference.mean, current.variance + reference.variance
    if variance < 1e-30:
        return ratio, ratio
    freedom = variance**2 / sum(
        side.variance**2 / (side.count - 1) for side in (current, reference)
    )
    factor = math.exp(t_quantile(freedom) * math.sqrt(variance))
    return ratio / factor, ratio * factor


def repeats_needed(current: Estimate, reference: Estimate, threshold: float) -> int | None:
    """On each side, for the interval to clear the threshold if means and spreads hold."""
    for count in range(3, _MOST_REPEATS + 1):
        low, high = ratio_interval(
            *(Estimate(s.mean, s.spread, count) for s in (current, reference))
        )
        if not low < threshold <= high:
            return count
    return None


@cache
def t_quantile(freedom: float) -> float:
    """The 97.5% point, by Newton's method, which rises to it steadily from the normal's."""
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2))
    t, change = 1.959963984540054, 1.0
    while change > 1e-12 * t:
        density = (
            scale / math.sqrt(freedom * math.pi) * (1 + t * t / freedom) ** (-(freedom + 1) / 2)
        )
        # The area from 0 to t is the density times a hypergeometric series.
        share, term, series, n = t * t / (freedom + t * t), 1.0, 0.0, 0
        while term > 1e-17 * series:
            series += term
            term *= share * ((freedom + 1) / 2 + n) / (1.5 + n)
            n += 1
        change = 0.475 / density - t * series
        t += change
    return t
