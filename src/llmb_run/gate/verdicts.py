"""Building a verdict, downgrading it, and saying what has changed since the baseline."""

import math
from collections.abc import Sequence
from dataclasses import replace

from llmb_run.contract.records.result import Result, StepBreakdown
from llmb_run.contract.text import first_few
from llmb_run.gate.baseline import Reference
from llmb_run.gate.metrics import MetricJudge
from llmb_run.report.model import (
    Configuration,
    MetricVerdict,
    Outcome,
    RunRequest,
    Verdict,
    fields_of,
)
from llmb_run.runs.run import Run

_WORST_FIRST: tuple[Outcome, ...] = ("fail", "inconclusive", "pass")
# A part of the step is reported if its growth exceeds both this share of the baseline's step time
# and this share of the largest growth of any part.
_MIN_GROWTH = 0.01
_MIN_SHARE_OF_LARGEST = 0.25


def rank(verdict: MetricVerdict) -> int:
    """Return a sort key that puts the worst verdict first."""
    return _WORST_FIRST.index(verdict.verdict)


def blank(subject: RunRequest, outcome: Outcome = "pass", reason: str | None = None) -> Verdict:
    """Return a verdict with no measured values."""
    return Verdict(**fields_of(subject, RunRequest), verdict=outcome, reason=reason)


def by_metrics(
    configuration: Configuration,
    reference: Reference,
    threshold: float,
    history: Sequence[Result] = (),
) -> Verdict:
    """Return the verdict of a configuration's worst metric. See `MetricJudge` for `history`."""
    judge = MetricJudge(configuration, reference, threshold, history)
    measurements, not_judged = judge.measurements()
    measurements.sort(key=lambda verdict: verdict.ratio or math.inf)
    metrics = [*judge.metrics(), *measurements]
    reason = "the runs have none of the baseline's metrics"
    worst = min(metrics, key=rank, default=MetricVerdict(verdict="inconclusive", reason=reason))
    return replace(
        blank(configuration),
        **vars(worst),
        changes=_changes(reference, configuration),
        job_ids=configuration.job_ids,
        metrics=metrics,
        not_judged=not_judged,
        warnings=judge.warnings(),
    )


def downgrade(verdict: Verdict, outcome: Outcome, reason: str) -> Verdict:
    """Add a reason, and apply its outcome if that is worse. The worst reason comes first."""
    if _WORST_FIRST.index(outcome) < rank(verdict):
        reasons = [reason, verdict.reason]
    else:
        reasons = [verdict.reason, reason]
        outcome = verdict.verdict
    return replace(verdict, verdict=outcome, reason="; ".join(filter(None, reasons)))


def with_step_growth(verdict: Verdict, now: StepBreakdown | None, reference: Reference) -> Verdict:
    """Unless the verdict is a pass, add which parts of the step have grown since the baseline."""
    before = reference.step_breakdown_s
    if verdict.verdict == "pass" or verdict.step_growth_s or not now or not before:
        return verdict
    growth = {part: seconds - before.get(part, 0) for part, seconds in vars(now).items()}
    floor = max(_MIN_GROWTH * sum(before.values()), _MIN_SHARE_OF_LARGEST * max(growth.values()))
    grown = sorted((part for part in growth if growth[part] > floor), key=lambda p: -growth[p])
    if not grown:
        return verdict
    texts = [
        f"{part} grew from {before.get(part, 0):.3g} to {vars(now)[part]:.3g} s" for part in grown
    ]
    verdict = replace(verdict, step_growth_s={part: growth[part] for part in grown})
    return downgrade(verdict, verdict.verdict, f"in each step, {' and '.join(texts)}")


def named_jobs(runs: Sequence[Run]) -> str:
    return f"job {first_few([str(run.record.job_id) for run in runs])}"


def _changes(reference: Reference, configuration: Configuration) -> list[str]:
    """Return how the device, versions, variables and resources differ from the baseline's."""
    before = _system(reference)
    now = _system(configuration)
    if reference.is_hand_written:
        before = {name: value for name, value in before.items() if value is not None}
        now = {name: now[name] for name in before.keys() & now.keys()}
    elif reference.resources is not None and configuration.resources is not None:
        before |= reference.resources
        now |= configuration.resources
    return [
        f"{name}: {before.get(name, 'unset')} -> {now.get(name, 'unset')}"
        for name in sorted({*before, *now})
        if before.get(name) != now.get(name)
    ]


def _system(side: Configuration | Reference) -> dict[str, object]:
    return {"device": side.device, **side.versions, **side.environment}
