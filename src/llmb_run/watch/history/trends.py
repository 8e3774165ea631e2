"""Each metric of one line, night by night, with its changes."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from llmb_run.contract.records.measurement import Better
from llmb_run.report.metrics import BUS_BANDWIDTH, METRICS, THROUGHPUT, throughput_among
from llmb_run.watch.history.changes.levels import Levels, find_levels
from llmb_run.watch.history.differences import SlowNodes, node_differences
from llmb_run.watch.history.model import (
    LASTING_NIGHTS,
    MIN_CHANGE,
    Change,
    Difference,
    Point,
    StepPart,
    Trend,
)
from llmb_run.watch.history.samples import Nightly, RunSummary, has_ratios


class Figure(NamedTuple):
    """A named metric or a measurement that a trend follows."""

    name: str
    unit: str
    better: Better


def _named(run: RunSummary, name: str) -> tuple[Figure, float]:
    return Figure(name, METRICS[name].unit, METRICS[name].better), run.metrics[name]


def throughput_of(run: RunSummary) -> tuple[Figure, float] | None:
    """Return the metric that says how fast a run's steps were, and its value."""
    name = throughput_among(run.metrics)
    return _named(run, name) if name else None


def figures_of(run: RunSummary) -> Iterator[tuple[Figure, float]]:
    """Yield the values that `compare` would judge. If there are none, yield every measurement."""
    if throughput := throughput_of(run):
        yield throughput
    if BUS_BANDWIDTH in run.metrics:
        yield _named(run, BUS_BANDWIDTH)
    judged = [item for item in run.measured if item.judged]
    for item in judged if judged or run.metrics else run.measured:
        yield Figure(item.title, item.unit, item.better), item.median


def trends_of(line: Nightly, differences: Sequence[Difference], slow: SlowNodes) -> list[Trend]:
    """Return a trend for each metric that any of the line's runs has."""
    values: dict[Figure, dict[str, list[float]]] = {}
    for night, samples in line.items():
        for sample in samples:
            for figure, value in figures_of(sample.run):
                values.setdefault(figure, {}).setdefault(night, []).append(value)
    return [
        _TrendMaker(figure, by_night, line, differences, slow).trend(len(values))
        for figure, by_night in values.items()
    ]


class _Move(NamedTuple):
    """The last position at the old level, and the first at the new one."""

    first: int
    last: int
    is_gradual: bool = False


def _moves(levels: Levels, settled: int) -> list[_Move]:
    """Return the lasting moves in order. A step in the middle of a gradual move splits it."""
    offsets, directions = levels.drift
    moves = [_Move(cut - 1, cut) for cut in levels.cuts]
    for start, end in itertools.pairwise([0, *levels.cuts, settled]):
        moving = [position for position in range(start + 1, end) if directions[position]]
        for _, alike in itertools.groupby(moving, directions.__getitem__):
            for first, last in _stretches(list(alike)):
                if abs(offsets[last] - offsets[first - 1]) >= MIN_CHANGE:
                    moves.append(_Move(first - 1, last, is_gradual=True))
    return sorted(moves)


