"""A small summary of each run, so that thousands of them fit in memory and in the cache."""

import statistics
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import Better, Measurement, title_of
from llmb_run.contract.records.result import Result, StepBreakdown
from llmb_run.report.key import ConfigurationKey, result_kind, setup_of
from llmb_run.report.measurements import measurements_of
from llmb_run.report.metrics import metrics_of
from llmb_run.report.model import Setup
from llmb_run.report.node_speeds import slowest_ranks
from llmb_run.runs.run import Run
from llmb_run.watch.history.model import RunOutcome

# How many recent setups a run is compared with before its own is computed.
_MAX_REMEMBERED = 64


@dataclass(frozen=True, eq=False)
class Conditions:
    """What a run was asked to do, and what it ran on. Identical runs share one object."""

    setup: Setup
    # The FLOPs convention and the stand-ins, which only a valid result shows.
    kind: dict[str, str] | None
    # Includes the device's name.
    versions: dict[str, str]
    environment: dict[str, str]

    @cached_property
    def key(self) -> ConfigurationKey:
        return ConfigurationKey.of(self.setup)


@dataclass(frozen=True)
class Measured:
    """One measurement of a run, over all the places where it was made."""

    name: str
    title: str
    unit: str
    better: Better
    judged: bool
    median: float
    by_node: dict[str, float]


@dataclass(frozen=True)
class RunSummary:
    """The values that are specific to one run. Only a valid run has metrics."""

    run_id: str
    job_id: str | None
    batch: str | None
    tag: str | None
    submitted_at: float
    state: str
    outcome: RunOutcome
    reason: str | None
    nodes: list[str]
    metrics: dict[str, float]
    step_breakdown_s: StepBreakdown | None
    measured: list[Measured]
    # The speed of each node's slowest rank, relative to the job's healthy ranks.
    rank_speeds: dict[str, float]
    # The nodes that its findings blame, by check.
    flagged: dict[str, list[str]]


@dataclass(frozen=True, eq=False)
class RunSample:
    """One run, as a history sees it."""

    conditions: Conditions
    run: RunSummary


# Runs by night, in order of time.
Nightly = dict[str, list[RunSample]]


def has_ratios(value: float) -> bool:
    """Whether a value is positive and of a size that can be used in a ratio."""
    return 1e-30 < value < 1e30


class Sampler:
    """Makes samples from runs. Samples with equal conditions share one object for them."""

    def __init__(self, known: Iterable[Conditions] = ()) -> None:
        self._conditions = {repr(conditions): conditions for conditions in known}
        self._latest: deque[tuple[object, Conditions]] = deque(maxlen=_MAX_REMEMBERED)

    def sample(self, run: Run) -> RunSample:
        fault = run.fault
        valid = None if fault else run.result
        return RunSample(self._conditions_of(run, valid), _summary(run, fault, valid))

    def _conditions_of(self, run: Run, valid: Result | None) -> Conditions:
        record = run.record
        kind = None
        versions: dict[str, str] = {}
        environment: dict[str, str] = {}
        if valid:
            kind = result_kind(valid)
            versions = ({"device": valid.device} if valid.device else {}) | valid.versions
            environment = dict(valid.environment)
            environment.pop("MASTER_ADDR", None)  # it differs from job to job, and changes nothing
        # Computing a setup is slow, and most runs repeat an earlier one's.
        asked = (record.params, record.incidental_params, record.overrides, record.env)
        given = (record.gpu_type, record.proxy, record.resources, kind, versions, environment)
        source = (run.identity, asked, given)
        for known, conditions in self._latest:
            if known == source:
                return conditions
        conditions = Conditions(setup_of([run]), kind, versions, environment)
        conditions = self._conditions.setdefault(repr(conditions), conditions)
        self._latest.appendleft((source, conditions))
        return conditions


def _summary(run: Run, fault: str | None, valid: Result | None) -> RunSummary:
    record = run.record
    flagged: dict[str, list[str]] = {}
    for finding in run.result.findings if run.result else []:
        if finding.nodes_to_exclude:
            flagged.setdefault(finding.check, []).extend(finding.nodes_to_exclude)
    return RunSummary(
        run_id=record.id,
        job_id=record.job_id,
        batch=record.batch,
        tag=record.tag,
        submitted_at=record.submitted_at,
        state=run.status.state,
        outcome="valid" if valid else _outcome_without_result(run),
        reason=fault,
        nodes=run.result.nodes if run.result else [],
        metrics={name: item.value for name, item in metrics_of(valid).items()} if valid else {},
        step_breakdown_s=valid.step_breakdown_s if valid else None,
        measured=_measured(measurements_of(valid)) if valid else [],
        rank_speeds=_rank_speeds(valid) if valid else {},
        flagged=flagged,
    )


def _outcome_without_result(run: Run) -> RunOutcome:
    if run.failed:
        return "failed"
    return "unread" if run.status.ended else "unfinished"


def _rank_speeds(result: Result) -> dict[str, float]:
    speeds = {node: speed for node, speed in slowest_ranks(result).items() if has_ratios(speed)}
    return speeds if len(speeds) > 1 else {}


def _measured(measurements: list[Measurement]) -> list[Measured]:
    groups = grouped(
        measurements, lambda item: (title_of(item.name, item.labels), item.unit, item.better)
    )
    return [
        Measured(
            name=group[0].name,
            title=title_of(group[0].name, group[0].labels),
            unit=group[0].unit,
            better=group[0].better,
            judged=group[0].judged,
            median=statistics.median(item.value for item in group),
            by_node=_by_node(group),
        )
        for group in groups
    ]


def _by_node(group: list[Measurement]) -> dict[str, float]:
    """Return each node's value: that of its worst device, or of its best pair.

    The best pair is used because the other end may be what makes a pair slow.
    """
    values: dict[str, list[float]] = {}
    for item in group:
        for label in ("node", "peer"):
            if label in item.labels:
                values.setdefault(str(item.labels[label]), []).append(item.value)
    best, worst = (max, min) if group[0].better == "higher" else (min, max)
    choose = best if "peer" in group[0].labels else worst
    return {node: choose(of_node) for node, of_node in values.items()}


def nights_of(samples: Sequence[RunSample]) -> dict[RunSample, str]:
    """Return each run's local date. If runs cluster around midnight, nights run noon to noon."""
    times = [datetime.fromtimestamp(sample.run.submitted_at) for sample in samples]
    hours = Counter(time.hour for time in times)
    before_midnight = hours[22] + hours[23]
    after_midnight = hours[0] + hours[1]
    around_noon = sum(hours[hour] for hour in range(10, 14))
    # A few late manual runs must not move the dates of a job that starts after midnight.
    if min(before_midnight, after_midnight) > max(around_noon, len(times) / 10):
        times = [time - timedelta(hours=12) for time in times]
    return {sample: time.date().isoformat() for sample, time in zip(samples, times, strict=True)}


def by_night(samples: Sequence[RunSample], nights: dict[RunSample, str]) -> Nightly:
    """Group runs by night. They must be in order of time."""
    nightly: Nightly = {}
    for sample in samples:
        nightly.setdefault(nights[sample], []).append(sample)
    return nightly
