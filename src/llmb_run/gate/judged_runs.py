"""Which runs the gate judges.

1. Only current runs count: those that match the filters and are newer than the baseline.
2. Cancelled runs of work that is not in the baseline are dropped once a later batch exists.
3. The rest are grouped by setup. Each setup's latest batch is judged, and so is any run that was
   resumed after that batch began. Earlier runs can only narrow a confidence interval.
4. Unreadable records and jobs that were planned but never submitted may be newer than those runs,
   so they are listed for the rules too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llmb_run.contract.records.result import Result
from llmb_run.gate.baseline import Baseline, Reference
from llmb_run.gate.matching import Matcher, differences_in_work, folded, is_same_request
from llmb_run.report.build import ValidRun, summarise, valid_groups, valid_runs
from llmb_run.report.key import by_setup, result_kind, setup_of
from llmb_run.report.model import Configuration, Identity, Setup
from llmb_run.report.retests import Retests
from llmb_run.report.selection import (
    PlannedWork,
    RunSelection,
    Submissions,
    identity_of,
    time_of_batch,
)
from llmb_run.runs.record import Record
from llmb_run.runs.run import CANCELLED, COMPLETED, Run
from llmb_run.runs.store import Damage


@dataclass(eq=False)
class RunGroup:
    """The valid runs to judge of one configuration, oldest first."""

    configuration: Configuration
    runs: list[ValidRun]
    # The newest record of the setup, whether or not that run is valid.
    newest: Record
    # The latest batch, then the resumed runs of other batches. Each is judged separately.
    batches: list[list[ValidRun]]
    # The newest runs of the latest batch, wherever its older runs could hide a slowdown.
    newest_parts: list[list[ValidRun]]
    # The runs whose speeds are compared with each other, and whose losses are checked.
    repeats: list[ValidRun]
    # The results between the baseline and the latest batch.
    earlier: list[Result]

    def differences(self, reference: Reference) -> list[str]:
        """Return how its work differs from a reference's. Empty if they can be compared."""
        return differences_in_work(self.configuration, reference, self.newest.params)


@dataclass(eq=False)
class SetupRuns:
    """The runs to judge of one setup."""

    setup: Setup
    newest: Record
    references: list[Reference]
    # Usually one. Results with different stand-ins or FLOPs conventions are kept apart.
    groups: list[RunGroup]
    # Failed, cancelled, unfinished or empty runs that no later run has replaced.
    without_result: list[Run]
    # The plan of the latest batch, if some of its repeats are missing.
    incomplete: PlannedWork | None
    # The groups that no reference can be compared with.
    unmatched: list[RunGroup] = field(default_factory=list)


