"""Comparing each of a configuration's values with its reference, by a 95% confidence interval."""

import itertools
import math
import statistics
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llmb_run.contract.errors import suggest
from llmb_run.contract.records.measurement import Better, Measurement
from llmb_run.contract.records.result import Result
from llmb_run.gate.baseline import MeasurementReference, Reference, ReferenceValue
from llmb_run.gate.references import indexes_of
from llmb_run.report.measurements import COARSE, OPTIONAL, measurements_of
from llmb_run.report.metrics import as_speed, describe_measurement, metrics_of
from llmb_run.report.model import Configuration, MetricVerdict, Series, Statistic
from llmb_run.report.statistics import (
    ASSUMED_NOISE,
    MIN_NOISE,
    Estimate,
    ratio_interval,
    repeats_needed,
    statistic_of,
)

# A run agrees with the latest batch if it is within this share of the batch's mean.
_AGREEMENT = 3 * ASSUMED_NOISE
# A coarse time fails only if its speed falls below this share of the baseline's.
_COARSE_THRESHOLD = 0.5


@dataclass(frozen=True)
class MetricJudge:
    """Compares one configuration with one reference."""

    current: Configuration
    reference: Reference
    threshold: float
    # The results behind `current`, the newest first, and then earlier ones since the baseline.
    history: Sequence[Result] = ()

    def metrics(self) -> list[MetricVerdict]:
        """Return a verdict for each of the reference's named metrics that is to be judged."""
        measured = self.current.metrics
        verdicts = []
        for expected in self.reference.judged_metrics(self.current.device):
            series = measured.get(expected.name)
            if series is None:
                verdicts.append(_not_measured(expected, f"the runs have no {expected.name}"))
                continue
            verdict = self._judge(series, expected, is_named=True)
            missing = len(self.current.run_ids) - series.n
            if missing and verdict.verdict == "pass" and verdict.ratio and not self._has_same_runs:
                reason = f"{missing} of the runs have no {series.name}"
                verdict = replace(verdict, verdict="inconclusive", reason=reason)
            verdicts.append(verdict)
        return verdicts

    def measurements(self) -> tuple[list[MetricVerdict], list[str]]:
        """Return a verdict for each measurement with a reference, and the names of the others."""
        indexes = indexes_of(self.reference)
        verdicts = []
        not_judged = []
        for series in self.current.measurements:
            references = [
                found for index in indexes for found in index.matching(series) if found.judged
            ]
            name = describe_measurement(series.name, series.labels)
            for expected in references:
                verdict = self._judge(series, expected, is_named=False)
                reason = f"{name}: {verdict.reason}" if verdict.reason else None
                verdicts.append(replace(verdict, reason=reason))
            if series.judged and not references:
                not_judged.append(name)
        names = {series.name for series in self.current.measurements}
        for index in indexes:
            for expected in index.not_measured(self.current):
                if self._is_optional(expected):
                    continue
                name = describe_measurement(expected.name, expected.labels)
                reason = f"the latest run did not measure {name}"
                if expected.name not in names and (hint := suggest(expected.name, names)):
                    reason += f".{hint}"
                verdicts.append(_not_measured(expected, reason))
        return verdicts, not_judged

    def warnings(self) -> list[str]:
        """Return a warning if the runs lack measurements that they need not have."""
        measured = {series.key for series in self.current.measurements if series.in_latest_run}
        names = [
            describe_measurement(item.name, item.labels)
            for item in self.reference.measurements
            if item.judged and item.in_latest_run and self._is_optional(item)
            if (item.name, item.unit, item.better, frozenset(item.labels.items())) not in measured
        ]
        if not names:
            return []
        return [
            f"Not judged in {self.current.label}, since its latest run did not measure it: "
            f"{', '.join(names)}. `llmb-run submit --baseline` saves as the baseline did."
        ]

    def _is_optional(self, reference: MeasurementReference) -> bool:
        return reference.name in OPTIONAL and not self._is_hand_written(reference)

    def _is_hand_written(self, reference: MeasurementReference) -> bool:
        return self.reference.is_hand_written or self.reference.is_edited(reference)

    def _judge(
        self, series: Series, reference: MeasurementReference, is_named: bool
    ) -> MetricVerdict:
        if not _is_same_unit(reference.unit, series.unit):
            reason = f"it is in {series.unit}, and the baseline's is in {reference.unit}"
            verdict = MetricVerdict(verdict="inconclusive", reason=reason)
        elif reference.better not in (None, series.better):
            reason = f"{series.better} is better, but the baseline says {reference.better}"
            verdict = MetricVerdict(verdict="inconclusive", reason=reason)
        elif series.name in COARSE and series.unit == "s" and not self._is_hand_written(reference):
            verdict = _by_margin(series.mean, reference.mean, COARSE[series.name], self.threshold)
        elif series.mean <= 0 or reference.mean <= 0:
            verdict = _by_difference(series.mean, reference.mean, series.better)
        else:
            # A named metric is computed from the steps, so uneven steps make it less certain.
            now = _estimate(series, series.better, _error_of_steps(self.current) if is_named else 0)
            before = _estimate(
                reference, series.better, _error_of_steps(self.reference) if is_named else 0
            )
            verdict = self._by_interval(now, before, series, is_named)
        return replace(
            verdict,
            metric=series.name,
            labels=series.labels,
            unit=series.unit,
            better=series.better,
            baseline=reference.mean,
            current=series.mean,
        )

    def _by_interval(
        self, now: Estimate, before: Estimate, series: Series, is_named: bool
    ) -> MetricVerdict:
        ratio = now.mean / before.mean
        if self._has_same_runs:
            # Both sides are the same runs, so there is no noise, and the ratio alone decides.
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

        history = self._metric_history if is_named else self._measured_history
        values = (measured.get(series.key) for measured in history)
        if agreeing := _agreeing(values, now.count):
            # The interval must contain both the latest batch's ratio and the pooled ratio.
            pooled = _estimate(statistic_of(agreeing), series.better)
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
        return [_by_key(measurements_of(result)) for result in self.history]

    @cached_property
    def _metric_history(self) -> list[dict[Hashable, float]]:
        return [_by_key(metrics_of(result).values()) for result in self.history]


