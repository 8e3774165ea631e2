"""How long a run takes when nodes fail at random, and how often it should save.

Meta's goodput, (1 - rate × (restart + interval / 2)) / (1 + save / interval) in arXiv 2410.21680,
is the first-order form of this. It turns negative when failures are frequent, and this does not.
"""

import math
from dataclasses import dataclass

# Keeps math.exp finite. Such a run never finishes anyway.
_MAX_EXPONENT = 200


@dataclass(frozen=True)
class FailureModel:
    """A job's steps, saves and restarts. Times are in seconds."""

    # For the whole job.
    failures_per_s: float
    # From the start of one step to the start of the next.
    period_s: float
    save_s: float
    stall_s: float
    restart_s: float

    def best_interval(self) -> int | None:
        """Return the best number of steps between saves, or None if nothing ever fails."""
        if not self.failures_per_s:
            return None
        mean_life_s = min(1 / self.failures_per_s, 1e30)
        seconds = min(math.sqrt(2 * self.stall_s * mean_life_s), mean_life_s)
        # A save in the background must end before the next can begin.
        return max(round(seconds / self.period_s), math.ceil(self._lag_s / self.period_s), 1)

    def expected_s(self, steps: int, interval: int | None) -> float:
        """Return the mean time from the first step until the last, and its save, are done."""
        if not interval or interval > steps:
            return self._until_done_s(steps * self.period_s)
        saves, left_over = divmod(steps, interval)
        stretch_s = interval * self.period_s + self.stall_s
        tail_s = max(left_over * self.period_s, self._lag_s)
        return (
            self._until_done_s(stretch_s)
            + (saves - 1) * self._until_done_s(max(stretch_s, self.save_s))
            + self._until_done_s(tail_s)
        )

    @property
    def _lag_s(self) -> float:
        """How long a save in the background goes on beside the steps."""
        return max(self.save_s - self.stall_s, 0)

    def _until_done_s(self, work_s: float) -> float:
        """The mean time to do work that each failure undoes. A restart may fail too."""
        rate = self.failures_per_s
        if not rate * work_s:
            return work_s
        # A failure also undoes the steps that ran while the last save was not yet whole.
        setback = min(rate * (self.restart_s + self._lag_s), _MAX_EXPONENT)
        return math.exp(setback) * math.expm1(min(rate * work_s, _MAX_EXPONENT)) / rate
