"""Running a tuning round by round, within its budget.

Each step is a function of the stored request, the batch and the runs. So a tuning that is
interrupted and resumed sends the same trials as one that is not.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.errors import SystemFailure
from llmb_run.launch.submission import Submitter
from llmb_run.planning.flags import Flags
from llmb_run.planning.node_sharing import may_share_a_node
from llmb_run.planning.selection import Selection
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.runs.state import CANCELLED
from llmb_run.runs.store import Store
from llmb_run.runs.tags import new_tuning_tag
from llmb_run.workflows import tracking
from llmb_run.workflows.plan import hint_at_sweeps, warn_of_unused_flags
from llmb_run.workflows.submit import Listener, Slot, Work, submit
from llmb_run.workflows.tune import record
from llmb_run.workflows.tune.model import Tuning
from llmb_run.workflows.tune.outcome import outcome_of, plan_of
from llmb_run.workflows.tune.request import Limits, new_request, resumed_request, trial_jobs
from llmb_run.workflows.tune.trials import Standing, identity_of, standing_of


class TuningProgress:
    """Hears how a tuning is getting on. This one ignores it."""

    def began(self, plan: Tuning) -> None:
        """The tuning is on record, and its trials are about to be sent."""

    def sent(self, number: int, run: Run) -> None:
        """The scheduler has taken a trial of this candidate."""

    def waiting(self, runs: Sequence[Run]) -> AbstractContextManager[Callable[[], None]]:
        """A context for the wait, with a function that is called a few times a second."""
        return nullcontext(lambda: None)


class Tuner:
    """Plans a tuning, or takes one up again, and runs it."""

    def __init__(
        self,
        cluster: Cluster,
        selection: Selection,
        flags: Flags,
        limits: Limits,
        resume: bool,
        warn: Warn,
    ) -> None:
        flags = flags.with_exports_as_env()
        warn_of_unused_flags(cluster, flags, warn)
        hint_at_sweeps(flags, warn)
        self._cluster = cluster
        self._store = Store(cluster.config.llmb_install)
        self._warn = warn
        request_of = resumed_request if resume else new_request
        self._request = request_of(cluster, selection, flags, limits, warn)
        self._jobs = trial_jobs(cluster, self._request, flags, warn)
        self._forgiven: set[str] = set()

    def plan(self) -> Tuning:
        """The candidates and the budget, and what is spent of it. Nothing is sent."""
        spent = self._standing().spent_device_hours if self._request.batch else 0.0
        return plan_of(self._request, spent)

    def run(self, progress: TuningProgress) -> Tuning:
        """Send trials until the ranking is settled or the budget is spent."""
        if self._request.batch is None:
            self._start()
        record.save(self._store, self._request)
        standing = self._standing()
        # Whoever resumes may have repaired what made these fail.
        self._forgiven = {run.record.id for run in standing.runs if run.status.ended}
        progress.began(plan_of(self._request, standing.spent_device_hours))
        while True:
            standing = self._standing()
            if live := [run for run in standing.runs if not run.status.ended]:
                self._wait(live, progress)
            elif missing := standing.missing():
                room = self._room(standing)
                if not room:
                    return outcome_of(self._request, standing, is_settled=False)
                self._wait(self._send(missing[:room], standing, progress), progress)
            elif counts := standing.next_round():
                self._plan_round(standing.batch, counts)
            else:
                return outcome_of(self._request, standing, is_settled=True)

    def _start(self) -> None:
        Submitter(self._cluster, self._warn).check(self._jobs)  # a refusal leaves nothing behind
        batch = Batch.create(self._store)
        self._request = replace(self._request, id=new_tuning_tag(), batch=batch.id)
        self._plan_round(batch, dict.fromkeys(range(1, len(self._jobs) + 1), 1))

    def _standing(self) -> Standing:
        batch = Batch.named(self._store, str(self._request.batch))
        return standing_of(self._cluster, self._request, batch, self._forgiven, self._warn)

    def _slot(self, number: int, count: int, batch: Batch) -> Slot:
        return Slot(self._jobs[number - 1], identity_of(number), count, batch)

    def _plan_round(self, batch: Batch, counts: Mapping[int, int]) -> None:
        slots = [self._slot(number, count, batch) for number, count in counts.items()]
        batch.plan(
            {slot.identity: (slot.description, slot.count) for slot in slots}, self._request.id
        )

    def _room(self, standing: Standing) -> int:
        """How many trials may be sent now, if each of them runs to its time limit."""
        left = self._request.budget_device_hours - standing.spent_device_hours
        affordable = max(math.floor(round(left / self._request.trial_device_hours, 6)), 0)
        if may_share_a_node(self._cluster, self._jobs):  # they would slow each other down
            return min(affordable, 1)
        return affordable

    def _send(
        self, numbers: Sequence[int], standing: Standing, progress: TuningProgress
    ) -> list[Run]:
        slots = [self._slot(number, standing.wanted(number), standing.batch) for number in numbers]
        submission = submit(
            Work(slots, len(slots)),
            self._cluster,
            self._warn,
            Listener(),
            self._request.id,
            postprocess=False,  # that job could disturb a trial
        )
        number_of = {identity_of(number): number for number in numbers}
        for run in submission.sent:
            progress.sent(number_of[str(run.record.batch_job)], run)
        if submission.interrupted:
            raise KeyboardInterrupt
        # A limit on submissions lifts as the trials that went in end.
        if submission.errors and not submission.sent:
            raise SystemFailure(*submission.errors[0].problems)
        return submission.sent

    def _wait(self, runs: Sequence[Run], progress: TuningProgress) -> None:
        with progress.waiting(runs) as tick:
            tracking.wait(runs, self._cluster, self._warn, tick)
        for run in runs:
            if run.status.state == CANCELLED:
                raise SystemFailure(f"Job {run.record.job_id} was cancelled.")