def _by_key(measurements: Iterable[Measurement]) -> dict[Hashable, float]:
    return {item.key: item.value for item in measurements}


def _estimate(
    value: Statistic | ReferenceValue, better: Better, error_of_steps: float = 0
) -> Estimate:
    """Return a value and its spread on a scale where higher is better."""
    speed = as_speed(value.mean, better)
    if isinstance(value, ReferenceValue) and value.is_exact:
        return Estimate(speed, 0, 1, is_measured=False)
    if value.stdev is None:
        spread = math.hypot(ASSUMED_NOISE, error_of_steps)
        return Estimate(speed, spread, value.n, is_measured=False)
    spread = max(value.stdev / value.mean, MIN_NOISE)
    return Estimate(speed, spread, value.n, is_measured=value.n > 1)


def _error_of_steps(side: Configuration | Reference) -> float:
    """Return the standard error of a run's mean step time, relative to that mean."""
    return (side.step_spread or 0) / math.sqrt(max(side.timed_steps, 1))


def _as_noisy_as(side: Estimate, other: Estimate) -> Estimate:
    """Assume that a single run varies at least as much as the other side's repeats do."""
    if side.spread and not side.is_measured and other.is_measured:
        return replace(side, spread=max(side.spread, other.spread))
    return side


def _agreeing(newest_first: Iterable[float | None], latest_count: int) -> list[float]:
    """Return the latest batch's values and earlier ones, back to the first that disagrees.

    The list is empty if no earlier value agrees.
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
    """Whether the units match. All lower or all upper case is accepted, but Gb/s is not GB/s."""
    return written in (None, measured, measured.lower(), measured.upper())


def _not_measured(missing: MeasurementReference, reason: str) -> MetricVerdict:
    return MetricVerdict(
        verdict="inconclusive",
        reason=reason,
        metric=missing.name,
        labels=missing.labels,
        unit=missing.unit,
        better=missing.better,
        baseline=missing.mean,
    )


def _by_margin(now_s: float, before_s: float, margin_s: float, threshold: float) -> MetricVerdict:
    """Judge a time that is too noisy for an interval. It fails only if it is far longer."""
    limit_s = max(before_s / min(threshold, _COARSE_THRESHOLD), before_s + margin_s)
    ratio = before_s / now_s if min(now_s, before_s) > 0 else None
    if now_s <= limit_s:
        return MetricVerdict(verdict="pass", ratio=ratio)
    reason = f"{now_s:.3g} s against the baseline's {before_s:.3g} s; the limit is {limit_s:.3g} s"
    return MetricVerdict(verdict="fail", reason=reason, ratio=ratio)


def _by_difference(now: float, before: float, better: Better) -> MetricVerdict:
    """Judge a value that has no ratio, such as zero errors. It fails if it is worse at all."""
    is_worse = now > before if better == "lower" else now < before
    # A mean of equal values may differ from them in its last digit.
    if is_worse and not math.isclose(now, before):
        reason = f"{now:.4g} is worse than the baseline's {before:.4g}"
        return MetricVerdict(verdict="fail", reason=reason)
    return MetricVerdict(verdict="pass")
