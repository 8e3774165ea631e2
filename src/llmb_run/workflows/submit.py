"""Submitting a batch, and keeping count of exactly what went in."""

import signal
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.errors import LlmbError, SystemFailure
from llmb_run.launch.scheduler import Halted, Refused
from llmb_run.launch.submission import Submitter
from llmb_run.planning.job import Job
from llmb_run.runs.batch import Batch, BatchJob
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store
from llmb_run.runs.tags import check_tag


@dataclass(frozen=True)
class Work:
    """The jobs of a batch, and which of them are still to be sent."""

    planned: Sequence[Job]
    to_send: Sequence[Job]
    # When a batch is resumed: that batch, and its runs that are done or under way.
    batch: Batch | None = None
    kept: Sequence[Run] = ()

    @classmethod
    def new(cls, jobs: Sequence[Job]) -> "Work":
        return cls(planned=jobs, to_send=jobs)


@dataclass
class Submission:
    """How sending a batch went."""

    batch: Batch
    sent: list[Run] = field(default_factory=list)
    errors: list[LlmbError] = field(default_factory=list)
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
) -> Submission:
    """Check all the jobs, and then send them one after the other.

    An error is raised only while nothing has been sent. Later errors, and Ctrl-C, are in the
    returned submission, beside the runs that went in.
    """
    check_tag(tag)
    submitter = Submitter(cluster, warn, dump_env)
    submitter.check(work.to_send)
    listener.checked(work.to_send)
    batch = work.batch or Batch.create(Store(cluster.config.llmb_install))
    batch.plan(_counted(work.planned), tag)

    submission = Submission(batch)

    def record_error(error: LlmbError) -> None:
        submission.errors.append(error)
        listener.failed(error)

    try:
        with _first_interrupt_deferred() as interrupt:
            for job in work.to_send:
                try:
                    run = submitter.submit(job, batch)
                except Refused as refusal:
                    message = f"{job.name} at scale {job.scale} was not submitted: {refusal}"
                    record_error(SystemFailure(message))
                    if isinstance(refusal, Halted):
                        break
                else:
                    if run is None:
                        warn("Another llmb-run is sending the same batch, and has taken some jobs.")
                    else:
                        submission.sent.append(run)
                        listener.submitted(run)
                if interrupt.is_set():
                    raise KeyboardInterrupt
    except KeyboardInterrupt:
        submission.interrupted = True
        return submission
    except LlmbError as error:
        record_error(error)
    except OSError as error:
        record_error(SystemFailure.of(error))
    submission.postprocessing_job_id = submitter.submit_postprocessing(submission.sent)
    return submission


def _counted(jobs: Sequence[Job]) -> dict[str, BatchJob]:
    identities = [job.identity() for job in jobs]
    counts = Counter(identities)
    return {
        identity: cast(BatchJob, {**job.describe(), "count": counts[identity]})
        for identity, job in dict(zip(identities, jobs, strict=True)).items()
    }


@contextmanager
def _first_interrupt_deferred() -> Iterator[threading.Event]:
    """Let the job in hand get its record after Ctrl-C. A second Ctrl-C stops at once."""
    interrupt = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupt  # only the main thread gets signals, or may handle them
        return

    def handle(number: int, frame: object) -> None:
        if interrupt.is_set():
            raise KeyboardInterrupt
        interrupt.set()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, previous)
