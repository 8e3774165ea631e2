"""Seeing one step's jobs through: sending them, waiting, and giving up on those that are stuck."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from llmb_run.accept.reading import identity_of, runs_of
from llmb_run.accept.record import AcceptanceAttempt, GivenUp, SentStep
from llmb_run.contract.errors import SystemFailure, Warn
from llmb_run.contract.records.events import EVENTS_FILE
from llmb_run.jobs import tracking
from llmb_run.jobs.submit import Listener, Slot, Work, submit
from llmb_run.planning.job import NativeJob
from llmb_run.runs import state
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.runs.store import Damage, Store
from llmb_run.schedulers.base import Scheduler
from llmb_run.schedulers.node_pool import Unavailable

# The least time that a job may wait for nodes that are busy, and for ones that look free.
_BUSY_GRACE_S = 20
_QUEUE_GRACE_S = 600
# A check that hangs says so itself, unless its node is frozen.
_HANG_GRACE_S = 15
_IMAGE_PULL_S = 600
# Ranks have this many times their hang_timeout_s to load and to meet.
_STARTUP_FACTOR = 3
_NODE_POLL_S = 5


class AcceptanceProgress:
    """Hears how an acceptance is getting on. This one ignores it."""

    def began(self, attempt: AcceptanceAttempt) -> None:
        """An attempt has been started, or taken up again."""

    def waiting(self, step: SentStep, runs: Sequence[Run]) -> None:
        """Called about once a second while a step's jobs are under way."""

    def ended(self, step: SentStep, runs: Sequence[Run]) -> None:
        """A step's jobs have all ended, or been given up."""


