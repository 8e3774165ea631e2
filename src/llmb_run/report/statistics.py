"""Means, Student's t intervals and outliers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from llmb_run.report.model import Statistic
from llmb_run.topology.peers import MAD_TO_STDEV

# The standard deviation between runs, as a share of their mean, where there is only one run.
ASSUMED_NOISE = 0.01
# Repeats that agree more closely than this do so by chance or by rounding.
MIN_NOISE = 0.002

_MAX_REPEATS = 100
# Values that scatter around zero have a spread that is many times their mean.
_MAX_LOG_MARGIN = 20
_MAX_SPREAD = 1e6


def statistic_of(values: Sequence[float]) -> Statistic:
    """Return the mean of one or more runs' values, with its 95% interval."""
    count = len(values)
    mean = statistics.fmean(values)
    if count == 1:
        return Statistic(mean, stdev=None, ci95=None, n=1)
    stdev = statistics.stdev(values)
    margin = t_quantile(count - 1) * stdev / math.sqrt(count)
    return Statistic(mean, stdev, (mean - margin, mean + margin), count)


def outliers(speeds: Sequence[float]) -> list[bool]:
    """Return, for each speed, whether it is far from the others."""
    if len(speeds) == 2:  # no majority to go by, so suspect the slower
        return [speed < 0.9 * max(speeds) for speed in speeds]
    # The median and its absolute deviation are not distorted by the outliers themselves.
    median = statistics.median(speeds)
    deviation = statistics.median(abs(speed - median) for speed in speeds) * MAD_TO_STDEV
    limit = min(max(3.5 * deviation, 0.05 * median), 0.25 * median)
    return [abs(speed - median) > limit for speed in speeds]


@dataclass(frozen=True)
class Estimate:
    """A mean of `count` runs, whose standard deviation is `spread` times the mean."""

    mean: float
    spread: float
    count: int
    # False where the spread was assumed, and so adds no uncertainty of its own.
    is_measured: bool = True

    @property
    def variance(self) -> float:
        """The variance of the mean, relative to its square."""
        return min(self.spread, _MAX_SPREAD) ** 2 / self.count


def ratio_interval(current: Estimate, reference: Estimate) -> tuple[float, float]:
    """Return Welch's 95% interval for the ratio of two means, computed on a log scale."""
    ratio = current.mean / reference.mean
    variance = current.variance + reference.variance
    measured = [side for side in (current, reference) if side.is_measured]
    if measured:
        dof = variance**2 / sum(side.variance**2 / (side.count - 1) for side in measured)
        quantile = t_quantile(dof)
    else:
        quantile = statistics.NormalDist().inv_cdf(0.975)
    factor = math.exp(min(quantile * math.sqrt(variance), _MAX_LOG_MARGIN))
    return ratio / factor, ratio * factor


def repeats_needed(current: Estimate, reference: Estimate, threshold: float) -> int | None:
    """Return how many runs on each side would settle a verdict, at these means and spreads."""
    for count in range(3, _MAX_REPEATS + 1):
        sides = [replace(side, count=count, is_measured=True) for side in (current, reference)]
        low, high = ratio_interval(*sides)
        if low >= threshold or high < threshold:
            return count
    return None


@cache
def t_quantile(dof: float) -> float:
    """Return the 97.5% point of Student's t distribution."""
    from scipy.special import stdtrit  # slow to import, and single runs do not need it

    return float(stdtrit(dof, 0.975))
