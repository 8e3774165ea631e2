"""Runs a tuning round by round, within its budget.

The next trials depend only on the stored request, the batch and the runs. A tuning that is
interrupted and resumed therefore sends the same trials as one that is not.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.placement import Placement
from llmb_run.contract.errors import SystemFailure, Warn
from llmb_run.jobs.run_batch import BatchRunner, Listener, Slot, Work, record_plans
from llmb_run.jobs.submission import Submitter
from llmb_run.planning.allocation import may_share_a_node
from llmb_run.planning.flags import Flags, hint_at_sweeps, warn_of_unused_flags
from llmb_run.planning.selection import Selection
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import CANCELLED, Run
from llmb_run.runs.store import Store
from llmb_run.runs.tags import new_tuning_tag
from llmb_run.tune import record
from llmb_run.tune.model import Tuning
from llmb_run.tune.outcome import outcome_of, plan_of
from llmb_run.tune.placement import Placer, TrialGroup
from llmb_run.tune.ranking import FIRST_RUNS
from llmb_run.tune.record import stop_of
from llmb_run.tune.request import Limits, new_request, resumed_request, trial_jobs
from llmb_run.tune.trials import TuningState, current_state, identity_of, job_ids
from llmb_run.tune.watching import Budget, Watcher, withdraw

# Node failures and preemption never drop a candidate, so the tuning stops after this many in a row.
_MAX_LOST_TRIALS = 6


class Tuner:
    """Plans a new tuning or loads an earlier one, and runs it."""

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
        self._runner = BatchRunner(cluster, warn)
        self._ignored_ids: set[str] = set()
        on_slurm = cluster.config.traits.takes_sbatch_options
        self._placer = Placer(cluster.config.traits.takes_placement, self._request.placement)
        self._has_no_limit = on_slurm and cluster.slurm.omits("time")

    def plan(self) -> Tuning:
        """Return the candidates, the budget and how much of it is spent. Nothing is submitted."""
        return plan_of(self._budget, self._state().runs if self._request.batch else [])

    def run(self, listener: Listener[Tuning]) -> Tuning:
        """Send trials until the ranking is settled or the budget is spent."""
        self._runner = replace(self._runner, listener=listener)
        if self._request.batch is None:
            self._start()
        record.save(self._store, self._request)
        state = self._state()
        # The user may have fixed the cause of earlier failures before resuming.
        self._ignored_ids = {run.record.id for run in state.runs if run.status.ended}
        listener.began(plan_of(self._budget, state.runs))
        while True:
            state = self._state()
            if live := [run for run in state.runs if not run.status.ended]:
                self._watch(live, state)
            elif missing := state.missing():
                self._stop_if_cluster_fails(state)
                room = self._room(state)
                if not room:
                    return outcome_of(self._budget, state, is_settled=False)
                self._try(self._placer.place(missing[0][:room], state), state)
            elif counts := state.next_round():
                self._plan_round(state.batch, counts)
            else:
                return outcome_of(self._budget, state, is_settled=True)

    @property
    def _budget(self) -> Budget:
        return Budget(self._cluster, self._request)

    def _start(self) -> None:
        Submitter(self._cluster, self._warn).check(self._jobs)  # before anything is stored
        batch = Batch.create(self._store)
        self._request = replace(self._request, id=new_tuning_tag(), batch=batch.id)
        self._plan_round(batch, dict.fromkeys(range(1, len(self._jobs) + 1), FIRST_RUNS))

    def _state(self) -> TuningState:
        batch = Batch.named(self._store, str(self._request.batch))
        return current_state(self._runner, self._request, batch, self._ignored_ids)

    def _slot(self, number: int, count: int, batch: Batch, chosen: Placement) -> Slot:
        job = self._jobs[number - 1]
        placed = replace(job, placement=job.placement | chosen)
        return Slot(placed, identity_of(number), count, batch)

    def _plan_round(self, batch: Batch, counts: Mapping[int, int]) -> None:
        slots = [self._slot(number, count, batch, Placement()) for number, count in counts.items()]
        record_plans(slots, self._store, self._request.id)

    def _stop_if_cluster_fails(self, state: TuningState) -> None:
        for number, trials in state.trials.items():
            lost = trials.failed_in_a_row
            if len(lost) >= _MAX_LOST_TRIALS and not trials.given_up:
                raise SystemFailure(
                    f"The last {len(lost)} trials of #{number} failed, mostly because of "
                    f"failed nodes or preemption: jobs {job_ids(lost)}."
                )

    def _room(self, state: TuningState) -> int:
        """Return how many trials may be sent now, assuming that each runs to its time limit."""
        affordable = self._budget.room(state.runs)
        # Trials on one node would slow each other down, and without a limit all could overrun.
        if may_share_a_node(self._cluster, self._jobs) or self._has_no_limit:
            return min(affordable, 1)
        return affordable

    def _try(self, group: TrialGroup, state: TuningState) -> None:
        """Send these trials and wait for them. Those that do not get their nodes stay missing."""
        options = self._placer.placement_of(group)
        slots = [
            self._slot(number, state.wanted(number), state.batch, options)
            for number in group.numbers
        ]
        work = Work(slots, len(slots))
        # A post-processing job could disturb a trial.
        submission = self._runner.submit(work, self._request.id, postprocess=False)
        sent = submission.sent
        if submission.interrupted:
            self._cancel_if_unlimited(sent)
            raise KeyboardInterrupt
        was_refused = bool(options and submission.refusals)
        # If some trials were submitted, a limit on queued jobs clears as they end.
        if submission.errors and not sent and not was_refused:
            raise SystemFailure(*submission.errors[0].problems)
        watcher = self._watch(sent, state)
        was_missed = was_refused or watcher.gave_up_waiting
        self._placer.learn(group, sent, was_missed, watcher.waited_s)

    def _patience_s(self, runs: Sequence[Run], batch: Batch) -> float:
        """Return how long the trials may be queued. There is no limit unless we chose the nodes."""
        for run in runs:
            planned = batch.jobs[str(run.record.batch_job)]
            sent_with = planned.get("resumed_as", planned)["slurm_extras"]
            if self._placer.has_chosen(Placement.of(sent_with)):
                return self._placer.patience_s
        return math.inf

    def _watch(self, runs: Sequence[Run], state: TuningState) -> Watcher:
        spent = self._budget.spent(run for run in state.runs if run not in runs)
        patience_s = self._patience_s(runs, state.batch)
        watcher = Watcher(runs, self._budget, spent, patience_s, self._warn)
        try:
            self._runner.wait(runs, on_tick=watcher.enforce_limits)
        except KeyboardInterrupt:
            self._cancel_if_unlimited(runs)
            raise
        for run in runs:
            if run.status.state == CANCELLED and not stop_of(run):
                raise SystemFailure(f"Job {run.record.job_id} was cancelled.")
        return watcher

    def _cancel_if_unlimited(self, runs: Sequence[Run]) -> None:
        """After Ctrl-C, cancel the trials unless the scheduler enforces their time limit."""
        if self._has_no_limit:
            withdraw(runs, self._cluster, self._warn)
