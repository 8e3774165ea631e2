"""Finding where a series of nightly values moves from one level to another, and stays there.

Isolated outliers are removed first. Seeded binary segmentation then proposes cuts, and a t test,
corrected for multiple comparisons, keeps the significant ones. If the series moves gradually
somewhere, that drift is subtracted and the search is repeated.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmb_run.report.statistics import ASSUMED_NOISE, MIN_NOISE
from llmb_run.watch.history.changes.drift import Drift, find_drift
from llmb_run.watch.history.changes.noise import required_gain
from llmb_run.watch.history.model import LASTING_NIGHTS, MIN_CHANGE

# Sets the limit of the t test. benchmarks/history.py measures the resulting false alarms.
_CHANCE = 0.015
# In standard deviations: a night that the search ignores, and one that is reported as an outlier.
_SET_ASIDE = 3.5
_OUTLYING = 4.0
# The median of the absolute difference of two normal values, in standard deviations.
_MEDIAN_DIFFERENCE = 0.954
# With fewer nights than this, their spread may well be far below the true noise.
_FEW_NIGHTS = 10


@dataclass(frozen=True)
class Levels:
    """How a series splits into levels. The numbers are positions in it."""

    # Where each level but the first begins.
    cuts: list[int]
    drift: Drift
    # Where a move at the end begins, if it is too short or too uncertain to be a cut.
    recent: int | None
    outliers: set[int]
    noise: float | None


def find_levels(days: Sequence[int], values: Sequence[float], series_count: int = 1) -> Levels:
    """Divide a series on a scale where 0.01 is 1%, such as that of logarithms.

    The more series are searched together, the more evidence each needs.
    """
    if len(values) <= LASTING_NIGHTS:
        return Levels([], Drift.none(len(values)), None, set(), None)
    limit = 2 * math.log(len(values) * series_count / _CHANCE)
    rough_noise, kept, series, proposed, cuts = _search(values, limit)
    drift = find_drift(days, values, kept, proposed, cuts, limit)
    if any(drift.directions):
        rough_noise, kept, series, _, cuts = _search(drift.removed_from(values), limit)
        # Ramps follow a curve only roughly, so a smooth shift along one is drift too.
        for start, cut, end in zip([0, *cuts], list(cuts), [*cuts[1:], len(kept)], strict=False):
            if drift.directions[kept[cut]] and not series.is_abrupt(start, cut, end):
                drift = drift.shifted(kept[cut], series.shift(start, cut, end))
                cuts.remove(cut)
        values = drift.removed_from(values)
        series = _SummedSeries([values[position] for position in kept])

    levels = [statistics.median(series.values[a:b]) for a, b in series.spans(cuts)]
    starts = []
    for cut, (old, new) in zip(cuts, itertools.pairwise(levels), strict=True):
        start = kept[cut]
        # A night that was set aside just before the cut may be the first of the new level.
        while start - 1 > kept[cut - 1] and abs(values[start - 1] - new) < abs(new - old) / 2:
            start -= 1
        starts.append(start)

    def margin(end: int) -> float:
        """Return how far off a value must be to stand out from those before this position."""
        earlier = series.values[: bisect.bisect_left(kept, end)]
        is_known = len(earlier) > (cuts[-1] if cuts else 1)
        noise = _SummedSeries(earlier).noise(cuts) if is_known else rough_noise
        return max(_OUTLYING * max(noise, _min_noise(end)), MIN_CHANGE)

    recent = _recent_move(values, starts[-1] if starts else 0, margin)
    usual = margin(recent or len(values))
    outliers = {
        position
        for position, value in enumerate(values[:recent])
        if abs(value - levels[bisect.bisect_right(starts, position)]) > usual
    }
    return Levels(starts, drift, recent, outliers, series.noise(cuts))


class _LevelSearch(NamedTuple):
    rough_noise: float
    # The positions of the values that are not outliers. The cuts are positions among these.
    kept: list[int]
    series: "_SummedSeries"
    proposed: list[int]
    cuts: list[int]


def _search(values: Sequence[float], limit: float) -> _LevelSearch:
    steps = (abs(after - before) for before, after in itertools.pairwise(values))
    rough_noise = max(statistics.median(steps) / _MEDIAN_DIFFERENCE, _min_noise(len(values)))
    kept = _without_outliers(values, rough_noise)
    series = _SummedSeries([values[position] for position in kept])
    proposed = series.proposed(limit / 2 * rough_noise**2)
    return _LevelSearch(rough_noise, kept, series, proposed, series.confirmed(proposed, limit))


def _min_noise(nights: int) -> float:
    return ASSUMED_NOISE if nights < _FEW_NIGHTS else MIN_NOISE


def _without_outliers(values: Sequence[float], noise: float) -> list[int]:
    """Return the positions of the values near the running median, which follows any step."""
    width = 2 * LASTING_NIGHTS - 1
    kept = []
    for position, value in enumerate(values):
        start = max(min(position - width // 2, len(values) - width), 0)
        window = sorted(values[start : start + width])
        if abs(value - window[len(window) // 2]) <= _SET_ASIDE * noise:
            kept.append(position)
    # If most values were dropped, the series just swings from night to night, so keep them all.
    return kept if len(kept) > len(values) / 2 else list(range(len(values)))


def _recent_move(values: Sequence[float], start: int, margin: Callable[[int], float]) -> int | None:
    """Return the earliest position from which all values are above the last level, or all below."""
    earliest = max(start + LASTING_NIGHTS, len(values) - 2 * LASTING_NIGHTS)
    for position in range(earliest, len(values)):
        level = statistics.median(values[start:position])
        tail = values[position:]
        if max(min(tail) - level, level - max(tail)) > margin(position):
            return position
    return None


class _SummedSeries:
    """Values with prefix sums, which give the mean of any span in constant time."""

    def __init__(self, values: list[float]) -> None:
        self.values = values
        centred = [value - values[0] for value in values]
        self._sums = [0.0, *itertools.accumulate(centred)]
        self._squares = math.fsum(value * value for value in centred)

    def spans(self, cuts: Sequence[int]) -> Iterator[tuple[int, int]]:
        return itertools.pairwise([0, *cuts, len(self.values)])

    def noise(self, cuts: Sequence[int]) -> float:
        """Return the standard deviation around the levels' means."""
        sums = self._sums
        explained = sum((sums[b] - sums[a]) ** 2 / (b - a) for a, b in self.spans(cuts))
        return math.sqrt(max(self._squares - explained, 0) / (len(self.values) - len(cuts) - 1))

    def proposed(self, threshold: float) -> list[int]:
        """Return the best cut of each of many overlapping spans that has no better cut in it."""
        count = len(self.values)
        candidates = []
        width = count
        while width >= 2 * LASTING_NIGHTS:
            for start in [*range(0, count - width, width // 2), count - width]:
                gain, cut = self._best_cut(start, start + width)
                if gain > threshold:
                    candidates.append((gain, cut, start, start + width))
            width = width // 2 if width > 4 * LASTING_NIGHTS else width - LASTING_NIGHTS
        cuts: list[int] = []
        for _, cut, start, end in sorted(candidates, reverse=True):
            if bisect.bisect_right(cuts, start) == bisect.bisect_left(cuts, end):
                bisect.insort(cuts, cut)
        return cuts

    def confirmed(self, proposed: Sequence[int], limit: float) -> list[int]:
        """Drop the weakest cut and refit its neighbours, until every cut is significant."""
        bounds = [0, *proposed, len(self.values)]
        self._settle(bounds, range(1, len(bounds) - 1))
        while len(bounds) > 2:
            dof = len(self.values) - len(bounds) + 1
            needed = required_gain(self._residuals(bounds[1:-1]), dof, limit)
            weak = []
            for index in range(1, len(bounds) - 1):
                start, cut, end = bounds[index - 1 : index + 2]
                shift = self.shift(start, cut, end)
                gain = shift**2 * (cut - start) * (end - cut) / (end - start)
                is_clear = gain >= needed and abs(shift) >= MIN_CHANGE
                if not (is_clear and self._both_last(start, cut, end)):
                    weak.append((gain, index))
            if not weak:
                break
            _, index = min(weak)
            del bounds[index]
            self._settle(bounds, range(max(index - 1, 1), min(index + 1, len(bounds) - 1)))
        return bounds[1:-1]

    def is_abrupt(self, start: int, cut: int, end: int) -> bool:
        """Whether most of the shift at a cut came in one night."""
        shift = self.shift(start, cut, end)
        return (self.values[cut] - self.values[cut - 1]) * shift > shift**2 / 2

    def _residuals(self, cuts: Sequence[int]) -> list[float]:
        """Return each value minus the mean of its level."""
        residuals = []
        for start, end in self.spans(cuts):
            mean = statistics.fmean(self.values[start:end])
            residuals += [value - mean for value in self.values[start:end]]
        return residuals

    def _both_last(self, start: int, cut: int, end: int) -> bool:
        """Whether each side has enough values near its own mean. Two bad nights are too few."""
        old = self.values[start:cut]
        new = self.values[cut:end]
        low, high = sorted((old, new), key=statistics.fmean)
        middle = (statistics.fmean(old) + statistics.fmean(new)) / 2
        below = sum(value < middle for value in low)
        above = sum(value > middle for value in high)
        return min(below, above) >= LASTING_NIGHTS

    def _settle(self, bounds: list[int], indexes: range) -> None:
        for index in indexes:
            _, bounds[index] = self._best_cut(bounds[index - 1], bounds[index + 1])

    def shift(self, start: int, cut: int, end: int) -> float:
        """Return the mean after a cut minus the mean before it."""
        sums = self._sums
        return (sums[end] - sums[cut]) / (end - cut) - (sums[cut] - sums[start]) / (cut - start)

    def _best_cut(self, start: int, end: int) -> tuple[float, int]:
        """Return how much one cut can lower a span's sum of squares, and that cut's position."""
        sums = self._sums
        width = end - start
        mean = (sums[end] - sums[start]) / width
        return max(
            ((sums[start + n] - sums[start] - n * mean) ** 2 * width / (n * (width - n)), start + n)
            for n in range(LASTING_NIGHTS, width - LASTING_NIGHTS + 1)
        )
