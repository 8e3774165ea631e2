"""The gate: matching runs with a baseline's configurations, and giving each a verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from llmb_run.contract.param_schema import core_default
from llmb_run.results.baseline import Baseline, Reference
from llmb_run.results.metrics import MetricJudge
from llmb_run.results.model import (
    Configuration,
    LeftOutRun,
    MetricVerdict,
    Outcome,
    Report,
    Request,
    Setup,
    Verdict,
)
from llmb_run.results.report import build_report, grouped
from llmb_run.runs.run import Run
from llmb_run.runs.state import CANCELLED

_WORST_FIRST: tuple[Outcome, ...] = ("fail", "inconclusive", "pass")
SomeSetup = TypeVar("SomeSetup", bound=Setup)


def compare(
    runs: Sequence[Run], baseline: Baseline, threshold: float
) -> tuple[list[Verdict], list[Configuration]]:
    """Give the verdicts, and the configurations that have none because the baseline lacks them."""
    references = baseline.configurations
    report = build_report(_runs_to_judge(runs, baseline))
    failures = [
        run
        for run in report.invalid
        if not baseline.includes(run.run_id, run.job_id) and run.state != CANCELLED
    ]

    verdicts = []
    matched: set[int] = set()
    for reference in references:
        configurations = _matching(report.configurations, reference, references)
        failed = _matching(failures, reference, references)
        matched.update(id(setup) for setup in (*configurations, *failed))
        found = [_judge(configuration, reference, threshold) for configuration in configurations]
        for verdict in found or [_absent(reference, report, runs)]:
            verdicts.append(_with_failed_runs(verdict, failed))

    # A failed run or a failing finding needs no reference to fail.
    other_failures = [run for run in failures if id(run) not in matched]
    for group in grouped(other_failures, lambda run: (run.identity, repr(run.params))):
        verdicts.append(_with_failed_runs(_verdict(group[0], "fail", None), group))
    not_judged = []
    for configuration in report.configurations:
        if id(configuration) in matched:
            continue
        verdict = _with_findings(_verdict(configuration, "inconclusive", None), configuration)
        if verdict.verdict == "fail":
            verdicts.append(verdict)
        else:
            not_judged.append(configuration)
    return verdicts, not_judged


def _runs_to_judge(runs: Sequence[Run], baseline: Baseline) -> Sequence[Run]:
    """The baseline's own runs would water down a regression, so they count only if they are all."""
    newer = [run for run in runs if not baseline.includes(run.record.id, run.record.job_id)]
    covered = {reference.identity for reference in baseline.configurations}
    return newer if any(run.identity in covered for run in newer) else runs


def _matching(
    setups: Sequence[SomeSetup], reference: Reference, references: Sequence[Reference]
) -> list[SomeSetup]:
    """The setups that did the reference's work.

    Other variables or another device are what a comparison is for, so they still match. The
    exception is a setup that has exactly those of another reference.
    """
    found = []
    for setup in setups:
        if setup.identity != reference.identity or _differences_in_work(setup, reference):
            continue
        has_exact_reference = any(_is_exact_match(setup, other) for other in references)
        if _is_exact_match(setup, reference) or not has_exact_reference:
            found.append(setup)
    return found


def _is_exact_match(setup: Setup, reference: Reference) -> bool:
    return (
        setup.identity == reference.identity
        and setup.env == reference.env
        and reference.gpu_type in (None, setup.gpu_type)
        and not _differences_in_work(setup, reference)
    )


def _differences_in_work(setup: Setup, reference: Reference) -> list[str]:
    names = set(reference.params)
    if not reference.is_hand_written:
        # A parameter that a later release added is compared only if the user set it.
        names.update(setup.overrides)
    if reference.params.get("gradient_checkpointing"):
        names.discard("recompute_layers")  # all of them, which an older record does not count
    before = {name: reference.params.get(name, core_default(name)) for name in names}
    now = {name: setup.params.get(name, core_default(name)) for name in names}
    before["proxy"] = reference.proxy
    now["proxy"] = setup.proxy
    if isinstance(setup, Configuration):
        for name in ("stand_ins", "flops_convention"):
            if getattr(reference, name) is not None:
                before[name] = getattr(reference, name)
                now[name] = getattr(setup, name)
    return _differences(before, now)


