"""Running a tuning round by round, within its budget.

Which trials come next is a function of the stored request, the batch and the runs. So a tuning
that is interrupted and resumed sends the same trials as one that is not.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.placement import Placement
from llmb_run.contract.errors import SystemFailure, Warn
from llmb_run.jobs.plan import hint_at_sweeps, warn_of_unused_flags
from llmb_run.jobs.submission import Submitter
from llmb_run.jobs.submit import Listener, Slot, Work, submit
from llmb_run.planning.flags import Flags
from llmb_run.planning.node_sharing import may_share_a_node
from llmb_run.planning.selection import Selection
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.runs.state import CANCELLED
from llmb_run.runs.store import Store
from llmb_run.runs.tags import new_tuning_tag
from llmb_run.tune import record
from llmb_run.tune.budget import Budget
from llmb_run.tune.failures import job_ids, since_last_result
from llmb_run.tune.model import Tuning
from llmb_run.tune.outcome import outcome_of, plan_of
from llmb_run.tune.placement import Placer, TrialGroup
from llmb_run.tune.ranking import FIRST_RUNS
from llmb_run.tune.request import Limits, new_request, resumed_request, trial_jobs
from llmb_run.tune.stops import stop_of
from llmb_run.tune.trials import TuningState, identity_of, standing_of
from llmb_run.tune.watching import Watcher, withdraw

# A candidate that the cluster has failed so often in a row is not out, so the tuning must stop.
_LOST_TRIALS_TO_STOP = 6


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
        on_slurm = cluster.config.traits.takes_sbatch_options
        self._placer = Placer(cluster.config.traits.takes_placement, self._request.placement)
        self._has_no_limit = on_slurm and cluster.slurm.omits("time")

    def plan(self) -> Tuning:
        """The candidates and the budget, and what is spent of it. Nothing is sent."""
        return plan_of(self._budget, self._standing().runs if self._request.batch else [])

    def run(self, progress: TuningProgress) -> Tuning:
        """Send trials until the ranking is settled or the budget is spent."""
        if self._request.batch is None:
            self._start()
        record.save(self._store, self._request)
        standing = self._standing()
        # Whoever resumes may have repaired what made these fail.
        self._forgiven = {run.record.id for run in standing.runs if run.status.ended}
        progress.began(plan_of(self._budget, standing.runs))
        while True:
            standing = self._standing()
            if live := [run for run in standing.runs if not run.status.ended]:
                self._watch(live, standing, self._patience_s(live, standing.batch), progress)
            elif missing := standing.missing():
                self._stop_if_cluster_fails(standing)
                room = self._room(standing)
                if not room:
                    return outcome_of(self._budget, standing, is_settled=False)
                self._try(self._placer.place(missing[0][:room], standing), standing, progress)
            elif counts := standing.next_round():
                self._plan_round(standing.batch, counts)
            else:
                return outcome_of(self._budget, standing, is_settled=True)

    @property
    def _budget(self) -> Budget:
        return Budget(self._cluster, self._request)

    def _start(self) -> None:
        Submitter(self._cluster, self._warn).check(self._jobs)  # a refusal leaves nothing behind
        batch = Batch.create(self._store)
        self._request = replace(self._request, id=new_tuning_tag(), batch=batch.id)
        self._plan_round(batch, dict.fromkeys(range(1, len(self._jobs) + 1), FIRST_RUNS))

    def _standing(self) -> TuningState:
        batch = Batch.named(self._store, str(self._request.batch))
        return standing_of(self._cluster, self._request, batch, self._forgiven, self._warn)

    def _slot(self, number: int, count: int, batch: Batch, chosen: Placement) -> Slot:
        job = self._jobs[number - 1]
        placed = replace(job, placement=job.placement | chosen)
        return Slot(placed, identity_of(number), count, batch)

    def _plan_round(self, batch: Batch, counts: Mapping[int, int]) -> None:
        slots = [self._slot(number, count, batch, Placement()) for number, count in counts.items()]
        batch.plan(
            {slot.identity: (slot.description, slot.count) for slot in slots}, self._request.id
        )

    def _stop_if_cluster_fails(self, standing: TuningState) -> None:
        for number, trials in standing.trials.items():
            lost = since_last_result(trials.failed, trials.good, self._forgiven)
            if len(lost) >= _LOST_TRIALS_TO_STOP and not trials.given_up:
                raise SystemFailure(
                    f"The last {len(lost)} trials of #{number} gave no result, mostly because of "
                    f"failed nodes or preemption: jobs {job_ids(lost)}."
                )

    def _room(self, standing: TuningState) -> int:
        """How many trials may be sent now, if each of them runs to its time limit."""
        affordable = self._budget.room(standing.runs)
        # They would slow each other down, or Slurm would let them all overrun.
        if may_share_a_node(self._cluster, self._jobs) or self._has_no_limit:
            return min(affordable, 1)
        return affordable

    def _try(self, placement: TrialGroup, standing: TuningState, progress: TuningProgress) -> None:
        """Send these trials and wait for them. Those that do not get their nodes stay missing."""
        options = self._placer.placement_of(placement)
        slots = [
            self._slot(number, standing.wanted(number), standing.batch, options)
            for number in placement.numbers
        ]
        submission = submit(
            Work(slots, len(slots)),
            self._cluster,
            self._warn,
            Listener(),
            self._request.id,
            postprocess=False,  # that job could disturb a trial
        )
        sent = submission.sent
        number_of = {identity_of(number): number for number in placement.numbers}
        for run in sent:
            progress.sent(number_of[str(run.record.batch_job)], run)
        if submission.interrupted:
            self._leave(sent)
            raise KeyboardInterrupt
        was_refused = bool(options and submission.refusals)
        # A limit on submissions lifts as the trials that went in end.
        if submission.errors and not sent and not was_refused:
            raise SystemFailure(*submission.errors[0].problems)
        watcher = self._watch(sent, standing, self._patience_s(sent, standing.batch), progress)
        was_missed = was_refused or watcher.gave_up_waiting
        self._placer.learn(placement, sent, was_missed, watcher.waited_s)

    def _patience_s(self, runs: Sequence[Run], batch: Batch) -> float:
        """Only a wait for nodes that a launcher has chosen is cut short."""
        for run in runs:
            planned = batch.jobs[str(run.record.batch_job)]
            sent_with = planned.get("resumed_as", planned)["slurm_extras"]
            if self._placer.has_chosen(Placement.of(sent_with)):
                return self._placer.patience_s
        return math.inf

    def _watch(
        self,
        runs: Sequence[Run],
        standing: TuningState,
        patience_s: float,
        progress: TuningProgress,
    ) -> Watcher:
        spent = self._budget.spent(run for run in standing.runs if run not in runs)
        watcher = Watcher(runs, self._budget, spent, patience_s, self._warn)
        try:
            with progress.waiting(runs) as tick:
                watcher.wait(tick)
        except KeyboardInterrupt:
            self._leave(runs)
            raise
        for run in runs:
            if run.status.state == CANCELLED and not stop_of(run):
                raise SystemFailure(f"Job {run.record.job_id} was cancelled.")
        return watcher

    def _leave(self, runs: Sequence[Run]) -> None:
        """Trials go on after Ctrl-C only if the scheduler has their time limit."""
        if self._has_no_limit:
            withdraw(runs, self._cluster, self._warn)
