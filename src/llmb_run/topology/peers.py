"""How far a part may fall behind its peers before it counts as slow."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Healthy GPUs of one node differ by 5%, and stragglers are about 10% slow.
MIN_TOLERANCE = 0.07
# Of a few peers, some faulty, the spread is a poor estimate. It may add no more than this.
_MAX_WIDENING = 0.05
# The chance that one check suspects a part among any number of healthy ones. With less, one in
# fifteen of the devices that are 10% slow would pass among 4,096.
_FALSE_ALARMS = 0.003
# Turns a median absolute deviation into a normal distribution's standard deviation.
MAD_TO_STDEV = 1.4826


@dataclass(frozen=True)
class Limit:
    """What healthy peers reach, and the share of it that a part may lack."""

    typical: float
    # The healthy peers' standard deviation, as a share of `typical`.
    spread: float
    tolerance: float

    @property
    def floor(self) -> float:
        return self.typical * (1 - self.tolerance)


def limit_of(
    rates: Sequence[float], least_tolerance: float = MIN_TOLERANCE, fixed: float | None = None
) -> Limit:
    """The limit for one of these rates. A `fixed` tolerance takes the place of the spread's.

    Up to three quarters of the peers may be slow without lowering it.
    """
    most_tolerance = least_tolerance + _MAX_WIDENING
    lowest_healthy = upper_quartile(rates) * (1 - (fixed or most_tolerance))
    healthy = [rate for rate in rates if rate >= lowest_healthy]
    # The high median, so that of two peers the faster is the reference.
    typical = statistics.median_high(healthy)
    deviation = statistics.median_low(abs(rate - typical) for rate in healthy)
    spread = MAD_TO_STDEV * deviation / typical if typical else 0
    deviations = statistics.NormalDist().inv_cdf(1 - _FALSE_ALARMS / len(rates))
    tolerance = min(max(deviations * spread, least_tolerance), most_tolerance)
    return Limit(typical, spread, fixed or tolerance)


def upper_quartile(values: Sequence[float]) -> float:
    """The value that is nearest to three quarters of the way up."""
    return sorted(values)[int(0.75 * (len(values) - 1) + 0.5)]
