"""The driver that sends a batch of jobs and waits for it.

`submit`, `accept` and `tune` all use it. They only decide which jobs to send next.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import LlmbError, SystemFailure, Warn
from llmb_run.contract.grouping import grouped
from llmb_run.jobs.tally import Tally, tallies
from llmb_run.jobs.tracking import by_scheduler, refresh
from llmb_run.planning.job import Job
from llmb_run.runs.batch import Batch, JobDescription
from llmb_run.runs.run import COMPLETING, RUNNING, Run
from llmb_run.runs.store import Damage, Store
from llmb_run.runs.tags import check_tag
from llmb_run.schedulers import interrupt
from llmb_run.schedulers.base import Halted, Refused

_Plan = TypeVar("_Plan")


@dataclass(frozen=True)
class Slot:
    """One run to submit: its job, and its place in a batch."""

    job: Job
    # The job's key in the batch. It stays the same even if a resume changes the job's flags.
    identity: str
    # How many runs of this job the batch should have.
    count: int
    # None to start a new batch.
    batch: Batch | None = None

    @cached_property
    def description(self) -> JobDescription:
        return cast(JobDescription, self.job.describe())


@dataclass(frozen=True)
class Work:
    """The jobs to submit and, in a resume, the runs that are not submitted again."""

    slots: Sequence[Slot]
    # How many jobs are wanted, and how many of those are finished, queued or running.
    total: int
    done: int = 0
    kept: Sequence[Run] = ()
    # A message for each run that is not replaced because it may still be active or valid.
    undecided: Sequence[str] = ()

    @classmethod
    def new(cls, jobs: Sequence[Job]) -> "Work":
        identities = [job.identity() for job in jobs]
        counts = Counter(identities)
        pairs = zip(jobs, identities, strict=True)
        return cls([Slot(job, identity, counts[identity]) for job, identity in pairs], len(jobs))

    @property
    def to_send(self) -> list[Job]:
        return [slot.job for slot in self.slots]


@dataclass
class Submission:
    """The outcome of submitting a batch."""

    sent: list[Run] = field(default_factory=list)
    errors: list[LlmbError] = field(default_factory=list)
    # Why each refused job was refused, by identity. An error that halts the batch is not listed.
    refusals: dict[str, str] = field(default_factory=dict)
    interrupted: bool = False
    # The id of the job that will finalise the results, if there is one.
    postprocessing_job_id: str | None = None


class Listener(Generic[_Plan]):
    """Receives the progress of `submit`, `accept` or `tune`. This base class ignores it."""

    def began(self, plan: _Plan) -> None:
        """An acceptance or a tuning has been recorded, and is about to start or resume."""

    def checked(self, jobs: Sequence[Job]) -> None:
        """The jobs have passed every check, and are about to be submitted."""

    def submitted(self, run: Run) -> None:
        """The scheduler has accepted a job."""

    def failed(self, error: LlmbError) -> None:
        """A job was refused, or the batch cannot continue."""

    def waiting(self, runs: Sequence[Run]) -> AbstractContextManager[Callable[[], None]]:
        """Return a context for the wait. The function it gives is called a few times a second."""
        return nullcontext(lambda: None)

    def step_progress(self, summary: str) -> None:
        """The jobs of the current step have been polled. `summary` is one line on their states."""

    def step_ended(self, summary: str) -> None:
        """The current step is over. `summary` is one line on its outcome."""


@dataclass(frozen=True)
class BatchRunner:
    """Counts a batch's runs, submits jobs and waits for them, and keeps a listener informed."""

    cluster: Cluster
    warn: Warn
    listener: Listener[Any] = field(default_factory=Listener)

    def tally(self, batch: Batch, identities: Iterable[str]) -> list[Tally]:
        """Return the runs of each of these jobs. Raises SystemFailure if any run is in doubt.

        Submit what is missing with the same `batch` object. A job that another launcher submits
        in between is then not submitted twice.
        """
        counted = tallies([(batch, identity) for identity in identities], self.cluster, self.warn)
        if undecided := [problem for tally in counted for problem in tally.undecided]:
            raise SystemFailure(*undecided)
        return counted

    def submit(
        self, work: Work, tag: str | None = None, dump_env: bool = False, postprocess: bool = True
    ) -> Submission:
        """Check all the jobs, and then submit them one at a time.

        This raises only before the first job is sent. Later errors, and Ctrl-C, are reported in
        the returned submission, along with the runs that were submitted.
        """
        from llmb_run.jobs.submission import Submitter  # slow to import, and a wait needs none

        check_tag(tag, {value for job in work.to_send for value in job.known_secrets})
        submitter = Submitter(self.cluster, self.warn, dump_env)
        submitter.check(work.to_send)
        self.listener.checked(work.to_send)
        batches = record_plans(work.slots, Store(self.cluster.config.llmb_install), tag)
        submission = Submission()

        def record_error(error: LlmbError) -> None:
            submission.errors.append(error)
            self.listener.failed(error)

        for problem in work.undecided:
            record_error(SystemFailure(f"Not sent again: {problem}"))
        try:
            with interrupt.deferred():
                for slot in work.slots:
                    job = slot.job
                    interrupt.check()
                    try:
                        run = submitter.submit(job, batches[slot.batch], slot.identity)
                    except Refused as refusal:
                        message = f"{job.name} at scale {job.scale} was not submitted: {refusal}"
                        record_error(SystemFailure(message))
                        if isinstance(refusal, Halted):
                            break
                        submission.refusals[slot.identity] = str(refusal)
                        continue
                    if run is None:
                        self.warn("Another llmb-run is submitting some jobs of the same batch.")
                    else:
                        submission.sent.append(run)
                        self.listener.submitted(run)
        except KeyboardInterrupt:
            submission.interrupted = True
            return submission
        except LlmbError as error:
            record_error(error)
        except OSError as error:
            record_error(SystemFailure.of(error))
        if postprocess:
            submission.postprocessing_job_id = submitter.submit_postprocessing(submission.sent)
        return submission

    def wait(
        self,
        runs: Sequence[Run],
        timeout_s: float | None = None,
        on_tick: Callable[[], None] = lambda: None,
        on_poll: Callable[[list[Damage]], bool] = lambda damaged: False,
    ) -> bool:
        """Wait until every run has ended. Return False if the wait was cut short.

        `on_tick` is called a few times a second. `on_poll` is called after each poll, with the
        runs that turned out to be damaged, and ends the wait by returning True.
        """
        schedulers = [scheduler for scheduler, _ in by_scheduler(runs, self.cluster, self.warn)]
        max_pause_s = max((scheduler.max_poll_interval_s for scheduler in schedulers), default=0)
        began = time.monotonic()
        polled_at = -math.inf
        awaited = list(runs)
        with self.listener.waiting(runs) as update_display:
            while True:
                waited_s = time.monotonic() - began
                is_overdue = timeout_s is not None and waited_s >= timeout_s
                # The longer the jobs take, the less often the scheduler is polled.
                pause_s = min(max_pause_s, 0.5 + waited_s / 20)
                if any(_is_about_to_end(run) for run in runs[-20:]):
                    pause_s = min(pause_s, 1)
                if is_overdue or time.monotonic() >= polled_at + pause_s:
                    damaged = refresh(awaited, self.cluster, self.warn)
                    if on_poll(damaged):
                        return False
                    skipped = {damage.run for damage in damaged}
                    awaited = [run for run in awaited if not (run.status.ended or run in skipped)]
                    polled_at = time.monotonic()
                update_display()
                on_tick()
                if not awaited:
                    break
                if is_overdue:
                    return False
                time.sleep(0.25)
        if not all(run.status.ended for run in runs):
            raise SystemFailure("Some jobs cannot be tracked. The warnings above say why.")
        return True


def record_plans(slots: Sequence[Slot], store: Store, tag: str | None) -> dict[Batch | None, Batch]:
    """Add the jobs to their batches' plans, and return the batch for each `Slot.batch` value."""
    batches = {}
    for group in grouped(slots, lambda slot: slot.batch):
        resumed = group[0].batch
        batch = resumed or Batch.create(store)
        # Describe each job once, however many repeats it has.
        distinct = {slot.identity: slot for slot in group}
        jobs = {identity: (slot.description, slot.count) for identity, slot in distinct.items()}
        batch.plan(jobs, tag)
        batches[resumed] = batch
    return batches


def _is_about_to_end(run: Run) -> bool:
    """Whether the job's script has exited, although the scheduler still lists it as running."""
    if run.status.state not in (RUNNING, COMPLETING):
        return False
    recorded = run.script_status()
    return recorded is not None and recorded.ended
