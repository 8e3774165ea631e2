"""Runs the jobs of one step, and gives up on those that hang or are stuck in the queue."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache

from llmb_run.accept.reading import identity_of, runs_of
from llmb_run.accept.record import AcceptanceAttempt, GivenUp, SentStep
from llmb_run.contract.errors import SystemFailure, UserError
from llmb_run.contract.records.events import EVENTS_FILE, EventReader
from llmb_run.jobs import tracking
from llmb_run.jobs.run_batch import BatchRunner, Slot, Submission, Work
from llmb_run.planning.job import NativeJob
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import CANCELLED, COMPLETING, NOT_SUBMITTED, PENDING, RUNNING, Run
from llmb_run.runs.store import Damage, Store
from llmb_run.schedulers.base import Scheduler, Unavailable
from llmb_run.topology.hostlist import some_nodes

# A run that was cancelled while no launcher was waiting for it, or never queued, is no evidence.
_SUBMIT_AGAIN_IF = (CANCELLED, NOT_SUBMITTED)
# How long a job always waits for busy nodes, and for nodes that look free.
_BUSY_GRACE_S = 20
_QUEUE_GRACE_S = 600
# A check reports its own time-out, unless its node is frozen.
_HANG_GRACE_S = 15
_IMAGE_PULL_S = 600
# Ranks have this many times their hang_timeout_s to start up and rendezvous.
_STARTUP_FACTOR = 3
_NODE_POLL_S = 5


class StepRunner:
    """Runs a step, or the rest of a step that an earlier launcher began.

    A job is identified by its index in the step's groups.
    """

    def __init__(
        self,
        runner: BatchRunner,
        scheduler: Scheduler,
        attempt: AcceptanceAttempt,
        index: int,
        step: SentStep,
        plan_job: Callable[[Sequence[str]], NativeJob],
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._store = Store(runner.cluster.config.llmb_install)
        self._attempt = attempt
        self._index = index
        self._step = step
        self._job = cache(lambda job: plan_job(step.groups[job]))
        self._given_up = set(attempt.given_up(index))
        self._runs = self._latest_runs()
        self._live_after_sending = math.inf
        self._running_since: dict[Run, float] = {}
        # When one of the step's jobs was last seen running.
        self._last_active = time.monotonic()
        self._nodes_polled_at = time.monotonic()
        self._readers: dict[Run, EventReader] = {}
        self._rounds: set[int] = set()

    def run(self) -> dict[int, Run]:
        """Submit the missing jobs, wait until all have ended or been given up, and return them."""
        runner = self._runner
        _raise_if_damaged(tracking.settle(list(self._live().values()), runner.cluster, runner.warn))
        self._cancel_leftovers()
        self._forget(_SUBMIT_AGAIN_IF)
        while self._open_jobs():
            if self._can_send():
                self._send_missing()
            runner.wait(list(self._live().values()), on_poll=self._on_poll)
        runner.listener.step_ended(_outcome_line(self._step, self._runs.values()))
        return self._runs

    def _latest_runs(self) -> dict[int, Run]:
        return {job: runs[-1] for job, runs in runs_of(self._step, self._store).items()}

    def _on_poll(self, damaged: list[Damage]) -> bool:
        """Give up on stuck jobs. Return True if the set of jobs to wait for must change."""
        _raise_if_damaged(damaged)
        given_up_before = len(self._given_up)
        self._given_up |= set(self._attempt.given_up(self._index))  # by a second launcher
        if self._attempt.request.nodes:  # otherwise a hung job is left to its time limit
            self._give_up_on_hung_jobs()
            self._give_up_on_queued_jobs()
        self._forget([NOT_SUBMITTED])
        for job, run in self._runs.items():
            if run.status.state == CANCELLED and job not in self._given_up:
                raise SystemFailure(f"Job {run.record.job_id} was cancelled.")
        if self._open_jobs():
            line = _progress_line(self._step, self._runs.values())
            rounds = self._count_rounds()
            self._runner.listener.step_progress(
                f"{line}; {rounds} round(s) done" if rounds else line
            )
        return len(self._given_up) > given_up_before or self._can_send()

    def _count_rounds(self) -> int:
        """Return how many rounds of pairs the jobs over several nodes have reported so far."""
        if self._attempt.request.stage(self._step.stage).is_solo:
            return 0
        for run in self._live().values():
            reader = self._readers.setdefault(run, EventReader(run.dir))
            with suppress(UserError, OSError):  # it is reported when the evidence is read
                self._rounds.update(
                    event["pair_transfer"]["round"]
                    for event in reader.skim_new()
                    if event["event"] == "pair_transfer" and "pair_transfer" in event
                )
        return len(self._rounds)

    def _cancel_leftovers(self) -> None:
        """Cancel the jobs that a launcher gave up on, but was killed before it could cancel."""
        given_up = [run for job, run in self._runs.items() if job in self._given_up]
        tracking.refresh(given_up, self._runner.cluster, self._runner.warn)
        if live := [run for run in given_up if run.status.state in (PENDING, RUNNING)]:
            self._scheduler.cancel(live)

    def _forget(self, states: Collection[str]) -> None:
        """Drop the runs in these states, so that their jobs are submitted again."""
        self._runs = {
            job: run
            for job, run in self._runs.items()
            if job in self._given_up or run.status.state not in states
        }

    def _open_jobs(self) -> list[int]:
        return [
            job
            for job in range(len(self._step.groups))
            if job not in self._given_up
            and not (job in self._runs and self._runs[job].status.ended)
        ]

    def _live(self) -> dict[int, Run]:
        return {job: self._runs[job] for job in self._open_jobs() if job in self._runs}

    def _unsent(self) -> list[int]:
        return [job for job in self._open_jobs() if job not in self._runs]

    def _can_send(self) -> bool:
        """Whether to submit now. After hitting a limit on queued jobs, wait for one to end."""
        live = len(self._live())
        return bool(self._unsent()) and (live == 0 or live < self._live_after_sending)

    def _send_missing(self) -> None:
        batch = Batch.named(self._store, self._step.batch)
        unsent = self._unsent()
        old_ids = set()
        counted = self._runner.tally(batch, map(identity_of, unsent))
        for job, tally in zip(unsent, counted, strict=True):
            old_ids |= {run.record.id for run in tally.runs}
            if tally.runs and tally.runs[-1].status.state not in _SUBMIT_AGAIN_IF:
                self._runs[job] = tally.runs[-1]  # a second launcher has submitted it
        jobs = self._unsent()
        work = Work([Slot(self._job(job), identity_of(job), 1, batch) for job in jobs], len(jobs))
        # A post-processing job would disturb a node that is being measured.
        submission = self._runner.submit(work, self._attempt.id, postprocess=False)
        if submission.interrupted:
            raise KeyboardInterrupt
        # Reread the batch, since `sent` lacks unconfirmed jobs and those of a second launcher.
        stored = self._latest_runs()
        for job in jobs:
            if job in stored and stored[job].record.id not in old_ids:
                self._runs[job] = stored[job]
        self._live_after_sending = len(self._live())
        self._handle_errors(submission, jobs)

    def _handle_errors(self, submission: Submission, jobs: Sequence[int]) -> None:
        """Give up on the refused jobs. Raises SystemFailure if the step cannot continue."""
        # A limit on queued jobs clears as our jobs end. A refusal is specific to the job's nodes,
        # unless the scheduler has not accepted any job of this attempt.
        is_about_nodes = len(submission.refusals) == len(submission.errors)
        can_continue = self._live() or (is_about_nodes and (self._runs or self._index))
        if submission.errors and not can_continue:
            raise SystemFailure(*dict.fromkeys(submission.errors[-1].problems))
        for job in jobs:
            if refusal := submission.refusals.get(identity_of(job)):
                reason = Unavailable("other", f"its job was refused: {' '.join(refusal.split())}")
                self._give_up({job: GivenUp(skipped=dict.fromkeys(self._step.groups[job], reason))})

    def _give_up_on_hung_jobs(self) -> None:
        now = time.monotonic()
        hung = {}
        for job, run in self._live().items():
            if run.status.state not in (RUNNING, COMPLETING):
                continue
            self._last_active = now
            running_s = now - self._running_since.setdefault(run, now)
            if running_s > self._max_run_time_s(job, run):
                hung[job] = GivenUp(hung_for_s=round(running_s))
        self._give_up(hung)

    def _max_run_time_s(self, job: int, run: Run) -> float:
        planned = self._job(job)
        limit_s: float = run.record.params["hang_timeout_s"]
        if not planned.is_check:
            if (run.dir / EVENTS_FILE).exists():  # the ranks now watch each other
                return planned.allocation.time_limit_s + _QUEUE_GRACE_S
            limit_s *= _STARTUP_FACTOR
        if self._runner.cluster.container(planned.recipe.key):
            limit_s += _IMAGE_PULL_S
        return limit_s + _HANG_GRACE_S

    def _give_up_on_queued_jobs(self) -> None:
        now = time.monotonic()
        queued = {job: run for job, run in self._live().items() if run.status.state == PENDING}
        if not queued or now < self._nodes_polled_at + _NODE_POLL_S:
            return
        self._nodes_polled_at = now
        request = self._attempt.request
        try:
            pool = self._scheduler.node_pool(request.partition, request.reservation)
        except SystemFailure as error:  # the controller may be back by the next poll
            self._runner.warn(str(error))
            return
        unavailable = pool.unavailable if pool else {}
        stuck = {}
        for job, run in queued.items():
            waited_s = time.time() - run.record.submitted_at
            waits_for_busy = waited_s < max(request.queue_time_s, _BUSY_GRACE_S)
            nodes = self._step.groups[job]
            skipped = {
                node: unavailable[node]
                for node in nodes
                if node in unavailable and not (waits_for_busy and unavailable[node].kind == "busy")
            }
            if not skipped and now - self._last_active > max(request.queue_time_s, _QUEUE_GRACE_S):
                detail = f"its job stayed in the queue ({run.status.reason or 'no reason'})"
                skipped = dict.fromkeys(nodes, Unavailable("busy", detail))
            if skipped:
                stuck[job] = GivenUp(skipped=skipped)
        self._give_up(stuck)

    def _give_up(self, reasons: Mapping[int, GivenUp]) -> None:
        """Cancel the jobs. The reason is stored first, so that a resume does not resubmit them."""
        live = [run for job, run in self._live().items() if job in reasons]
        for job, why in reasons.items():
            self._attempt.give_up(self._index, job, why)
            self._given_up.add(job)
        if live:
            self._scheduler.cancel(live)


def _raise_if_damaged(damaged: Sequence[Damage]) -> None:
    if damaged:
        raise SystemFailure(damaged[0].message)


def _progress_line(step: SentStep, runs: Collection[Run]) -> str:
    states = Counter(run.status.state.lower() for run in runs)
    states["not yet sent"] = len(step.groups) - len(runs)
    counts = ", ".join(f"{count} {name}" for name, count in states.items() if count)
    return f"{step.title}; jobs: {counts}"


def _outcome_line(step: SentStep, runs: Collection[Run]) -> str:
    completed = sum(run.fault is None for run in runs)
    line = f"{step.title}; {completed} of {len(step.groups)} job(s) completed"
    return f"{line}; unavailable: {some_nodes(step.skipped)}" if step.skipped else line
