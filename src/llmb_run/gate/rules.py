"""How the gate judges runs.

Each configuration of the baseline gets a verdict from its speed and measurements. The other rules
can only make that verdict worse:

    fail          a failing finding, a repeat that was slow on its own nodes, a diverged loss, a
                  failed run, no valid run at all, or no run within --max-age
    inconclusive  unsteady repeats, a loss that is too low, a run that was cancelled or has no
                  result, missing jobs, an unreadable record, newer runs that did different work,
                  or no run since the baseline

Work that is not in the baseline gets a verdict only if something is wrong with it.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.slow_parts import REPEAT_SPEED
from llmb_run.contract.text import first_few
from llmb_run.gate.baseline import Reference, ReferenceValue
from llmb_run.gate.judged_runs import JudgedRuns, RunGroup, SetupRuns
from llmb_run.gate.matching import folded
from llmb_run.gate.verdicts import blank, by_metrics, downgrade, named_jobs, rank, with_step_growth
from llmb_run.report.build import ValidRun, final_loss, summarise
from llmb_run.report.key import ConfigurationKey, setup_of
from llmb_run.report.metrics import BUS_BANDWIDTH, THROUGHPUT
from llmb_run.report.model import Configuration, JobFinding, Outcome, Setup, Statistic, Verdict
from llmb_run.report.node_speeds import Repeat, peer_limits, repeats_of
from llmb_run.runs.record import Record
from llmb_run.runs.run import CANCELLED
from llmb_run.runs.store import Damage

_MAX_CLOCK_SKEW_S = 300
# If no run matches a reference, this many of the newest are searched for the most similar one.
_MAX_CANDIDATES = 8
# Other kernels round differently, and training amplifies that. So a loss may differ from the
# baseline's by the largest of: this share of it, this amount, and this many standard deviations.
_LOSS_SHARE = 0.2
_LOSS_AMOUNT = 0.2
_LOSS_DEVIATIONS = 5


@dataclass(frozen=True)
class Judged:
    """A verdict, and what it is about."""

    subject: Setup
    verdict: Verdict
    # The newest run since the baseline that it is based on, if there is one.
    newest: Record | None = None
    # The runs whose values it reports.
    shown: Sequence[ValidRun] = ()

    @property
    def order(self) -> float:
        return self.newest.order if self.newest else -math.inf


class Gate:
    """Applies the rules to the runs that were chosen for judging."""

    def __init__(self, runs: JudgedRuns, threshold: float, max_age_s: int | None) -> None:
        self._runs = runs
        self._threshold = threshold
        self._max_age_s = max_age_s
        # The runs that no reference can be compared with, oldest first.
        unmatched = sorted(runs.unmatched, key=lambda group: group.configuration.logical_time)
        self._unmatched_by_identity = {
            folded(same[0].configuration.identity): same[-_MAX_CANDIDATES:]
            for same in grouped(unmatched, lambda group: group.configuration.identity)
        }
        self._unmatched_by_request = {
            ConfigurationKey.of(group.configuration).request: group for group in unmatched
        }

    def judge(self, references: Sequence[Reference]) -> Iterator[Judged]:
        """Yield at least one verdict for each reference, then those for other work."""
        for reference in references:
            yield from self._judge_reference(reference)
        for setup in self._runs.setups:
            yield from self._judge_without_reference(setup)
        # An unreadable record may hide a failure, even of work that is not in the baseline.
        covered = {folded(reference.identity) for reference in references}
        for identity, damaged in self._runs.damaged.items():
            if identity is not None and identity not in covered:
                subject = Setup.unknown(identity)
                yield Judged(subject, blank(subject, "inconclusive", _cannot_read(damaged)))

    def _judge_reference(self, reference: Reference) -> Iterator[Judged]:
        """Yield a verdict for each configuration that did the reference's work, or tried to."""
        found = []
        for setup, groups in self._runs.matches(reference):
            judged = [self._judge_group(group, reference) for group in groups]
            if not judged and setup.without_result:
                judged = [Judged(setup.setup, blank(setup.setup), setup.newest)]
            for item in judged:
                found.append(replace(item, verdict=self._check_other_runs(item.verdict, setup)))
        doubts = self._doubts(reference, found)
        if not found and doubts:
            found = [Judged(reference.setup, blank(reference.setup))]
        for item in found or [self._judge_missing(reference)]:
            verdict = item.verdict
            for doubt in doubts:
                verdict = downgrade(verdict, "inconclusive", doubt)
            verdict = self._check_newer_work(verdict, item, reference)
            yield replace(item, verdict=self._check_age(verdict, item.newest))

    def _judge_group(self, group: RunGroup, reference: Reference) -> Judged:
        """Judge valid runs: their metrics, their findings, their repeats and their losses."""
        configuration = group.configuration
        shown, verdict = self._judge_metrics(group, reference)
        verdict = _check_findings(verdict, configuration, allow_retests=self._runs.all_runs)
        verdict = _check_repeats(verdict, group.repeats, reference, self._threshold)
        own_results = [result for _, result in self._runs.own_runs(reference)]
        loss = reference.loss or final_loss(own_results)
        if configuration.loss and not loss and not reference.is_hand_written:
            warning = "The baseline has no loss to compare with. A new one will have it."
            verdict = replace(verdict, warnings=[*verdict.warnings, warning])
        verdict = _check_losses(verdict, group.repeats, loss)
        verdict = with_step_growth(verdict, configuration.step_breakdown_s, reference)
        return Judged(configuration, verdict, group.newest, shown)

    def _judge_metrics(
        self, group: RunGroup, reference: Reference
    ) -> tuple[list[ValidRun], Verdict]:
        """Return the batch, or the newest part of one, with the worst verdict, and that verdict."""

        def judge(runs: list[ValidRun], use_history: bool) -> Verdict:
            summary = group.configuration
            if len(runs) < len(group.runs):
                summary = summarise(summary, runs, self._runs.retests)
            history = [*group.earlier, *(result for _, result in runs)] if use_history else []
            return by_metrics(summary, reference, self._threshold, history[::-1])

        candidates = [(batch, judge(batch, use_history=True)) for batch in group.batches]
        for part in group.newest_parts:
            verdict = judge(part, use_history=False)
            doubtful = [item for item in verdict.metrics if item.verdict != "pass"]
            if any(item.ratio and item.ratio < self._threshold for item in doubtful):
                candidates.append((part, verdict))
        return min(candidates, key=lambda candidate: rank(candidate[1]))

    def _judge_without_reference(self, setup: SetupRuns) -> Iterator[Judged]:
        """Yield the problems that need no reference: faults, slow nodes and missing results."""
        for group in setup.unmatched:
            configuration = group.configuration
            verdict = replace(blank(configuration), job_ids=configuration.job_ids)
            verdict = _check_findings(verdict, configuration, allow_retests=True)
            verdict = _check_repeats(verdict, group.repeats, None, self._threshold)
            verdict = _check_losses(verdict, group.repeats, None)
            if verdict.verdict == "fail":
                yield Judged(configuration, verdict)
        if not setup.references and setup.without_result:
            yield Judged(setup.setup, self._check_other_runs(blank(setup.setup), setup))

    def _judge_missing(self, reference: Reference) -> Judged:
        """Judge a reference that no current run matches. It never passes."""
        setup = reference.setup
        candidates = self._unmatched_by_identity.get(folded(reference.identity), [])
        differences = [found for group in candidates if (found := group.differences(reference))]
        if differences:
            closest = min(differences, key=len)
            reason = f"not compared because the work differs ({'; '.join(closest)})"
            return Judged(setup, blank(setup, "inconclusive", reason))
        if own := self._runs.own_runs(reference):
            # The baseline's own runs can still fail, on a fault or on an edited value.
            configuration = summarise(setup_of([run for run, _ in own]), own, self._runs.retests)
            verdict = by_metrics(configuration, reference, self._threshold)
            verdict = _check_findings(verdict, configuration, allow_retests=True)
            reason = "no run since the baseline; rerun it with `llmb-run submit --baseline`"
            if verdict.verdict == "fail":
                return Judged(setup, downgrade(verdict, "fail", reason), shown=own)
            return Judged(setup, blank(setup, "inconclusive", reason))
        reason = "missing: there is no valid run of it"
        if not reference.is_hand_written and self._runs.has_ever_run(reference.identity):
            reason += " since the baseline"
            if self._runs.is_foreign and not self._runs.all_runs:
                reason += "; for a baseline from another install, --all-runs includes older runs"
        return Judged(setup, blank(setup, "fail", reason))

    def _check_other_runs(self, verdict: Verdict, setup: SetupRuns) -> Verdict:
        """Downgrade for runs that failed, were cancelled, have no result or are missing."""
        runs = setup.without_result
        findings = [finding for run in runs for finding in self._runs.retests.findings(run)]
        verdict = replace(verdict, findings=[*verdict.findings, *findings])
        cancelled = [run for run in runs if run.status.state == CANCELLED]
        if failed := [run for run in runs if run.failed and run not in cancelled]:
            last = failed[-1]
            reason = f"{len(failed)} run(s) failed; job {last.record.job_id}: {last.fault}"
            verdict = downgrade(verdict, "fail", reason)
        if cancelled:
            found_fault = any(finding.is_open_fault for finding in findings)
            outcome: Outcome = "fail" if found_fault else "inconclusive"
            verdict = downgrade(verdict, outcome, f"cancelled: {named_jobs(cancelled)}")
        if waiting := [run for run in runs if not run.status.ended]:
            states = [f"job {run.record.job_id or '-'} is {run.status.state}" for run in waiting]
            verdict = downgrade(verdict, "inconclusive", f"no result yet: {first_few(states)}")
        if empty := [run for run in runs if run.status.ended and not run.failed]:
            reason = f"{named_jobs(empty)} completed with no result to judge"
            verdict = downgrade(verdict, "inconclusive", reason)
        if work := setup.incomplete:
            reason = (
                f"batch {work.batch.id} is missing {work.missing_count} of its "
                f"{work.job['count']} runs; submit them with `llmb-run submit --resume`"
            )
            verdict = downgrade(verdict, "inconclusive", reason)
        return verdict

    def _doubts(self, reference: Reference, judged: Sequence[Judged]) -> list[str]:
        """Return the reasons why the judged runs may not be the latest of a reference's work."""
        newest = max((item.order for item in judged), default=-math.inf)
        damaged = self._runs.damage_to(reference.identity, newest)
        doubts = [_cannot_read(damaged)] if damaged else []
        for work in reversed(self._runs.unsent(reference)):
            same_env = [item for item in judged if item.subject.env == work.job["env"]]
            if all(item.order < work.planned_at for item in same_env or judged):
                doubts.append(
                    f"batch {work.batch.id} planned it, but its jobs were never submitted or have "
                    "been deleted; submit them with `llmb-run submit --resume`"
                )
                break
        return doubts

    def _check_newer_work(self, verdict: Verdict, judged: Judged, reference: Reference) -> Verdict:
        """Downgrade if the same request has since done different work, as after a config change."""
        newer = self._unmatched_by_request.get(ConfigurationKey.of(judged.subject).request)
        if not newer or not judged.newest or newer.configuration.logical_time <= judged.order:
            return verdict
        reason = (
            f"the newer job {newer.configuration.job_ids[-1]} was not compared because the work "
            f"differs ({'; '.join(newer.differences(reference))})"
        )
        return downgrade(verdict, "inconclusive", reason)

    def _check_age(self, verdict: Verdict, newest: Record | None) -> Verdict:
        """Downgrade unless the newest run is known to be within --max-age."""
        if self._max_age_s is None:
            return verdict
        if newest is None:
            return downgrade(verdict, "fail", "no run is within --max-age")
        age_s = time.time() - newest.submitted_at
        if age_s < -_MAX_CLOCK_SKEW_S:
            reason = (
                f"its latest run is dated {-age_s / 3600:.1f} hours in the future, so --max-age "
                "cannot be checked; synchronise the login nodes' clocks"
            )
            return downgrade(verdict, "inconclusive", reason)
        if age_s <= self._max_age_s:
            return verdict
        reason = f"its latest run was submitted {age_s / 3600:.1f} hours ago, more than --max-age"
        return downgrade(verdict, "fail", reason)


