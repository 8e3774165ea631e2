"""Judging one configuration's throughput and measurements against a reference."""

import itertools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llmb_run.contract.errors import suggest
from llmb_run.contract.records.measurement import Better, Labels, place_of, title_of
from llmb_run.contract.records.result import Result
from llmb_run.gate.baseline import MeasurementReference, Reference, ReferenceValue
from llmb_run.gate.references import indexes_of
from llmb_run.report.build import value_of
from llmb_run.report.model import Configuration, Metric, MetricVerdict, Series, Statistic
from llmb_run.report.statistics import (
    ASSUMED_NOISE,
    MIN_NOISE,
    Estimate,
    ratio_interval,
    repeats_needed,
    statistic_of,
)

# Runs agree with the latest batch while they lie within this share of its mean.
_AGREEMENT = 3 * ASSUMED_NOISE
_UNITS: dict[Metric, str] = {
    "tokens_per_s": "tokens/s",
    "tflops_per_device": "TFLOPS",
    "samples_per_s": "samples/s",
    "step_time_s": "s",
    "mfu": "of the peak",
    "peak_memory_gb": "GB",
    "busbw_gb_per_s": "GB/s",
}
_LOWER_IS_BETTER = ("step_time_s", "peak_memory_gb")
# Gives one figure's value in each run, the newest first. None where a run lacks it.
_Values = Callable[[], Iterable[float | None]]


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
    # The results behind `current`, the newest first, and then earlier ones since the baseline.
    history: Sequence[Result] = ()

    def metrics(self) -> list[MetricVerdict]:
        """A verdict for each of the reference's figures that is not a measurement."""
        figures = self.reference.judged_metrics(self.current.device)
        return [self._metric(metric, figure) for metric, figure in figures.items()]

    def measurements(self) -> tuple[list[MetricVerdict], list[str]]:
        """A verdict for each measurement with a reference, and the titles of those with none."""
        indexes = indexes_of(self.reference)
        verdicts = []
        not_judged = []
        for series in self.current.measurements:
            references = [
                found for index in indexes for found in index.matching(series) if found.judged
            ]
            verdicts += [self._measurement(series, found) for found in references]
            if series.judged and not references:
                not_judged.append(describe_measurement(series.name, series.labels))
        names = {series.name for series in self.current.measurements}
        for index in indexes:
            verdicts += [_not_measured(item, names) for item in index.not_measured(self.current)]
        return verdicts, not_judged

    def _metric(self, metric: Metric, figure: ReferenceValue) -> MetricVerdict:
        statistic = self.current.statistic(metric)
        better: Better = "lower" if metric in _LOWER_IS_BETTER else "higher"
        if statistic is None:
            verdict = MetricVerdict(verdict="inconclusive", reason=f"the runs have no {metric}")
        elif statistic.mean <= 0 or figure.mean <= 0:
            verdict = _by_difference(statistic.mean, figure.mean, better)
        else:
            now = _estimate(statistic, better, _error_of_steps(self.current))
            before = _estimate(figure, better, _error_of_steps(self.reference))
            verdict = self._by_interval(
                now, before, better, lambda: (value_of(result, metric) for result in self.history)
            )
            lacking = len(self.current.run_ids) - statistic.n
            if lacking and verdict.verdict == "pass" and not self._has_same_runs:
                reason = f"{lacking} of the runs have no {metric}"
                verdict = replace(verdict, verdict="inconclusive", reason=reason)
        return replace(
            verdict,
            metric=metric,
            unit=_UNITS[metric],
            better=better,
            baseline=figure.mean,
            current=statistic.mean if statistic else None,
        )

    def _measurement(self, series: Series, reference: MeasurementReference) -> MetricVerdict:
        if not _is_same_unit(reference.unit, series.unit):
            reason = f"it is in {series.unit}, and the baseline's is in {reference.unit}"
            verdict = MetricVerdict(verdict="inconclusive", reason=reason)
        elif reference.better not in (None, series.better):
            reason = f"{series.better} is better, but the baseline says {reference.better}"
            verdict = MetricVerdict(verdict="inconclusive", reason=reason)
        elif series.mean <= 0 or reference.mean <= 0:
            verdict = _by_difference(series.mean, reference.mean, series.better)
        else:
            verdict = self._by_interval(
                _estimate(series, series.better),
                _estimate(reference, series.better),
                series.better,
                lambda: (values.get(series.key) for values in self._measured_history),
            )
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

    def _by_interval(
        self, now: Estimate, before: Estimate, better: Better, values: _Values
    ) -> MetricVerdict:
        ratio = now.mean / before.mean
        if self._has_same_runs:
            # No difference between the sides is chance, so the ratio alone decides.
            if math.isclose(ratio, 1):
                ratio = 1.0
            interval = (ratio / (1 + MIN_NOISE), ratio * (1 + MIN_NOISE))
            return replace(self._decided(ratio, ratio, ratio), interval=interval)

        now = _as_noisy_as(now, before)
        before = _as_noisy_as(before, now)
        low, high = ratio_interval(now, before)
        verdict = self._decided(ratio, low, high)
        if verdict.verdict != "inconclusive":
            return verdict

        if agreeing := _agreeing(values(), now.count):
            # The interval must hold the latest batch's ratio as well as that of all these runs.
            pooled = _estimate(statistic_of(agreeing), better)
            pooled_low, pooled_high = ratio_interval(pooled, before)
            shift = now.mean / pooled.mean
            low = max(low, pooled_low * min(shift, 1))
            high = min(high, pooled_high * max(shift, 1))
            verdict = self._decided(ratio, low, high)
            verdict = replace(verdict, earlier_runs=len(agreeing) - now.count)
            if verdict.verdict != "inconclusive":
                return verdict

        needed = repeats_needed(now, before, self.threshold)
        if needed is None:
            reason = "too close to the threshold for any practical number of repeats"
        else:
            needed = max(needed, now.count + 1)
            reason = f"the interval spans the threshold; run about {needed} repeats on each side"
        return replace(verdict, reason=reason, repeats_needed=needed)

    def _decided(self, ratio: float, low: float, high: float) -> MetricVerdict:
        verdict = MetricVerdict(verdict="inconclusive", ratio=ratio, interval=(low, high))
        if low >= self.threshold:
            return replace(verdict, verdict="pass")
        if high < self.threshold:
            reason = f"{ratio:.1%} of the baseline, below the threshold of {self.threshold:.1%}"
            return replace(verdict, verdict="fail", reason=reason)
        return verdict

    @cached_property
    def _has_same_runs(self) -> bool:
        return set(self.current.run_ids) == set(self.reference.run_ids)

    @cached_property
    def _measured_history(self) -> list[dict[Hashable, float]]:
        return [{item.key: item.value for item in result.measurements} for result in self.history]