def _stretches(positions: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the first and last position of each stretch that has no long pause."""
    first = positions[0]
    for position, following in itertools.pairwise(positions):
        if following - position > LASTING_NIGHTS:
            yield first, position
            first = following
    yield first, positions[-1]


class _TrendMaker:
    """Turns positions in one metric's series into nights and changes."""

    def __init__(
        self,
        figure: Figure,
        by_night: dict[str, list[float]],
        line: Nightly,
        differences: Sequence[Difference],
        slow: SlowNodes,
    ) -> None:
        self._figure = figure
        self._nights = list(by_night)
        self._values = [statistics.median(values) for values in by_night.values()]
        self._line = line
        self._differences = differences
        self._slow = slow
        # A value that can be zero, such as an error count, has no logarithm or relative change.
        self._has_ratios = all(map(has_ratios, self._values))
        sizes = [abs(value) for value in self._values if has_ratios(abs(value))]
        self._usual = statistics.median(sizes or [1])

    def trend(self, series_count: int) -> Trend:
        values = self._values
        scaled = [math.log(value) if self._has_ratios else value / self._usual for value in values]
        days = [date.fromisoformat(night).toordinal() for night in self._nights]
        levels = find_levels(days, scaled, series_count)
        settled = levels.recent or len(values)
        level_at = self._level_at(levels, settled)
        moves = _moves(levels, settled)
        # The nights at each level, before and after each move.
        starts = [0, *(move.last for move in moves)]
        ends = [*(move.first + 1 for move in moves), settled]
        held = list(map(range, starts, ends))
        changes = [
            self._change(move, old, new, level_at[move.first], level_at[move.last])
            for move, (old, new) in zip(moves, itertools.pairwise(held), strict=True)
        ]
        recent = None
        if tail := range(settled, len(values)):
            after = statistics.median(values[settled:])
            recent = self._change(_Move(settled - 1, settled), held[-1], tail, level_at[-1], after)
        return Trend(
            *self._figure,
            points=[
                Point(night, values[position], level_at[position], position in levels.outliers)
                for position, night in enumerate(self._nights)
            ],
            noise=levels.noise if self._has_ratios else None,
            changes=changes,
            recent=recent,
        )

    def _level_at(self, levels: Levels, settled: int) -> list[float]:
        """Return each night's level. From `settled` on, it stays at the previous night's."""
        drifted = levels.drift.offsets
        found = []
        for start, end in itertools.pairwise([0, *levels.cuts, settled]):
            span = range(start, end)
            level = statistics.median(self._moved(self._values[at], -drifted[at]) for at in span)
            found += [self._moved(level, drifted[at]) for at in span]
        return found + found[-1:] * (len(self._values) - settled)

    def _moved(self, value: float, drift: float) -> float:
        return value * math.exp(drift) if self._has_ratios else value + drift * self._usual

    def _change(self, move: _Move, old: range, new: range, before: float, after: float) -> Change:
        nights = self._nights
        # A gradual move may have no flat level on one side. Then use its own nights at that end.
        inner = LASTING_NIGHTS if move.is_gradual else 0
        middle = (move.first + move.last + 1) // 2
        old_nights = nights[old.start : max(old.stop, min(old.start + inner, middle))]
        new_nights = nights[min(new.start, max(new.stop - inner, middle)) : new.stop]
        # Noise can shift the date by a night, so the nights on both sides of it count too.
        since = nights[max(move.first - 1, old.start)]
        until = nights[min(move.last + 1, new.stop - 1)]
        nearby = [item for item in self._differences if since < item.night <= until]
        is_loss = (after < before) == (self._figure.better == "higher")
        return Change(
            night=nights[move.first + 1],
            previous_night=nights[move.first],
            end_night=nights[move.last],
            is_gradual=move.is_gradual,
            before=before,
            after=after,
            relative=after / before - 1 if self._has_ratios else None,
            is_loss=is_loss,
            nights=len(new),
            step_part=self._step_part(old_nights, new_nights, is_loss),
            differences=[
                *nearby,
                *node_differences(self._line, self._slow, old_nights, new_nights),
            ],
        )

    def _step_part(self, old: Sequence[str], new: Sequence[str], is_loss: bool) -> StepPart | None:
        """Return the part of the step that grew most in a loss, or shrank most in a gain."""
        if self._figure.name not in THROUGHPUT:
            return None
        before = self._breakdown(old)
        after = self._breakdown(new)
        sign = 1 if is_loss else -1
        moves = {name: sign * (after[name] - before[name]) for name in before if name in after}
        if max(moves.values(), default=0) <= 0:
            return None
        name = max(moves, key=moves.__getitem__)
        return StepPart(name, before[name], after[name])

    def _breakdown(self, nights: Sequence[str]) -> dict[str, float]:
        """Return each part's median over the runs of these nights."""
        seconds: dict[str, list[float]] = {}
        for night in nights:
            for sample in self._line[night]:
                if breakdown := sample.run.step_breakdown_s:
                    for name, value in vars(breakdown).items():
                        seconds.setdefault(name, []).append(value)
        return {name: statistics.median(values) for name, values in seconds.items()}
