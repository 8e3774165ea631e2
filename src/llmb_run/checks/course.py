"""Turns the arrival times of a transfer's messages into its rate over time."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from llmb_run.contract.records.measurement import high_of

_INTERVAL_S = 0.25
# A longer course is thinned to this many values, each the lowest of those that it stands for.
_MAX_VALUES = 160


@dataclass(frozen=True)
class Course:
    """One rail's rates during one transfer, in GB/s."""

    rate: float
    # The worst half second, and a rate that a tenth of them reached.
    worst: float
    best: float
    values: list[float]

    @classmethod
    def of(cls, arrivals: Sequence[float], message_bytes: int) -> "Course":
        """The course from the end of the first message to the end of the last."""
        span_s = arrivals[-1] - arrivals[0]
        count = max(int(span_s / _INTERVAL_S), 1)
        step_s = span_s / count
        totals = [_received(arrivals, arrivals[0] + index * step_s) for index in range(count + 1)]
        rates = [(b - a) * message_bytes / step_s / 1e9 for a, b in pairwise(totals)]
        windows = [(a + b) / 2 for a, b in pairwise(rates)] or rates
        stride = math.ceil(count / _MAX_VALUES)
        values = [min(rates[start : start + stride]) for start in range(0, count, stride)]
        return cls(
            rate=_rounded(sum(rates) / count, 5),
            worst=_rounded(min(windows), 4),
            best=_rounded(high_of(windows), 4),
            values=[_rounded(value, 3) for value in values],
        )


def _received(arrivals: Sequence[float], moment: float) -> float:
    """Return how many messages had arrived by then, with a share of the one on its way."""
    after = bisect.bisect_right(arrivals, moment)
    if after == len(arrivals):
        return after - 1
    before = after - 1
    return before + (moment - arrivals[before]) / (arrivals[after] - arrivals[before])


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