def _estimate(
    figure: Statistic | ReferenceValue, better: Better, error_of_steps: float = 0
) -> Estimate:
    """The figure as a speed, so that more is better."""
    speed = 1 / figure.mean if better == "lower" else figure.mean
    if isinstance(figure, ReferenceValue) and figure.is_exact:
        return Estimate(speed, 0, 1, is_measured=False)
    if figure.stdev is None:
        spread = math.hypot(ASSUMED_NOISE, error_of_steps)
        return Estimate(speed, spread, figure.n, is_measured=False)
    spread = max(figure.stdev / figure.mean, MIN_NOISE)
    return Estimate(speed, spread, figure.n, is_measured=figure.n > 1)


def _error_of_steps(side: Configuration | Reference) -> float:
    """How far uneven steps leave one run's mean in doubt, as a share of it."""
    return (side.step_spread or 0) / math.sqrt(max(side.timed_steps, 1))


def _as_noisy_as(side: Estimate, other: Estimate) -> Estimate:
    """A single run is taken to vary at least as much as the other side's repeats do."""
    if side.spread and not side.is_measured and other.is_measured:
        return replace(side, spread=max(side.spread, other.spread))
    return side


def _agreeing(newest_first: Iterable[float | None], latest_count: int) -> list[float]:
    """The latest batch's values and the earlier ones, back to the first that disagrees.

    Empty if that adds none.
    """
    values = (value for value in newest_first if value is not None)
    latest = list(itertools.islice(values, latest_count))
    if not latest:
        return []
    mean = statistics.fmean(latest)
    agreeing = list(
        itertools.takewhile(
            lambda value: abs(value - mean) <= _AGREEMENT * mean, itertools.chain(latest, values)
        )
    )
    return agreeing if len(agreeing) > latest_count else []


def _is_same_unit(written: str | None, measured: str) -> bool:
    """Case does not matter, unless it was chosen: Gb/s is not GB/s."""
    return written in (None, measured, measured.lower(), measured.upper())


def _not_measured(missing: MeasurementReference, measured_names: set[str]) -> MetricVerdict:
    reason = f"the latest run did not measure {describe_measurement(missing.name, missing.labels)}"
    if missing.name not in measured_names and (hint := suggest(missing.name, measured_names)):
        reason += f".{hint}"
    return MetricVerdict(
        verdict="inconclusive",
        reason=reason,
        metric=missing.name,
        labels=missing.labels,
        unit=missing.unit,
        better=missing.better,
        baseline=missing.mean,
    )


def _by_difference(now: float, before: float, better: Better) -> MetricVerdict:
    """A value of zero or below, such as a count of errors, has no ratio. It must be no worse."""
    is_worse = now > before if better == "lower" else now < before
    # A mean of equal values may differ from them in its last digit.
    if is_worse and not math.isclose(now, before):
        reason = f"{now:.4g} is worse than the baseline's {before:.4g}"
        return MetricVerdict(verdict="fail", reason=reason)
    return MetricVerdict(verdict="pass")
