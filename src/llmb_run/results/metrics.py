"""Judging one configuration's throughput and measurements against a reference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llmb_run.contract.measurement import Better, Labels, place_of, title_of
from llmb_run.results.baseline import Figure, MeasurementReference, Reference
from llmb_run.results.intervals import Estimate, ratio_interval, repeats_needed
from llmb_run.results.model import (
    THROUGHPUT,
    Configuration,
    Metric,
    MetricVerdict,
    Series,
    Statistic,
)

_UNITS: dict[Metric, str] = {
    "tokens_per_s": "tokens/s",
    "tflops_per_device": "TFLOPS",
    "samples_per_s": "samples/s",
    "step_time_s": "s",
    "busbw_gb_per_s": "GB/s",
}
# Labels as text, since a hand-written baseline may quote a number.
_LabelSet = frozenset[tuple[str, str]]


def describe_measurement(name: str, labels: Labels) -> str:
    """What was measured and where, such as `read_latency on n2`."""
    title = title_of(name, labels)
    place = place_of(labels)
    return f"{title} on {place}" if place else title


@dataclass(frozen=True)
class MetricJudge:
    """Holds one configuration against one reference."""

    current: Configuration
    reference: Reference
    threshold: float

    def throughput(self) -> list[MetricVerdict]:
        """The first throughput metric that both sides have, and the bus bandwidth if both do."""
        verdicts = [verdict for metric in THROUGHPUT if (verdict := self._metric(metric))][:1]
        if bus_bandwidth := self._metric("busbw_gb_per_s"):
            verdicts.append(bus_bandwidth)
        return verdicts

    def measurements(self) -> tuple[list[MetricVerdict], list[str]]:
        """A verdict for each measurement with a reference, and the titles of those with none."""
        index = _ReferenceIndex(self.reference)
        verdicts = []
        not_judged = []
        for series in self.current.measurements:
            references = [found for found in index.matching(series) if found.judged]
            verdicts += [self._measurement(series, found) for found in references]
            if series.judged and not references:
                not_judged.append(describe_measurement(series.name, series.labels))
        for missing in index.not_measured(self.current):
            name = describe_measurement(missing.name, missing.labels)
            verdict = MetricVerdict(
                verdict="inconclusive",
                reason=f"the runs did not measure {name}",
                metric=missing.name,
                labels=missing.labels,
                unit=missing.unit,
                better=missing.better,
                baseline=missing.mean,
            )
            verdicts.append(verdict)
        return verdicts, not_judged

    def _metric(self, metric: Metric) -> MetricVerdict | None:
        statistic = self.current.statistic(metric)
        figure = self.reference.figure(metric)
        if statistic is None or figure is None:
            return None
        better: Better = "lower" if metric == "step_time_s" else "higher"
        verdict = self._by_interval(
            _estimate(statistic, better, self.current.step_spread, self.current.timed_steps),
            _estimate(figure, better, self.reference.step_spread, self.reference.timed_steps),
            statistic.n,
        )
        return replace(
            verdict,
            metric=metric,
            unit=_UNITS[metric],
            better=better,
            baseline=figure.mean,
            current=statistic.mean,
        )

    def _measurement(self, series: Series, reference: MeasurementReference) -> MetricVerdict:
        if reference.unit not in (None, series.unit):
            reason = f"it is in {series.unit}, and the baseline's is in {reference.unit}"
            verdict = MetricVerdict(verdict="inconclusive", reason=reason)
        elif reference.better not in (None, series.better):
            reason = f"{series.better} is better, but the baseline says {reference.better}"
            verdict = MetricVerdict(verdict="inconclusive", reason=reason)
        elif series.mean <= 0 or reference.mean <= 0:
            verdict = _by_difference(series, reference)
        else:
            now = _estimate(series, series.better)
            before = _estimate(reference, series.better)
            verdict = self._by_interval(now, before, series.n)
            if series.stdev is None and reference.stdev is None:
                verdict = replace(verdict, interval=None)  # nothing tells how much it varies
        name = describe_measurement(series.name, series.labels)
        return replace(
            verdict,
            reason=f"{name}: {verdict.reason}" if verdict.reason else None,
            metric=series.name,
            labels=series.labels,
            unit=series.unit,
            better=series.better,
            baseline=reference.mean,
            current=series.mean,
        )

    def _by_interval(self, now: Estimate, before: Estimate, run_count: int) -> MetricVerdict:
        ratio = now.mean / before.mean
        if set(self.current.run_ids) == set(self.reference.run_ids):
            # The same runs on both sides, so no difference between them is chance.
            if math.isclose(ratio, 1):
                ratio = 1.0
            low = high = ratio
        else:
            low, high = ratio_interval(now, before)
        passed = MetricVerdict(verdict="pass", ratio=ratio, interval=(low, high))
        if low >= self.threshold:
            return passed
        if high < self.threshold:
            reason = f"{ratio:.1%} of the baseline, below the threshold of {self.threshold:.1%}"
            return replace(passed, verdict="fail", reason=reason)
        needed = repeats_needed(now, before, self.threshold)
        if needed is None:
            reason = "too close to the threshold for any practical number of repeats"
        else:
            needed = max(needed, run_count + 1)
            reason = f"the interval spans the threshold; run about {needed} repeats on each side"
        return replace(passed, verdict="inconclusive", reason=reason, repeats_needed=needed)


class _ReferenceIndex:
    """Finds the references of a measurement among those of thousands of devices."""

    def __init__(self, reference: Reference) -> None:
        self._is_hand_written = reference.is_hand_written
        self._all = reference.measurements
        self._by_labels: dict[tuple[str, _LabelSet], list[MeasurementReference]] = {}
        # For each name, the sets of labels that its references give.
        self._label_names: dict[str, set[frozenset[str]]] = {}
        by_title: dict[str, list[MeasurementReference]] = {}
        for item in self._all:
            self._by_labels.setdefault((item.name, _as_set(item.labels)), []).append(item)
            self._label_names.setdefault(item.name, set()).add(frozenset(item.labels))
            by_title.setdefault(title_of(item.name, item.labels), []).append(item)
        self._medians = {title: _median(items) for title, items in by_title.items()}

    def matching(self, series: Series) -> list[MeasurementReference]:
        """The references that name most of its labels. A new place gets the baseline's median."""
        found = list(self._covering(series))
        if found:
            most = max(len(item.labels) for item in found)
            return [item for item in found if len(item.labels) == most]
        median = self._medians.get(title_of(series.name, series.labels))
        return [median] if median and not self._is_hand_written else []

    def not_measured(self, current: Configuration) -> Iterator[MeasurementReference]:
        """The references that these runs should have had a value for, and have not."""
        covered = {id(item) for series in current.measurements for item in self._covering(series)}
        titles = {title_of(series.name, series.labels) for series in current.measurements}
        nodes = set(current.nodes)
        for item in self._all:
            if id(item) in covered or not item.judged:
                continue
            title = title_of(item.name, item.labels)
            if self._is_hand_written:
                yield item
            elif title not in titles:
                titles.add(title)  # once is enough, not once for each node
                yield item
            # A later job may well land on other nodes, or pair them otherwise.
            elif item.labels.get("node") in nodes and "peer" not in item.labels:
                yield item

    def _covering(self, series: Series) -> Iterator[MeasurementReference]:
        for names in self._label_names.get(series.name, ()):
            if names <= series.labels.keys():
                labels = _as_set({name: series.labels[name] for name in names})
                yield from self._by_labels.get((series.name, labels), ())


