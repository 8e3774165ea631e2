"""Judging one configuration's throughput and measurements against a reference."""

import math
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
from llmb_run.results.references import ReferenceIndex

_UNITS: dict[Metric, str] = {
    "tokens_per_s": "tokens/s",
    "tflops_per_device": "TFLOPS",
    "samples_per_s": "samples/s",
    "step_time_s": "s",
    "busbw_gb_per_s": "GB/s",
}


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
        index = ReferenceIndex(self.reference)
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
                reason=f"the latest run did not measure {name}",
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
    # A mean of equal values may differ from them in its last digit.
    if is_worse and not math.isclose(series.mean, reference.mean):
        reason = f"{series.mean:.4g} is worse than the baseline's {reference.mean:.4g}"
        return MetricVerdict(verdict="fail", reason=reason)
    return MetricVerdict(verdict="pass")
