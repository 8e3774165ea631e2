"""Each configuration as a monitor sees it: its latest batch, under a name that does not change."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.slow_parts import REPEAT_SPEED
from llmb_run.gate.matching import folded
from llmb_run.gate.verdicts import rank
from llmb_run.report.build import ValidRun, summarise, valid_groups
from llmb_run.report.key import ConfigurationKey, by_setup, setup_of
from llmb_run.report.model import Configuration, JobFinding, RunRequest, Verdict
from llmb_run.report.retests import Retests
from llmb_run.report.selection import PlannedWork, RunSelection, Submissions, identity_of
from llmb_run.runs.run import CANCELLED, Run

RunState = Literal["valid", "failed", "cancelled", "unfinished", "empty", "unsent", "unreadable"]


@dataclass
class Watched:
    """The latest batch of the runs that have one name."""

    # The `placed_request` of its key. Unlike a label, it does not depend on what else has run.
    name: ConfigurationKey
    # The submitted runs, without failed ones that a resume has replaced.
    runs: list[Run] = field(default_factory=list)
    states: Counter[RunState] = field(default_factory=Counter)
    # When the newest run was submitted, and the newest valid one in any batch.
    submitted_at: float | None = None
    last_valid_at: float | None = None
    # The `Record.order` of the newest run.
    order: float = -math.inf
    # None and empty if the batch has no valid run, or if an unreadable run may be newer.
    configuration: Configuration | None = None
    valid: list[ValidRun] = field(default_factory=list)
    findings: list[JobFinding] = field(default_factory=list)
    verdict: Verdict | None = None

    def drop_values(self) -> None:
        self.configuration = None
        self.valid = []


class Watch:
    """The current state of every configuration in the selected runs or the verdicts."""

    def __init__(self, selection: RunSelection, verdicts: Sequence[Verdict], oldest: float) -> None:
        """The values of runs that were submitted before `oldest` are left out."""
        self._selection = selection
        self._submissions = Submissions(selection.runs)
        self._retests = Retests(selection.runs, self._submissions, selection)
        self._name_of = dict(_names(selection.runs))
        latest = map(self._latest, grouped(selection.runs, self._name_of.get))
        self._watched = {item.name: item for item in latest}
        self._add_unsent()
        self.damaged = list(selection.damaged()) + list(selection.plans.damaged.values())
        self._add_damage()
        self._add_verdicts(verdicts)
        for item in self._watched.values():
            if item.configuration and item.configuration.submitted_at < oldest:
                item.drop_values()

    @property
    def configurations(self) -> list[Watched]:
        return list(self._watched.values())

    def open_faults(self) -> Iterator[tuple[Run, JobFinding]]:
        """Yield the faults, however old, that no retest has cleared."""
        for run in self._selection.runs:
            for finding in self._retests.findings(run):
                if finding.is_open_fault:
                    yield run, finding

    def _latest(self, runs: Sequence[Run]) -> Watched:
        batch = self._submissions.latest_batch(runs)
        batch = [run for run in batch if not self._is_replaced(run, batch)]
        valid_times = [run.record.submitted_at for run in runs if run.fault is None]
        watched = Watched(
            name=self._name_of[runs[0]],
            runs=batch,
            states=Counter(map(_state_of, batch)),
            submitted_at=batch[-1].record.submitted_at,
            last_valid_at=valid_times[-1] if valid_times else None,
            order=batch[-1].record.order,
            findings=[finding for run in batch for finding in self._retests.findings(run)],
        )
        # A batch resumed after a config change may mix different work. Use only the newest.
        groups = [group for same in by_setup(batch) for group in valid_groups(same)]
        if groups:
            watched.valid = max(groups, key=lambda group: group[-1][0].record.order)
            setup = setup_of([run for run, _ in watched.valid])
            watched.configuration = summarise(setup, watched.valid, self._retests)
        return watched

    def _is_replaced(self, run: Run, batch: Sequence[Run]) -> bool:
        job_id = self._retests.job_that_replaced(run) if run.failed else None
        return job_id is not None and any(other.record.job_id == job_id for other in batch)

    def _add_unsent(self) -> None:
        """Count the planned jobs that left no run, as when the scheduler refused them."""
        names_by_request: dict[ConfigurationKey, dict[ConfigurationKey, None]] = {}
        for run, name in self._name_of.items():
            names_by_request.setdefault(ConfigurationKey.of_run(run).request, {})[name] = None
        chosen = self._selection.chosen
        for work in self._selection.planned_work(after=chosen.since):
            planned = ConfigurationKey.of_plan(work.job)
            if work.missing_count and chosen.admits(planned.identity):
                # Use the name that has the most of the plan's scheduler options, and no others.
                names = names_by_request.get(planned.request, {})
                fitting = [
                    name for name in names if name.known_resources <= planned.known_resources
                ]
                name = max(
                    fitting, key=lambda name: len(name.known_resources), default=planned.request
                )
                self._count_unsent(work, name)

    def _count_unsent(self, work: PlannedWork, name: ConfigurationKey) -> None:
        watched = self._watched.setdefault(name, Watched(name))
        if any(run.record.batch == work.batch.id for run in watched.runs):
            watched.states["unsent"] += work.missing_count
        elif work.planned_at > watched.order:
            self._watched[name] = Watched(
                name,
                states=Counter({"unsent": work.missing_count}),
                submitted_at=watched.submitted_at,
                last_valid_at=watched.last_valid_at,
                order=watched.order,
            )

    def _add_damage(self) -> None:
        """Drop the values wherever an unreadable run may be newer than the latest batch."""
        for damage in self._selection.damaged():
            identity = identity_of(damage)
            for watched in self._watched.values():
                if not watched.runs or identity not in (None, watched.name.identity):
                    continue
                first = watched.runs[0].record
                if damage.run:
                    record = damage.run.record
                    is_of_batch = record.batch is not None and record.batch == first.batch
                    is_older = record.order < first.order and not is_of_batch
                else:
                    is_older = self._selection.is_older(damage.path, than=first.order)
                if not is_older:
                    watched.states["unreadable"] += 1
                    watched.drop_values()

    def _add_verdicts(self, verdicts: Sequence[Verdict]) -> None:
        """Attach each verdict to its name. If a name has several, keep the worst."""
        if not verdicts:
            return
        by_job = {(run.identity, run.record.job_id): name for run, name in self._name_of.items()}
        by_request = {
            _loose_key(setup_of([run])): self._name_of[run]
            for run in sorted(self._selection.runs, key=lambda run: not run.record.proxy)
        }
        for verdict in verdicts:
            job_id = verdict.job_ids[-1] if verdict.job_ids else ""
            name = by_job.get((verdict.identity, job_id)) or by_request.get(_loose_key(verdict))
            name = name or ConfigurationKey.of(verdict).placed_request
            watched = self._watched.setdefault(name, Watched(name))
            if watched.verdict is None or rank(verdict) < rank(watched.verdict):
                watched.verdict = verdict
            watched.findings += [item for item in verdict.findings if item.check == REPEAT_SPEED]


def _names(runs: Sequence[Run]) -> Iterator[tuple[Run, ConfigurationKey]]:
    """Yield each run with its name, which comes from the first run of its setup.

    If a default changes, the same work needs different flags, but its name must stay the same.
    """
    for same_setup in by_setup(runs):
        first = setup_of(same_setup[:1])
        first = replace(first, resources=setup_of(same_setup).resources)
        name = ConfigurationKey.of(first).placed_request
        for run in same_setup:
            yield run, name


def _loose_key(request: RunRequest) -> ConfigurationKey:
    """Return a name that ignores case and --proxy, since a verdict may lack those."""
    name = ConfigurationKey.of(request).placed_request
    return name._replace(identity=folded(request.identity), proxy=False)


def _state_of(run: Run) -> RunState:
    if run.fault is None:
        return "valid"
    if run.status.state == CANCELLED:
        return "cancelled"
    if run.failed:
        return "failed"
    return "empty" if run.status.ended else "unfinished"