def _check_findings(verdict: Verdict, configuration: Configuration, allow_retests: bool) -> Verdict:
    """Add a configuration's findings, and fail it if any of them has the severity `fail`."""
    verdict = replace(verdict, findings=configuration.findings)
    failing = [finding for finding in configuration.findings if finding.severity == "fail"]
    if allow_retests:
        failing = [finding for finding in failing if finding.is_open_fault]
    if not failing:
        return verdict
    reason = f"{len(failing)} failing finding(s); job {failing[-1].job_id}: {failing[-1].message}"
    return downgrade(verdict, "fail", reason)


def _check_repeats(
    verdict: Verdict, runs: Sequence[ValidRun], reference: Reference | None, threshold: float
) -> Verdict:
    """Downgrade if a repeat is much slower than the others, since a mean can hide a slow node.

    It fails if the nodes of that repeat were slow every time. Otherwise it is inconclusive.
    """
    by_metric = (repeats_of(runs, metric) for metric in (*THROUGHPUT, BUS_BANDWIDTH))
    repeats = next(filter(None, by_metric), [])
    if len(repeats) < 2:
        return verdict
    limit = peer_limits(runs).of([repeat.speed for repeat in repeats])
    floor = min(limit.floor, threshold * limit.typical)
    slow = [repeat for repeat in repeats if repeat.speed < floor]
    healthy = {repeat.nodes for repeat in repeats if repeat.speed >= floor}

    def describe(repeat: Repeat) -> str:
        place = f" on {first_few(repeat.nodes, '+')}" if repeat.nodes else ""
        return f"job {repeat.job_id}{place} at {repeat.speed / limit.typical:.0%}"

    if unsteady := [describe(item) for item in slow if not item.nodes or item.nodes in healthy]:
        reason = f"the repeats are unsteady: {first_few(unsteady)}"
        verdict = downgrade(verdict, "inconclusive", reason)
    if blamed := [item for item in slow if item.nodes and item.nodes not in healthy]:
        # A slow job on several nodes does not show which of them, or which link, is at fault.
        findings = [_slow_node(item, limit.typical) for item in blamed if len(item.nodes) == 1]
        verdict = replace(verdict, findings=[*verdict.findings, *findings])
        reason = f"slower than the other repeats: {first_few([describe(item) for item in blamed])}"
        verdict = downgrade(verdict, "fail", reason)
    if not slow or reference is None:
        return verdict
    slowest = min(slow, key=lambda repeat: repeat.speed)
    return with_step_growth(verdict, slowest.result.step_breakdown_s, reference)