class JudgedRuns:
    """The runs to judge against some of a baseline's references.

    With `all_runs`, the current runs of each setup are pooled as if they were one batch.
    """

    def __init__(
        self,
        selection: RunSelection,
        baseline: Baseline,
        references: Sequence[Reference],
        all_runs: bool,
    ) -> None:
        self._selection = selection
        self._baseline = baseline
        self.all_runs = all_runs
        self._by_id = {run.record.id: run for run in selection.runs}
        self._started = {
            folded(run.identity) for run in selection.runs if run.status.state != CANCELLED
        }

        # Hand-written values have no date, so every run of their work is current.
        measured = [item for item in baseline.configurations if not item.is_hand_written]
        self._undated = {folded(item.identity) for item in baseline.configurations}
        self._undated -= {folded(item.identity) for item in measured}
        records = selection.records
        known = [*records.runs, *(damage.run for damage in records.damaged if damage.run)]
        run_ids = {run_id for item in measured for run_id in item.run_ids}
        own = [run for run in known if run.record.id in run_ids]
        # Whether the baseline was made from other records, such as another cluster's.
        self.is_foreign = not own
        self._since = -math.inf if all_runs and self.is_foreign else _time_of(baseline, own)

        self._submissions = Submissions(selection.runs, side=self.is_current)
        self.retests = Retests(selection.runs, self._submissions, selection)
        self._matcher = Matcher(references)

        # These two are keyed by the id() of a reference.
        self._unsent: dict[int, list[PlannedWork]] = {}
        self._matches: dict[int, list[tuple[SetupRuns, list[RunGroup]]]] = {}
        self._incomplete: dict[Run, PlannedWork] = {}
        for work in selection.planned_work(after=self._since):
            if not work.runs and not work.damaged:
                for reference in self._matcher.planned_by(work.job):
                    self._unsent.setdefault(id(reference), []).append(work)
            elif work.missing_count:
                self._incomplete |= dict.fromkeys(work.runs, work)

        current = [run for run in selection.runs if self.is_current(run)]
        abandoned = self._abandoned_among(current)
        self.abandoned = [run for run in current if run in abandoned]
        kept = [run for run in current if run not in abandoned]
        self.setups = [self._latest_of(runs) for runs in by_setup(kept)]
        for setup in self.setups:
            self._match(setup)
        self.unmatched = [group for setup in self.setups for group in setup.unmatched]

        # The unreadable records that may be current. Those of unknown work are under None.
        self.damaged: dict[Identity | None, list[Damage]] = {}
        for damage in filter(self._may_be_current, selection.damaged()):
            identity = identity_of(damage)
            self.damaged.setdefault(folded(identity) if identity else None, []).append(damage)
        self._damaged_plans = list(self._find_damaged_plans())

    def is_own(self, run: Run) -> bool:
        """Whether the baseline was made from this run."""
        return self._baseline.includes(run.record.id, run.record.job_id)

    def is_current(self, run: Run) -> bool:
        """Whether a run is newer than the baseline."""
        if folded(run.identity) in self._undated:
            return True
        return run.record.order > self._since and not self.is_own(run)

    def matches(self, reference: Reference) -> list[tuple[SetupRuns, list[RunGroup]]]:
        """Return the setups that match a reference, each with its groups that are comparable."""
        return self._matches.get(id(reference), [])

    def unsent(self, reference: Reference) -> list[PlannedWork]:
        """Return the plans to run a reference's work again that left no run at all."""
        return self._unsent.get(id(reference), [])

    def own_runs(self, reference: Reference) -> list[ValidRun]:
        """Return the runs that a reference was made from, if they are in the selection."""
        return valid_runs(self._by_id[name] for name in reference.run_ids if name in self._by_id)

    def has_ever_run(self, identity: Identity) -> bool:
        """Whether any selected run of this identity, however old, was not cancelled."""
        return folded(identity) in self._started

    def damage_to(self, identity: Identity, newest: float) -> list[Damage]:
        """Return the unreadable records that may concern work whose newest run has this time."""
        damaged = [*self.damaged.get(folded(identity), []), *self.damaged.get(None, [])]
        return damaged + [plan for planned_at, plan in self._damaged_plans if planned_at > newest]

    def never_measured(self) -> list[Run]:
        """Return the runs before the baseline that left their setup without a reference.

        Each is the last run of its setup, and completed with no result.
        """
        runs = self._selection.runs
        empty = {
            run
            for run in runs
            if run.status.state == COMPLETED and not run.result and not self.is_current(run)
        }
        identities = {run.identity for run in empty}
        similar = [run for run in runs if run.identity in identities]
        return [same[-1] for same in by_setup(similar) if same[-1] in empty]

    def _abandoned_among(self, runs: Sequence[Run]) -> set[Run]:
        """Return the cancelled runs of work that is not in the baseline, once a later batch exists.

        A user who cancels a mistyped job will not run it again, so it must not block the gate.
        """
        cancelled = [run for run in runs if run.status.state == CANCELLED]
        if not cancelled:
            return set()
        latest_batch = set(self._submissions.latest_batch(runs))
        abandoned = set()
        for same_setup in by_setup([run for run in cancelled if run not in latest_batch]):
            setup = setup_of(same_setup)
            references = self._matcher.matching(setup, same_setup[-1].record.params)
            if not any(is_same_request(setup, reference) for reference in references):
                abandoned.update(same_setup)
        return abandoned

    def _latest_of(self, runs: Sequence[Run]) -> SetupRuns:
        """Pick the runs to judge from one setup's current runs."""
        setup = setup_of(runs)
        newest = runs[-1].record
        batch = runs if self.all_runs else self._submissions.latest_batch(runs)
        in_batch = set(batch)
        began_at = -math.inf if self.all_runs else batch[0].record.order
        latest = [run for run in runs if run.record.order >= began_at]
        earlier = valid_runs(run for run in runs if run.record.order < began_at)
        groups = []
        for valid in valid_groups(latest):
            of_batch = [item for item in valid if item[0] in in_batch]
            resumed = [item for item in valid if item[0] not in in_batch]
            batches = [part for part in (of_batch, resumed) if part]
            repeats = valid
            if self.all_runs:
                # Only speeds are pooled. Older repeats and losses say nothing about today.
                repeats = valid_runs(self._submissions.latest_batch([run for run, _ in valid]))
            kind = result_kind(valid[0][1])
            group = RunGroup(
                configuration=summarise(setup, valid, self.retests),
                runs=valid,
                newest=newest,
                batches=batches,
                newest_parts=[] if self.all_runs else self._newest_parts(batches[0]),
                repeats=repeats,
                earlier=[result for _, result in earlier if result_kind(result) == kind],
            )
            groups.append(group)
        return SetupRuns(
            setup=setup,
            newest=newest,
            references=self._matcher.matching(setup, newest.params),
            groups=groups,
            without_result=[
                run for run in latest if run.fault and not self.retests.job_that_replaced(run)
            ],
            incomplete=self._incomplete.get(self._submissions.latest_batch(latest)[-1]),
        )

    def _newest_parts(self, runs: list[ValidRun]) -> list[list[ValidRun]]:
        """Return the newest runs of a batch that may have been submitted separately, most first.

        Those are the runs of its last resume. With no recorded batch, any run may have begun one.
        """
        newest = runs[-1][0]
        if newest.record.batch is not None:
            first = self._submissions.first_of(newest)
            resumed = [item for item in runs if self._submissions.first_of(item[0]) is first]
            return [resumed] if len(resumed) < len(runs) else []
        counts = [1, 2, 3]
        while counts[-1] < len(runs):
            counts.append(2 * counts[-1])
        return [runs[-count:] for count in reversed(counts) if count < len(runs)]

    def _match(self, setup: SetupRuns) -> None:
        matched = set()
        for reference in setup.references:
            groups = [group for group in setup.groups if not group.differences(reference)]
            self._matches.setdefault(id(reference), []).append((setup, groups))
            matched.update(groups)
        setup.unmatched = [group for group in setup.groups if group not in matched]

    def _may_be_current(self, damage: Damage) -> bool:
        if damage.run:
            return self.is_current(damage.run)
        identity = identity_of(damage)
        if identity and folded(identity) in self._undated:
            return True
        return not self._selection.is_older(damage.path, than=self._since)

    def _find_damaged_plans(self) -> Iterator[tuple[float, Damage]]:
        """Yield the unreadable plans since the baseline, each with its batch's time.

        `planned_work` has already tried to read them all.
        """
        chosen = self._selection.chosen
        for batch_id, damage in sorted(self._selection.plans.damaged.items()):
            planned_at = time_of_batch(batch_id)
            is_selected = chosen.batches is None or batch_id in chosen.batches
            if (
                is_selected
                and self._since < planned_at < math.inf
                and chosen.admits_time(planned_at)
            ):
                yield planned_at, damage


def _time_of(baseline: Baseline, own_runs: Sequence[Run]) -> float:
    """Return the logical time of a baseline's latest run, or minus infinity if it has no runs.

    If its configurations give no times, its runs or the time when it was generated are used.
    """
    measured = [item for item in baseline.configurations if not item.is_hand_written]
    times = [time for item in measured if (time := item.logical_time or item.submitted_at)]
    times = times or [run.record.order for run in own_runs]
    if measured and not times and baseline.generated_at:
        return baseline.generated_at.timestamp()
    return max(times, default=-math.inf)
