"""Making one configuration's verdict, and adding to it what stands in the way of a pass."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llmb_run.contract.records.result import Result, StepBreakdown
from llmb_run.gate.baseline import Reference
from llmb_run.gate.metrics import MetricJudge
from llmb_run.report.model import (
    Configuration,
    MetricVerdict,
    Outcome,
    RunRequest,
    Setup,
    Verdict,
)
from llmb_run.runs.record import Record
from llmb_run.runs.run import Run

_WORST_FIRST: tuple[Outcome, ...] = ("fail", "inconclusive", "pass")
_MAX_NAMED = 8
# A part of the step is named if it has grown by these shares of the baseline's step, and of the
# growth of the part that grew most.
_MIN_GROWTH = 0.01
_MIN_SHARE_OF_LARGEST = 0.25


@dataclass(frozen=True)
class Judged:
    """A verdict, with what it is about."""

    subject: Setup
    verdict: Verdict
    # The newest run since the baseline that it rests on. None if there is none.
    newest: Record | None = None

    @property
    def order(self) -> float:
        return self.newest.order if self.newest else -math.inf


def rank(verdict: MetricVerdict) -> int:
    """Lower for a worse outcome."""
    return _WORST_FIRST.index(verdict.verdict)


def blank(subject: RunRequest, outcome: Outcome = "pass", reason: str | None = None) -> Verdict:
    """A verdict with no figures."""
    return Verdict(
        workload=subject.workload,
        model_size=subject.model_size,
        dtype=subject.dtype,
        scale=subject.scale,
        overrides=subject.overrides,
        env=subject.env,
        resources=subject.resources,
        verdict=outcome,
        reason=reason,
    )


def by_figures(
    configuration: Configuration,
    reference: Reference,
    threshold: float,
    history: Sequence[Result] = (),
) -> Verdict:
    """The verdict of a configuration's worst metric. `history` is as for `MetricJudge`."""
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
    )


def at_best(verdict: Verdict, outcome: Outcome, reason: str) -> Verdict:
    """The verdict, lowered to this outcome if it was better. The worst reason comes first."""
    if _WORST_FIRST.index(outcome) < rank(verdict):
        reasons = [reason, verdict.reason]
    else:
        reasons = [verdict.reason, reason]
        outcome = verdict.verdict
    return replace(verdict, verdict=outcome, reason="; ".join(filter(None, reasons)))


def with_findings(verdict: Verdict, configuration: Configuration, heed_retests: bool) -> Verdict:
    """Add a configuration's findings, and fail it if one of them does."""
    findings = configuration.findings
    verdict = replace(verdict, findings=findings)
    failing = [finding for finding in findings if finding.severity == "fail"]
    if heed_retests:
        failing = [finding for finding in failing if finding.is_open_fault]
    if not failing:
        return verdict
    reason = f"{len(failing)} failing finding(s); job {failing[-1].job_id}: {failing[-1].message}"
    return at_best(verdict, "fail", reason)


def with_step_growth(verdict: Verdict, now: StepBreakdown | None, reference: Reference) -> Verdict:
    """Unless the verdict is a pass, add which parts of the step have grown since the baseline."""
    before = reference.step_breakdown_s
    if verdict.verdict == "pass" or verdict.step_growth_s or not now or not before:
        return verdict
    growth = {part: seconds - before.get(part, 0) for part, seconds in vars(now).items()}
    least = max(_MIN_GROWTH * sum(before.values()), _MIN_SHARE_OF_LARGEST * max(growth.values()))
    grown = sorted((part for part in growth if growth[part] > least), key=lambda p: -growth[p])
    if not grown:
        return verdict
    texts = [
        f"{part} grew from {before.get(part, 0):.3g} to {vars(now)[part]:.3g} s" for part in grown
    ]
    verdict = replace(verdict, step_growth_s={part: growth[part] for part in grown})
    return at_best(verdict, verdict.verdict, f"in each step, {' and '.join(texts)}")


def named_jobs(runs: Sequence[Run]) -> str:
    return f"job {first_few([str(run.record.job_id) for run in runs])}"


def first_few(names: Sequence[str], separator: str = ", ") -> str:
    """A list as text, cut short if it is long."""
    text = separator.join(names[:_MAX_NAMED])
    if len(names) > _MAX_NAMED:
        text += f" and {len(names) - _MAX_NAMED} more"
    return text


def _changes(reference: Reference, configuration: Configuration) -> list[str]:
    before = _system(reference)
    now = _system(configuration)
    if reference.is_hand_written:
        before = {name: value for name, value in before.items() if value is not None}
        now = {name: now[name] for name in before.keys() & now.keys()}
    elif reference.resources is not None and configuration.resources is not None:
        before |= reference.resources
        now |= configuration.resources
    return _differences(before, now)


def _system(side: Configuration | Reference) -> dict[str, object]:
    return {"device": side.device, **side.versions, **side.environment}


def _differences(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [
        f"{name}: {before.get(name, 'unset')} -> {now.get(name, 'unset')}"
        for name in sorted({*before, *now})
        if before.get(name) != now.get(name)
    ]
