"""Ranking candidates by their runs' rates, and choosing which of them need more runs."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence

from llmb_run.results.intervals import ASSUMED_NOISE, LEAST_NOISE, Estimate, ratio_interval

# The leaders are judged at these counts only, since each look is a chance of a false winner.
FEWEST_RUNS = 3
MOST_RUNS = 6
# The repeats end early only for a lead that is surely this large.
_CLEAR_LEAD = 1.02


class Ranking:
    """Candidates by their numbers, each with the rates of one or more runs."""

    def __init__(self, rates: Mapping[int, Sequence[float]]) -> None:
        self._estimates = _estimates(rates)
        # The fastest first.
        self.order = sorted(rates, key=lambda number: -self._estimates[number].mean)

    def share_of_fastest(self, number: int) -> float:
        """This candidate's mean rate over that of the fastest."""
        return self._estimates[number].mean / self._estimates[self.order[0]].mean

    def lead_over(self, number: int) -> tuple[float, float]:
        """The 95% interval for the ratio of the fastest candidate's rate to this one's."""
        return ratio_interval(self._estimates[self.order[0]], self._estimates[number])

    def leaders(self) -> list[int]:
        """The fastest candidate, and those that cannot be told apart from it."""
        return self._within(1.0)

    def next_round(self, doubtful: Collection[int] = ()) -> dict[int, int]:
        """How many runs each candidate that needs more should have. Empty once it is settled.

        The `doubtful` are repeated however slow they look.
        """
        if len(self.order) < 2:
            return {}
        close = self._within(_CLEAR_LEAD)
        # A winner is always measured against a runner-up that has been repeated too.
        to_confirm = {*self.order[:2], *close, *doubtful}
        if short := self._short_of(FEWEST_RUNS, to_confirm):
            return short
        return self._short_of(MOST_RUNS, close) if len(close) > 1 else {}

    def _within(self, ratio: float) -> list[int]:
        others = [number for number in self.order[1:] if self.lead_over(number)[0] <= ratio]
        return [*self.order[:1], *others]

    def _short_of(self, count: int, numbers: Collection[int]) -> dict[int, int]:
        return {
            number: count
            for number in self.order
            if number in numbers and self._estimates[number].count < count
        }


def _estimates(rates: Mapping[int, Sequence[float]]) -> dict[int, Estimate]:
    """A single run is taken to be as noisy as the repeated ones are."""
    spreads = {
        number: max(statistics.stdev(values) / statistics.fmean(values), LEAST_NOISE)
        for number, values in rates.items()
        if len(values) > 1
    }
    assumed = ASSUMED_NOISE
    if spreads:
        pooled = math.sqrt(statistics.fmean(spread**2 for spread in spreads.values()))
        assumed = max(assumed, pooled)
    return {
        number: Estimate(
            statistics.fmean(values), spreads.get(number, assumed), len(values), number in spreads
        )
        for number, values in rates.items()
    }
