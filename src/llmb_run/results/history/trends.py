"""Each figure of one line, night by night, with its changes."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmb_run.contract.measurement import Better
from llmb_run.results.history.differences import SlowNodes, node_differences
from llmb_run.results.history.levels import find_levels
from llmb_run.results.history.model import Change, Difference, Point, StepPart, Trend
from llmb_run.results.history.nights import Nightly
from llmb_run.results.history.samples import RunSummary, has_ratios


class Figure(NamedTuple):
    """Something that runs measure."""

    name: str
    unit: str
    better: Better


_THROUGHPUT = (
    Figure("tokens_per_s", "tokens/s", "higher"),
    Figure("tflops_per_device", "TFLOPS", "higher"),
    Figure("samples_per_s", "samples/s", "higher"),
    Figure("step_time_s", "s", "lower"),
)
_BUSBW = Figure("busbw_gb_per_s", "GB/s", "higher")


def throughput_of(run: RunSummary) -> tuple[Figure, float] | None:
    """The figure that says how fast a run's steps were, and its value."""
    for figure in _THROUGHPUT:
        if figure.name in run.metrics:
            return figure, run.metrics[figure.name]
    return None


def figures_of(run: RunSummary) -> Iterator[tuple[Figure, float]]:
    """Those that `compare` would judge. Of a run that has none, all its measurements."""
    if throughput := throughput_of(run):
        yield throughput
    if "busbw_gb_per_s" in run.metrics:
        yield _BUSBW, run.metrics["busbw_gb_per_s"]
    judged = [item for item in run.measured if item.judged]
    for item in judged if judged or run.metrics else run.measured:
        yield Figure(item.title, item.unit, item.better), item.median


def trends_of(line: Nightly, differences: Sequence[Difference], slow: SlowNodes) -> list[Trend]:
    """A trend for each figure that any of the line's runs has."""
    values: dict[Figure, dict[str, list[float]]] = {}
    for night, samples in line.items():
        for sample in samples:
            for figure, value in figures_of(sample.run):
                values.setdefault(figure, {}).setdefault(night, []).append(value)
    return [
        _TrendMaker(figure, by_night, line, differences, slow).trend(len(values))
        for figure, by_night in values.items()
    ]


class _TrendMaker:
    """Turns positions in one figure's series into nights and changes."""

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
        # A count of errors, for one, has no logarithm and no change in percent.
        self._has_ratios = all(map(has_ratios, self._values))

    def trend(self, series_count: int) -> Trend:
        values = self._values
        if self._has_ratios:
            scaled = [math.log(value) for value in values]
        else:
            usual = statistics.median(
                [abs(value) for value in values if has_ratios(abs(value))] or [1]
            )
            scaled = [value / usual for value in values]
        levels = find_levels(scaled, series_count)
        settled = levels.recent or len(values)
        spans = [range(a, b) for a, b in itertools.pairwise([0, *levels.cuts, settled])]
        level_at = [level for span in spans for level in [self._level(span)] * len(span)]
        level_at += level_at[-1:] * (len(values) - settled)
        recent = range(settled, len(values))
        return Trend(
            *self._figure,
            points=[
                Point(night, values[position], level_at[position], position in levels.outliers)
                for position, night in enumerate(self._nights)
            ],
            noise=levels.noise if self._has_ratios else None,
            changes=[self._change(old, new) for old, new in itertools.pairwise(spans)],
            recent=self._change(spans[-1], recent) if recent else None,
        )

    def _level(self, span: range) -> float:
        return statistics.median(self._values[span.start : span.stop])

    def _change(self, old: range, new: range) -> Change:
        before = self._level(old)
        after = self._level(new)
        old_nights = self._nights[old.start : old.stop]
        new_nights = self._nights[new.start : new.stop]
        # Noise can put the date out by a night, so the nights on both sides of it count too.
        since = old_nights[-2:][0]
        until = new_nights[:2][-1]
        nearby = [item for item in self._differences if since < item.night <= until]
        is_loss = (after < before) == (self._figure.better == "higher")
        return Change(
            night=new_nights[0],
            previous_night=old_nights[-1],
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
        """The part that grew most in a loss, or shrank most in a gain."""
        if self._figure not in _THROUGHPUT:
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
        """Each part's median over the runs of these nights."""
        seconds: dict[str, list[float]] = {}
        for night in nights:
            for sample in self._line[night]:
                if breakdown := sample.run.step_breakdown_s:
                    for name, value in vars(breakdown).items():
                        seconds.setdefault(name, []).append(value)
        return {name: statistics.median(values) for name, values in seconds.items()}