class StepRunner:
    """Runs a step, or the rest of one that an earlier launcher began."""

    def __init__(
        self,
        scheduler: Scheduler,
        attempt: AcceptanceAttempt,
        index: int,
        step: SentStep,
        plan_job: Callable[[Sequence[str]], NativeJob],
        warn: Warn,
    ) -> None:
        self._scheduler = scheduler
        self._cluster = scheduler.cluster
        self._store = Store(self._cluster.config.llmb_install)
        self._attempt = attempt
        self._index = index
        self._step = step
        self._plan_job = plan_job
        self._warn = warn
        self._given_up = set(attempt.given_up(index))
        self._runs = runs_of(step, self._store)
        self._running_since: dict[Run, float] = {}
        # When one of the step's jobs was last seen to run.
        self._last_served = time.monotonic()
        self._nodes_polled_at = time.monotonic()

    def run(self, progress: AcceptanceProgress) -> dict[int, Run]:
        """Give the runs by their place in the step."""
        began = time.monotonic()
        self._refresh(tracking.settle)
        self._cancel_leftovers()
        self._forget(state.CANCELLED)  # while no launcher was waiting for it
        live_at_last_refusal = math.inf
        while True:
            self._forget(state.NOT_SUBMITTED)
            unsent = [job for job in self._open_jobs() if job not in self._runs]
            if unsent and len(self._live()) < live_at_last_refusal:
                self._send(unsent)
                self._refresh(tracking.refresh)
                live_at_last_refusal = len(self._live())
            self._stop_if_cancelled()
            if not self._open_jobs():
                break
            progress.waiting(self._step, list(self._runs.values()))
            waited_s = time.monotonic() - began
            # The longer the jobs take, the less often the scheduler is asked.
            time.sleep(min(self._scheduler.max_poll_interval_s, 1 + waited_s / 60))
            self._refresh(tracking.refresh)
            if self._attempt.request.nodes:  # pods that hang run into their own time limit
                self._give_up_on_hung_jobs()
                self._give_up_on_queued_jobs()
        progress.ended(self._step, list(self._runs.values()))
        return self._runs

    def _cancel_leftovers(self) -> None:
        """A launcher may have been killed between giving a job up and cancelling it."""
        given_up = [run for job, run in self._runs.items() if job in self._given_up]
        tracking.refresh(given_up, self._cluster, self._warn)
        if live := [run for run in given_up if run.status.state in (state.PENDING, state.RUNNING)]:
            self._scheduler.cancel(live)

    def _forget(self, job_state: str) -> None:
        """Have the jobs in this state sent again."""
        self._runs = {
            job: run
            for job, run in self._runs.items()
            if job in self._given_up or run.status.state != job_state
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

    def _refresh(self, refresh: Callable[..., list[Damage]]) -> None:
        self._given_up |= set(self._attempt.given_up(self._index))  # by a second launcher
        if damaged := refresh(list(self._live().values()), self._cluster, self._warn):
            raise SystemFailure(damaged[0].message)

    def _send(self, jobs: Sequence[int]) -> None:
        batch = Batch.named(self._store, self._step.batch)
        groups = self._step.groups
        slots = [Slot(self._plan_job(groups[job]), identity_of(job), 1, batch) for job in jobs]
        submission = submit(
            Work(slots, len(slots)),
            self._cluster,
            self._warn,
            Listener(),
            self._attempt.id,
            postprocess=False,  # that job would disturb a node that is being measured
        )
        if submission.interrupted:
            raise KeyboardInterrupt
        stored = runs_of(self._step, self._store)
        self._runs |= {
            job: stored[job]
            for job in jobs
            if job in stored and stored[job].status.state != state.CANCELLED
        }
        # A limit lifts as our jobs end. A refusal is about some nodes, unless none was ever taken.
        is_about_nodes = len(submission.refusals) == len(submission.errors)
        can_go_on = self._live() or (is_about_nodes and (self._runs or self._index))
        if submission.errors and not can_go_on:
            raise SystemFailure(*dict.fromkeys(submission.errors[-1].problems))
        for job in jobs:
            if refusal := submission.refusals.get(identity_of(job)):
                reason = Unavailable("other", f"its job was refused: {' '.join(refusal.split())}")
                self._give_up({job: GivenUp(skipped=dict.fromkeys(groups[job], reason))})

    def _stop_if_cancelled(self) -> None:
        for job, run in self._runs.items():
            if run.status.state == state.CANCELLED and job not in self._given_up:
                raise SystemFailure(f"Job {run.record.job_id} was cancelled.")

    def _give_up_on_hung_jobs(self) -> None:
        now = time.monotonic()
        hung = {}
        for job, run in self._live().items():
            if run.status.state not in (state.RUNNING, state.COMPLETING):
                continue
            self._last_served = now
            running_s = now - self._running_since.setdefault(run, now)
            if running_s > self._longest_wait_s(job, run):
                hung[job] = GivenUp(hung_for_s=round(running_s))
        self._give_up(hung)

    def _longest_wait_s(self, job: int, run: Run) -> float:
        planned = self._plan_job(self._step.groups[job])
        limit_s: float = run.record.params["hang_timeout_s"]
        if not planned.is_check:
            if (run.dir / EVENTS_FILE).exists():  # the ranks now watch each other
                return planned.allocation.time_limit_s + _QUEUE_GRACE_S
            limit_s *= _STARTUP_FACTOR
        if self._cluster.container(planned.recipe.key):
            limit_s += _IMAGE_PULL_S
        return limit_s + _HANG_GRACE_S

    def _give_up_on_queued_jobs(self) -> None:
        now = time.monotonic()
        queued = {
            job: run for job, run in self._live().items() if run.status.state == state.PENDING
        }
        if not queued or now < self._nodes_polled_at + _NODE_POLL_S:
            return
        self._nodes_polled_at = now
        request = self._attempt.request
        try:
            pool = self._scheduler.node_pool(request.partition, request.reservation)
        except SystemFailure as error:  # the controller may be back by the next look
            self._warn(str(error))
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
            if not skipped and now - self._last_served > max(request.queue_time_s, _QUEUE_GRACE_S):
                detail = f"its job stayed in the queue ({run.status.reason or 'no reason'})"
                skipped = dict.fromkeys(nodes, Unavailable("busy", detail))
            if skipped:
                stuck[job] = GivenUp(skipped=skipped)
        self._give_up(stuck)

    def _give_up(self, reasons: Mapping[int, GivenUp]) -> None:
        """The reason is stored first, so that a later launcher does not send the job again."""
        live = [run for job, run in self._live().items() if job in reasons]
        for job, why in reasons.items():
            self._attempt.give_up(self._index, job, why)
            self._given_up.add(job)
        if live:
            self._scheduler.cancel(live)
