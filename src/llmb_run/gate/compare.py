"""The gate: giving each configuration of a baseline a verdict on the runs made since."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from llmb_run.contract.errors import Warn
from llmb_run.gate import left_out
from llmb_run.gate.baseline import Baseline, Reference
from llmb_run.gate.before import entries_of
from llmb_run.gate.evidence import RunSelection, SinceBaseline
from llmb_run.gate.latest import CurrentSetup, SetupRuns, newest_parts
from llmb_run.gate.losses import with_losses
from llmb_run.gate.matching import Matcher, folded
from llmb_run.gate.obstacles import Obstacles
from llmb_run.gate.repeats import with_slow_repeats
from llmb_run.gate.verdicts import (
    Judged,
    at_best,
    blank,
    by_figures,
    first_few,
    named_jobs,
    rank,
    with_findings,
    with_step_growth,
)
from llmb_run.report.build import (
    ValidRun,
    build_report,
    final_loss,
    result_kind,
    summarise,
    valid_groups,
    valid_runs,
)
from llmb_run.report.model import Comparison, Configuration, Outcome, Report, Setup, Verdict
from llmb_run.report.retests import Retests
from llmb_run.report.setups import by_setup, setup_of, with_qualifiers
from llmb_run.report.submissions import PlannedWork, Submissions
from llmb_run.runs.record import Record
from llmb_run.runs.run import Run
from llmb_run.runs.state import CANCELLED

DEFAULT_THRESHOLD = 0.95
_MAX_CLOCK_SKEW_S = 300


@dataclass(frozen=True)
class GateSettings:
    """How strict the gate is."""

    threshold: float = DEFAULT_THRESHOLD
    # Pool every run since the baseline, in place of judging the latest batch.
    all_runs: bool = False
    # A configuration fails if it has no run since the baseline that is at most this old.
    max_age: timedelta | None = None


def compare(
    evidence: RunSelection,
    baseline: Baseline,
    references: Sequence[Reference],
    rules: GateSettings,
    warn: Warn,
) -> Comparison:
    """Judge the evidence against these references of the baseline."""
    return _Gate(evidence, baseline, references, rules, warn).comparison()


class _Gate:
    """One comparison in the making."""

    def __init__(
        self,
        evidence: RunSelection,
        baseline: Baseline,
        references: Sequence[Reference],
        rules: GateSettings,
        warn: Warn,
    ) -> None:
        self._evidence = evidence
        self._references = references
        self._rules = rules
        self._warn = warn
        self._since = SinceBaseline(evidence, baseline, rules.all_runs)
        self._submissions = Submissions(evidence.runs, side=self._since.is_current)
        self._retests = Retests(evidence.runs, self._submissions, evidence.plans)
        self._matcher = Matcher(references)
        self._by_id = {run.record.id: run for run in evidence.runs}
        self._identities_run = {
            folded(run.identity) for run in evidence.runs if run.status.state != CANCELLED
        }
        current_runs = [run for run in evidence.runs if self._since.is_current(run)]
        self._abandoned = left_out.abandoned_among(current_runs, self._submissions, self._matcher)
        kept = [run for run in current_runs if run not in self._abandoned]
        self._current = [self._current_of(runs) for runs in by_setup(kept)]
        # The valid runs whose figures the verdicts give.
        self._shown: set[Run] = set()

        # By the id() of a reference: the setups that match it, and the plans that sent none of it.
        self._matched: dict[int, list[CurrentSetup]] = {}
        for current in self._current:
            for reference in current.references:
                self._matched.setdefault(id(reference), []).append(current)
        self._unsent: dict[int, list[PlannedWork]] = {}
        self._short_batches: dict[Run, PlannedWork] = {}
        for work in self._since.planned_work:
            if not work.runs and not work.damaged:
                for reference in self._matcher.planned_by(work.job):
                    self._unsent.setdefault(id(reference), []).append(work)
            elif work.missing_count:
                self._short_batches |= dict.fromkeys(work.runs, work)

    def comparison(self) -> Comparison:
        by_reference = [list(self._judge_reference(item)) for item in self._references]
        unjudged = [
            (current, configuration)
            for current in self._current
            for position, (configuration, _) in enumerate(current.configurations)
            if position not in current.judged
        ]
        obstacles = Obstacles(self._since, unjudged)
        judged: list[Judged] = []
        for reference, found in zip(self._references, by_reference, strict=True):
            judged += self._with_obstacles(reference, found, obstacles)
        for current in self._current:
            judged += self._judge_without_reference(current)
        judged += obstacles.of_other_work({folded(item.identity) for item in self._references})

        subjects = with_qualifiers([item.subject for item in judged])
        verdicts = [
            replace(item.verdict, qualifiers=subject.qualifiers)
            for item, subject in zip(judged, subjects, strict=True)
        ]
        report = self._report()
        runs = self._evidence.runs
        for warning in (
            *left_out.abandoned_warnings(runs, self._abandoned),
            *left_out.no_result_warnings(runs, self._since),
            *dict.fromkeys(text for verdict in verdicts for text in verdict.warnings),
            *left_out.no_reference_warnings(report, [item for _, item in unjudged], verdicts),
        ):
            self._warn(warning)
        return Comparison(verdicts, self._rules.threshold, report)

    def _current_of(self, runs: Sequence[Run]) -> CurrentSetup:
        if self._rules.all_runs:
            history = SetupRuns.pooled(runs)
        else:
            history = SetupRuns.of(runs, self._submissions)
        configurations = [
            (summarise(history.setup, group, self._retests), group)
            for group in valid_groups(history.latest)
        ]
        references = self._matcher.matching(history.setup, runs[-1].record.params)
        return CurrentSetup(history, configurations, references)

    def _judge_reference(self, reference: Reference) -> Iterator[Judged]:
        """A verdict for each configuration that did the reference's work, or is yet to."""
        for current in self._matched.get(id(reference), []):
            history = current.history
            verdicts: list[tuple[Setup, Verdict]] = []
            for position, (configuration, runs) in enumerate(current.configurations):
                if not current.differences(configuration, reference):
                    current.judged.add(position)
                    verdict = self._judge_valid_runs(history, configuration, runs, reference)
                    verdicts.append((configuration, verdict))
            if not verdicts and self._has_runs_without_result(history):
                verdicts.append((history.setup, blank(history.setup)))
            for subject, verdict in verdicts:
                verdict = self._with_other_runs(verdict, history)
                yield Judged(subject, verdict, history.newest)

    def _judge_valid_runs(
        self,
        history: SetupRuns,
        configuration: Configuration,
        runs: Sequence[ValidRun],
        reference: Reference,
    ) -> Verdict:
        """Judge their speed, their findings, each repeat against the others, and their losses."""
        verdict = self._judge_figures(history, configuration, runs, reference)
        verdict = with_findings(verdict, configuration, self._rules.all_runs)
        runs = self._latest_among(runs)
        verdict = with_slow_repeats(verdict, runs, reference, self._rules.threshold)
        # An older report has no loss, but its runs may still be here.
        loss = reference.loss or final_loss([result for _, result in self._own_runs(reference)])
        if configuration.loss and not loss and not reference.is_hand_written:
            warning = "The baseline has no loss to compare with. A new one will have it."
            verdict = replace(verdict, warnings=[warning])
        verdict = with_losses(verdict, runs, loss)
        return with_step_growth(verdict, configuration.step_breakdown_s, reference)

    def _latest_among(self, runs: Sequence[ValidRun]) -> Sequence[ValidRun]:
        """`all_runs` pools speeds only. Older repeats and losses say nothing of today."""
        if not self._rules.all_runs:
            return runs
        return valid_runs(self._submissions.batches([run for run, _ in runs])[-1])

    def _own_runs(self, reference: Reference) -> list[ValidRun]:
        return valid_runs(self._by_id[name] for name in reference.run_ids if name in self._by_id)

    def _judge_figures(
        self,
        history: SetupRuns,
        configuration: Configuration,
        runs: Sequence[ValidRun],
        reference: Reference,
    ) -> Verdict:
        """The worst verdict of the latest batch and of any newer runs that it could hide."""
        threshold = self._rules.threshold
        kind = result_kind(runs[0][1])
        earlier = [item for _, item in valid_runs(history.earlier) if result_kind(item) == kind]

        def judge(part: Sequence[ValidRun], with_history: bool) -> Verdict:
            summary = configuration
            if len(part) < len(runs):
                summary = summarise(history.setup, part, self._retests)
            results = [*earlier, *(result for _, result in part)] if with_history else []
            return by_figures(summary, reference, threshold, results[::-1])

        batches = history.batches(runs)
        candidates = [(batch, judge(batch, with_history=True)) for batch in batches]
        if not self._rules.all_runs:
            for part in newest_parts(batches[0], self._submissions):
                verdict = judge(part, with_history=False)
                if any(item.ratio and item.ratio < threshold for item in verdict.metrics):
                    candidates.append((part, verdict))
        deciding, verdict = min(candidates, key=lambda candidate: rank(candidate[1]))
        self._shown.update(run for run, _ in deciding)
        return verdict

    def _judge_without_reference(self, current: CurrentSetup) -> Iterator[Judged]:
        """A failure, a fault or a slow node needs no reference, nor a run that may yet fail."""
        history = current.history
        for position, (configuration, runs) in enumerate(current.configurations):
            if position not in current.judged:
                self._shown.update(run for run, _ in runs)
                verdict = replace(blank(configuration), job_ids=configuration.job_ids)
                verdict = with_findings(verdict, configuration, heed_retests=True)
                latest = self._latest_among(runs)
                verdict = with_slow_repeats(verdict, latest, None, self._rules.threshold)
                verdict = with_losses(verdict, latest, None)
                if verdict.verdict == "fail":
                    yield Judged(configuration, verdict)
        if not current.references and self._has_runs_without_result(history):
            yield Judged(history.setup, self._with_other_runs(blank(history.setup), history))

    def _has_runs_without_result(self, history: SetupRuns) -> bool:
        return any(run.fault and not self._retests.job_that_replaced(run) for run in history.latest)

    def _with_other_runs(self, verdict: Verdict, history: SetupRuns) -> Verdict:
        """Add the latest runs that have failed, have not ended, or have nothing to judge."""
        others = [
            run for run in history.latest if run.fault and not self._retests.job_that_replaced(run)
        ]
        findings = [finding for run in others for finding in self._retests.findings(run)]
        verdict = replace(verdict, findings=[*verdict.findings, *findings])
        cancelled = [run for run in others if run.status.state == CANCELLED]
        if failed := [run for run in others if run.failed and run not in cancelled]:
            last = failed[-1]
            reason = f"{len(failed)} run(s) failed; job {last.record.job_id}: {last.fault}"
            verdict = at_best(verdict, "fail", reason)
        if cancelled:
            found_fault = any(finding.is_open_fault for finding in findings)
            outcome: Outcome = "fail" if found_fault else "inconclusive"
            verdict = at_best(verdict, outcome, f"cancelled: {named_jobs(cancelled)}")
        if waiting := [run for run in others if not run.status.ended]:
            states = [f"job {run.record.job_id or '-'} is {run.status.state}" for run in waiting]
            verdict = at_best(verdict, "inconclusive", f"no result yet: {first_few(states)}")
        if empty := [run for run in others if run.status.ended and not run.failed]:
            reason = f"{named_jobs(empty)} completed with no result to judge"
            verdict = at_best(verdict, "inconclusive", reason)
        latest_batch = self._submissions.batches(history.latest)[-1]
        if work := self._short_batches.get(latest_batch[-1]):
            reason = (
                f"batch {work.batch.id} lacks {work.missing_count} of its {work.job['count']} "
                "runs; `llmb-run submit --resume` sends them"
            )
            verdict = at_best(verdict, "inconclusive", reason)
        return verdict

    def _with_obstacles(
        self, reference: Reference, found: Sequence[Judged], obstacles: Obstacles
    ) -> Iterator[Judged]:
        """A reference's verdicts, lowered by whatever may be newer than the runs behind them."""
        newest = max((item.order for item in found), default=-math.inf)
        doubts = obstacles.damage(reference.identity, newest)
        unsent = [work for work in self._unsent.get(id(reference), []) if _is_newer(work, found)]
        if unsent:
            doubts.append(
                f"batch {unsent[-1].batch.id} planned it, but its jobs were never sent, or were "
                "deleted; `llmb-run submit --resume` sends them"
            )
        if not found:
            verdict = blank(reference.setup) if doubts else self._absent(reference, obstacles)
            found = [Judged(reference.setup, verdict)]
        for item in found:
            verdict = item.verdict
            for doubt in (*doubts, *obstacles.unlike_successor(item, reference)):
                verdict = at_best(verdict, "inconclusive", doubt)
            yield replace(item, verdict=self._with_age(verdict, item.newest))

    def _with_age(self, verdict: Verdict, newest: Record | None) -> Verdict:
        """The verdict, lowered unless its newest run is known to be within `max_age`."""
        max_age = self._rules.max_age
        if max_age is None:
            return verdict
        if newest is None:
            return at_best(verdict, "fail", "no run is within --max-age")
        age_s = time.time() - newest.submitted_at
        if age_s < -_MAX_CLOCK_SKEW_S:
            reason = (
                f"its latest run is dated {-age_s / 3600:.1f} hours ahead, so --max-age cannot be "
                "checked; synchronise the login nodes' clocks"
            )
            return at_best(verdict, "inconclusive", reason)
        if age_s <= max_age.total_seconds():
            return verdict
        reason = f"its latest run was submitted {age_s / 3600:.1f} hours ago, more than --max-age"
        return at_best(verdict, "fail", reason)

    def _absent(self, reference: Reference, obstacles: Obstacles) -> Verdict:
        """The verdict of a reference that no run matches."""
        setup = reference.setup
        if differences := obstacles.closest_differences(reference):
            reason = f"not compared, as the work differs ({differences})"
            return blank(setup, "inconclusive", reason)
        if runs := self._own_runs(reference):
            return self._judge_own_runs(runs, reference)
        reason = "missing: there is no valid run of it"
        if not reference.is_hand_written and folded(reference.identity) in self._identities_run:
            reason += " since the baseline"
            if self._since.is_foreign and not self._rules.all_runs:
                reason += "; --all-runs takes older ones against a baseline from elsewhere"
        return blank(setup, "fail", reason)

    def _judge_own_runs(self, runs: Sequence[ValidRun], reference: Reference) -> Verdict:
        """A baseline's own runs never pass. They fail on a fault, or on an edited figure."""
        configuration = summarise(setup_of([run for run, _ in runs]), runs, self._retests)
        verdict = by_figures(configuration, reference, self._rules.threshold)
        verdict = with_findings(verdict, configuration, heed_retests=True)
        if verdict.verdict == "fail":
            self._shown.update(run for run, _ in runs)
        else:
            verdict = blank(reference.setup)
        reason = "no run since the baseline; `llmb-run submit --baseline` runs its work again"
        return at_best(verdict, "inconclusive", reason)

    def _report(self) -> Report:
        """The judged runs, with the baseline's figures and the runs in between apart from them."""
        runs = [
            run
            for run in self._evidence.runs
            if self._since.is_current(run) or self._since.is_own(run)
        ]
        earlier = [run for run in runs if run.fault is None and run not in self._shown]
        return replace(
            build_report([run for run in runs if run.fault or run in self._shown], self._retests),
            before=entries_of(self._references),
            earlier_job_ids=[run.record.job_id for run in earlier if self._since.is_current(run)],
            earlier_findings=[
                finding
                for run in earlier
                for finding in self._retests.findings(run)
                if finding.severity == "fail"
            ],
        )


def _is_newer(work: PlannedWork, judged: Sequence[Judged]) -> bool:
    """Whether work was planned after the judged runs with its variables, or else after all."""
    alike = [item for item in judged if item.subject.env == work.job["env"]]
    return all(item.order < work.planned_at for item in alike or judged)
