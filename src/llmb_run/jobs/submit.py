"""Submitting a batch, and keeping count of exactly what went in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import LlmbError, SystemFailure, Warn
from llmb_run.jobs.submission import Submitter
from llmb_run.planning.job import Job
from llmb_run.runs.batch import Batch, JobDescription
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store
from llmb_run.runs.tags import check_tag
from llmb_run.schedulers import interrupt
from llmb_run.schedulers.base import Halted, Refused


@dataclass(frozen=True)
class Slot:
    """A run to be made: its job, and the place that it fills in a batch."""

    job: Job
    # The batch knows the job by this, even if a resume has changed its flags.
    identity: str
    # How many runs of the job the batch is to have.
    count: int
    # None for a new batch.
    batch: Batch | None = None

    @cached_property
    def description(self) -> JobDescription:
        return cast(JobDescription, self.job.describe())


@dataclass(frozen=True)
class Work:
    """What is to be sent, and in a resume, what need not or cannot be."""

    slots: Sequence[Slot]
    # How many jobs are wanted, and how many of them are done or under way.
    total: int
    done: int = 0
    kept: Sequence[Run] = ()
    # A problem for each run that is not replaced, because it may be live or good.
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
    """How sending a batch went."""

    sent: list[Run] = field(default_factory=list)
    errors: list[LlmbError] = field(default_factory=list)
    # By its identity, why a job was refused. Not so the one at which the scheduler halted.
    refusals: dict[str, str] = field(default_factory=dict)
    interrupted: bool = False
    # The id of the job that will finalise the results, where there is one.
    postprocessing_job_id: str | None = None


class Listener:
    """Hears of each step of a submission as it happens. This one ignores them."""

    def checked(self, jobs: Sequence[Job]) -> None:
        """The jobs have passed every check, and are about to be sent."""

    def submitted(self, run: Run) -> None:
        """The scheduler has taken a job."""

    def failed(self, error: LlmbError) -> None:
        """A job was refused, or the batch cannot go on."""


def submit(
    work: Work,
    cluster: Cluster,
    warn: Warn,
    listener: Listener,
    tag: str | None = None,
    dump_env: bool = False,
    postprocess: bool = True,
) -> Submission:
    """Check all the jobs, and then send them one after the other.

    An error is raised only while nothing has been sent. Later errors, and Ctrl-C, are in the
    returned submission, beside the runs that went in.
    """
    check_tag(tag, {value for job in work.to_send for value in job.known_secrets})
    submitter = Submitter(cluster, warn, dump_env)
    submitter.check(work.to_send)
    listener.checked(work.to_send)
    batches = _record_plans(work.slots, Store(cluster.config.llmb_install), tag)
    submission = Submission()

    def record_error(error: LlmbError) -> None:
        submission.errors.append(error)
        listener.failed(error)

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
                else:
                    if run is None:
                        warn("Another llmb-run is sending the same batch, and has taken some jobs.")
                    else:
                        submission.sent.append(run)
                        listener.submitted(run)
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


def _record_plans(
    slots: Sequence[Slot], store: Store, tag: str | None
) -> dict[Batch | None, Batch]:
    """Store what is about to be sent. Give the batch for each value of `Slot.batch`."""
    distinct: dict[Batch | None, dict[str, Slot]] = {}
    for slot in slots:
        distinct.setdefault(slot.batch, {})[slot.identity] = slot
    batches = {}
    for resumed, by_identity in distinct.items():
        batch = resumed or Batch.create(store)
        jobs = {identity: (slot.description, slot.count) for identity, slot in by_identity.items()}
        batch.plan(jobs, tag)
        batches[resumed] = batch
    return batches