def _slow_node(repeat: Repeat, typical: float) -> JobFinding:
    [node] = repeat.nodes
    return JobFinding(
        severity="fail",
        part="host",
        nodes=[node],
        switch=None,
        check=REPEAT_SPEED,
        measured=None,
        expected=None,
        unit=None,
        message=f"Slow: {node} ran at {repeat.speed / typical:.0%} of the other nodes' speed",
        action=None,
        job_id=repeat.job_id,
    )


def _check_losses(
    verdict: Verdict, runs: Sequence[ValidRun], expected: ReferenceValue | Statistic | None
) -> Verdict:
    """Downgrade if a run diverged, or did not end near the baseline's loss.

    Data and weights follow from the seed, so the same work gives the same loss.
    """
    diverged: list[str] = []
    too_low: list[str] = []
    for run, result in runs:
        loss = result.loss
        if loss.last is None:
            continue
        ending = f"job {run.record.job_id} ended at {loss.last:.4g}"
        if expected and abs(loss.last - expected.mean) > _loss_tolerance(expected):
            found = diverged if loss.last > expected.mean else too_low
            found.append(f"{ending} against the baseline's {expected.mean:.4g}")
        elif loss.has_diverged:
            diverged.append(f"{ending} after starting at {loss.first:.4g}")
    if diverged:
        verdict = downgrade(verdict, "fail", f"the loss diverged: {first_few(diverged)}")
    if too_low:
        reason = f"the loss is too low for the same data and weights: {first_few(too_low)}"
        verdict = downgrade(verdict, "inconclusive", reason)
    return verdict


def _loss_tolerance(expected: ReferenceValue | Statistic) -> float:
    spread = _LOSS_DEVIATIONS * (expected.stdev or 0)
    return max(_LOSS_SHARE * abs(expected.mean), _LOSS_AMOUNT, spread)


def _cannot_read(damaged: Sequence[Damage]) -> str:
    more = f" ({len(damaged) - 1} more cannot be read)" if len(damaged) > 1 else ""
    return f"a record cannot be read: {damaged[-1].message.rstrip('.')}{more}"
