"""How far a part may fall behind its peers before it counts as slow."""

import bisect
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Healthy GPUs of one node differ by 5%, and stragglers are about 10% slow.
MIN_TOLERANCE = 0.07
# With few peers, some of them faulty, the spread is unreliable. It may widen the tolerance by at
# most this much.
_MAX_WIDENING = 0.05
# The chance that a check suspects any healthy part, however many there are. With a lower value, one
# in fifteen devices that are 10% slow would pass in a cluster of 4,096.
_FALSE_ALARM_RATE = 0.003
# Turns a median absolute deviation into a normal distribution's standard deviation.
MAD_TO_STDEV = 1.4826


@dataclass(frozen=True)
class Limit:
    """The typical rate of healthy peers, and how far below it a part may be."""

    typical: float
    # The healthy peers' standard deviation, as a share of `typical`.
    spread: float
    tolerance: float

    @property
    def floor(self) -> float:
        return self.typical * (1 - self.tolerance)


def limit_of(
    rates: Sequence[float], min_tolerance: float = MIN_TOLERANCE, fixed: float | None = None
) -> Limit:
    """Return the limit for a rate among these peers. `fixed` overrides the derived tolerance.

    Up to three quarters of the peers may be slow without lowering it.
    """
    max_tolerance = min_tolerance + _MAX_WIDENING
    healthy = _healthy(rates, min_tolerance, fixed)
    typical = statistics.median_high(healthy)
    deviation = statistics.median_low(abs(rate - typical) for rate in healthy)
    spread = MAD_TO_STDEV * deviation / typical if typical else 0
    deviations = statistics.NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / len(rates))
    tolerance = min(max(deviations * spread, min_tolerance), max_tolerance)
    return Limit(typical, spread, fixed or tolerance)


def typical_of(
    rates: Sequence[float], min_tolerance: float = MIN_TOLERANCE, fixed: float | None = None
) -> float:
    """Return the `typical` of `limit_of`, in about half the time."""
    return statistics.median_high(_healthy(rates, min_tolerance, fixed))


def upper_quartile(values: Sequence[float]) -> float:
    """Return the value nearest to the 75th percentile."""
    return sorted(values)[int(0.75 * (len(values) - 1) + 0.5)]


def _healthy(rates: Sequence[float], min_tolerance: float, fixed: float | None) -> list[float]:
    """Return the rates near or above the upper quartile, in order.

    Their high median is the typical rate, so that of two peers the faster is the reference.
    """
    ordered = sorted(rates)
    lowest = upper_quartile(ordered) * (1 - (fixed or min_tolerance + _MAX_WIDENING))
    return ordered[bisect.bisect_left(ordered, lowest) :]