def _as_set(labels: Labels) -> _LabelSet:
    return frozenset((name, str(value)) for name, value in labels.items())


def _median(references: Sequence[MeasurementReference]) -> MeasurementReference:
    """Of two in the middle, the better one, so that a slow node does not set the standard."""
    best_first = sorted(references, key=lambda item: item.mean)
    if references[0].better == "higher":
        best_first.reverse()
    return best_first[(len(best_first) - 1) // 2]


def _estimate(
    figure: Statistic | Figure, better: Better, step_spread: float | None = None, steps: int = 0
) -> Estimate:
    """The figure as a speed, so that more is better."""
    speed = 1 / figure.mean if better == "lower" else figure.mean
    if figure.n > 1 and figure.stdev is not None:
        return Estimate(speed, figure.stdev / figure.mean, figure.n)
    return Estimate(speed, step_spread or 0, max(steps, 2))


def _by_difference(series: Series, reference: MeasurementReference) -> MetricVerdict:
    """A value of zero or below, such as a count of errors, has no ratio. It must be no worse."""
    if series.better == "lower":
        is_worse = series.mean > reference.mean
    else:
        is_worse = series.mean < reference.mean
    if is_worse:
        reason = f"{series.mean:.4g} is worse than the baseline's {reference.mean:.4g}"
        return MetricVerdict(verdict="fail", reason=reason)
    return MetricVerdict(verdict="pass")