def _differences(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [
        f"{name}: {before.get(name, 'unset')} -> {now.get(name, 'unset')}"
        for name in sorted({*before, *now})
        if before.get(name) != now.get(name)
    ]


def _judge(configuration: Configuration, reference: Reference, threshold: float) -> Verdict:
    judge = MetricJudge(configuration, reference, threshold)
    throughput = judge.throughput()
    measurements, not_judged = judge.measurements()
    measurements.sort(key=lambda verdict: verdict.ratio or math.inf)
    metrics = [*throughput, *measurements]
    if not metrics or (reference.has_throughput and not throughput):
        reason = "the runs have none of the baseline's metrics"
        metrics.append(MetricVerdict(verdict="inconclusive", reason=reason))
    worst = min(metrics, key=lambda verdict: _WORST_FIRST.index(verdict.verdict))

    changes = []
    if not reference.is_hand_written:
        changes = _differences(_system(reference), _system(configuration))
    verdict = replace(
        _verdict(configuration, worst.verdict, worst.reason),
        **vars(worst),
        changes=changes,
        metrics=[*throughput, *measurements],
        not_judged=not_judged,
    )
    return _with_findings(verdict, configuration)


def _system(side: Configuration | Reference) -> dict[str, str | None]:
    return {"device": side.device, **side.versions, **side.environment}


def _absent(reference: Reference, report: Report, runs: Sequence[Run]) -> Verdict:
    """The verdict of a reference that no valid run matches."""
    if any(run.identity == reference.identity for run in report.unfinished):
        return _verdict(reference, "inconclusive", "its runs have no result yet")
    differences = [
        _differences_in_work(configuration, reference)
        for configuration in report.configurations
        if configuration.identity == reference.identity
    ]
    if closest := min(filter(None, differences), key=len, default=None):
        reason = f"not compared, as the work differs ({'; '.join(closest)})"
        return _verdict(reference, "inconclusive", reason)
    if any(run.record.id in reference.run_ids for run in runs):
        reason = "not run again since the baseline, as others were"
        return _verdict(reference, "inconclusive", reason)
    return _verdict(reference, "fail", "missing: there is no valid run of it")


def _with_findings(verdict: Verdict, configuration: Configuration) -> Verdict:
    verdict = replace(
        verdict,
        slow_nodes=configuration.slow_nodes,
        job_ids=configuration.job_ids,
        findings=configuration.findings,
    )
    failing = [finding for finding in configuration.findings if finding.severity == "fail"]
    if not failing or verdict.verdict == "fail":
        return verdict
    reason = f"{len(failing)} failing finding(s); job {failing[-1].job_id}: {failing[-1].message}"
    return replace(verdict, verdict="fail", reason=reason)


def _with_failed_runs(verdict: Verdict, failed: Sequence[LeftOutRun]) -> Verdict:
    if not failed:
        return verdict
    reason = f"{len(failed)} run(s) failed; job {failed[-1].job_id}: {failed[-1].reason}"
    findings = [*verdict.findings, *(finding for run in failed for finding in run.findings)]
    return replace(verdict, verdict="fail", reason=reason, findings=findings)


def _verdict(subject: Request | Reference, outcome: Outcome, reason: str | None) -> Verdict:
    return Verdict(
        workload=subject.workload,
        model_size=subject.model_size,
        dtype=subject.dtype,
        scale=subject.scale,
        overrides=subject.overrides,
        env=subject.env,
        verdict=outcome,
        reason=reason,
    )
