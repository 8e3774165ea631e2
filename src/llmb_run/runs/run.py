"""One run directory. Each file in it has one kind of writer, so none needs a lock."""

import contextlib
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from llmb_run.contract.errors import LaterRelease, UserError
from llmb_run.contract.records.result import Result
from llmb_run.contract.records.spec import NATIVE
from llmb_run.runs import records
from llmb_run.runs.record import (
    RECORD_FILE,
    Record,
    read_record,
    write_record,
)
from llmb_run.runs.result_file import read_result

PENDING, RUNNING, COMPLETED, FAILED = "PENDING", "RUNNING", "COMPLETED", "FAILED"
CANCELLED, TIMEOUT, NODE_FAIL, PREEMPTED = "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"
COMPLETING = "COMPLETING"
# The scheduler has forgotten the job, and the job did not record how it ended.
PURGED = "PURGED"
# The scheduler could not be asked, or would not show the job to this user.
UNKNOWN = "UNKNOWN"
# The run is recorded, but it is not yet known whether the scheduler accepted the job.
SUBMITTING, NOT_SUBMITTED = "SUBMITTING", "NOT_SUBMITTED"

ENDED = frozenset(
    {COMPLETED, FAILED, CANCELLED, TIMEOUT, NODE_FAIL, PREEMPTED, PURGED, NOT_SUBMITTED}
    | {"OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"}
)
STATE_FILE = "state.json"  # a cache, by whoever sees the job end
EXIT_FILE = "exit.json"  # by the job script, at its start and at its end
# Of a run directory in its install: workloads/KEY/experiments/NAME/NUMBER.
_DEPTH = 5
_STATE_AFTER_STOP = {"time_limit": TIMEOUT, "cancelled": CANCELLED}


@dataclass(frozen=True)
class Status:
    """What is known of a job at one moment."""

    state: str
    job_id: str | None = None
    elapsed_s: int | None = None
    reason: str | None = None
    # False while a requeue, or an unreachable source, may still change the state.
    settled: bool = True
    # The job has failed, but the scheduler may still have it, and so it can be requeued by hand.
    requeueable: bool = False
    # Why this poll could not confirm the state. It is never stored.
    doubt: str | None = None

    @property
    def ended(self) -> bool:
        return self.settled and self.state in ENDED

    @property
    def was_seen_to_end(self) -> bool:
        """Whether the state may be stored. A job's absence from the scheduler is never stored."""
        return self.ended and self.state not in (PURGED, NOT_SUBMITTED)


@dataclass(frozen=True)
class _StateFile:
    """The content of state.json."""

    status: Status


@dataclass(frozen=True)
class _Exit:
    """The content of exit.json."""

    job_id: str
    exit_code: int | None
    stop: str
    elapsed_s: int | None


class Run:
    """A run directory: its record, its job's state and its result."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.dir = folder
        self.record = record

    @classmethod
    def load(cls, folder: Path) -> "Run":
        return cls(folder, read_record(folder))

    @property
    def native(self) -> bool:
        return self.record.launcher_type == NATIVE

    @property
    def output_dir(self) -> Path:
        return Path(self.record.output_dir) if self.record.output_dir else self.dir

    @property
    def made_in(self) -> Path | None:
        """The install in which the run was made, if its record says."""
        install = self.record.settings.get("cluster_info", {}).get("llmb_install")
        return Path(install) if install else None

    @property
    def origin(self) -> Path | None:
        """The run's directory in that install."""
        return self.made_in.joinpath(*self.dir.parts[-_DEPTH:]) if self.made_in else None

    @property
    def is_copy(self) -> bool:
        """Whether this run is a copy, and the original still exists."""
        origin = self.origin
        try:
            if origin is None or origin.samefile(self.dir):
                return False
            return read_record(origin).id == self.record.id
        except FileNotFoundError:
            return False
        except (UserError, OSError):
            return True  # something is there, and we must not touch it

    @property
    def identity(self) -> tuple[str, str, str, int]:
        """The workload, size, dtype and scale."""
        record = self.record
        return record.workload, record.model_size, record.dtype, record.scale

    @property
    def label(self) -> str:
        record = self.record
        return f"{record.workload}_{record.model_size} {record.dtype} at scale {record.scale}"

    def save(self, **changes: Any) -> None:
        """Change these fields of the record, and store it."""
        self.record = replace(self.record, **changes)
        write_record(self.dir, self.record)

    def discard(self) -> None:
        """Delete a run that the scheduler has certainly not taken."""
        (self.dir / RECORD_FILE).unlink(missing_ok=True)
        shutil.rmtree(self.dir, ignore_errors=True)

    @cached_property
    def status(self) -> Status:
        """The job's state as last known. `jobs.tracking.refresh` brings it up to date."""
        job_id = self.record.job_id
        # Only a cache, so a damaged one is ignored.
        with contextlib.suppress(UserError, OSError):
            stored = records.load_if_present(f"{self.dir}/{STATE_FILE}", _StateFile)
            if (
                stored
                and job_id
                and stored.status.job_id == job_id
                and stored.status.was_seen_to_end
            ):
                return stored.status
        return Status(UNKNOWN if job_id else SUBMITTING, job_id)

    def remember_status(self) -> None:
        """Store the state of an ended job, so that the scheduler need not be asked again.

        If the job has turned out not to have ended, the stored state is removed.
        """
        try:
            records.read_fields(self.dir / STATE_FILE)
        except LaterRelease:
            return
        except (UserError, OSError):
            pass
        # Only a cache: someone who may read the install but not write to it can still look.
        with contextlib.suppress(OSError):
            if self.status.was_seen_to_end:
                records.save(self.dir / STATE_FILE, _StateFile(replace(self.status, doubt=None)))
            else:
                (self.dir / STATE_FILE).unlink(missing_ok=True)

    def go_back_to(self, record: Record) -> None:
        """Take another record, without storing it, and forget the state and result."""
        self.record = record
        self.forget_result()
        with contextlib.suppress(AttributeError):  # it has not been read yet
            del self.status

    def mark_cancelled(self) -> None:
        """Note that the job has been told to end, which may take it minutes."""
        with contextlib.suppress(OSError):  # the job ends anyway
            self._cancel_mark.touch()

    @property
    def is_in_transition(self) -> bool:
        """Whether the job is on its way into the scheduler or out of it."""
        if self.status.ended:
            return False
        return self.status.state in (SUBMITTING, COMPLETING) or self._cancel_mark.exists()

    @property
    def _cancel_mark(self) -> Path:
        return self.dir / f".cancelled-{self.record.job_id}"

    @cached_property
    def result(self) -> Result | None:
        """None until the job has ended."""
        return read_result(self.dir)

    def forget_result(self) -> None:
        """Make `result` read its file again."""
        with contextlib.suppress(AttributeError):  # it has not been read yet
            del self.result

    def script_status(self) -> Status | None:
        """The state in exit.json: RUNNING once the job script has started, then how it ended."""
        try:
            stored = records.load_if_present(f"{self.dir}/{EXIT_FILE}", _Exit)
        except (UserError, OSError):
            return None  # `exit_problem` reports a damaged file
        if stored is None or stored.job_id in self.record.earlier_job_ids:
            return None
        if stored.exit_code is None:
            state = RUNNING
        elif stored.exit_code == 0:
            state = COMPLETED
        else:
            state = _STATE_AFTER_STOP.get(stored.stop, FAILED)
        return Status(state, stored.job_id, stored.elapsed_s, stored.stop or None)

    def exit_problem(self) -> str | None:
        """What is wrong with exit.json, if there is one."""
        try:
            records.load_if_present(self.dir / EXIT_FILE, _Exit)
        except (UserError, OSError) as error:
            return str(error)
        return None

    @property
    def fault(self) -> str | None:
        """Why the run's numbers cannot be used; None for a good run."""
        if self.result and not self.result.valid:
            return str(self.result.invalid_reason)
        if self.status.state != COMPLETED:
            return f"the job is {self.status.state}"
        return None if self.result else "the job produced no result"

    @property
    def failed(self) -> bool:
        """Whether the job has ended without a valid result."""
        # An outside recipe whose log we cannot read has no numbers, yet has not failed.
        unread = self.status.state == COMPLETED and self.result is None and not self.native
        return self.status.ended and self.fault is not None and not unread

    def logs(self) -> list[Path]:
        """Every log of the run. The main log of the current job comes last."""
        job_ids = [*self.record.earlier_job_ids, self.record.job_id]
        main_logs = [path for path in map(self.log_of, job_ids) if path.exists()]
        if self.native:
            return [*sorted(self.output_dir.glob("node-*.log")), *main_logs]
        # NeMo-Run numbers the log of each retry.
        retries = {
            path: int(number)
            for path in self.output_dir.glob(f"log-*_{self.record.job_id}_*.out")
            if (number := path.stem.rpartition("_")[2]).isdecimal()
        }
        return [*main_logs, *sorted(retries, key=retries.__getitem__)]

    @property
    def log(self) -> Path:
        """The main log of the current job, which may not exist yet."""
        if not self.native and (logs := self.logs()):
            return logs[-1]
        return self.log_of(self.record.job_id)

    def log_of(self, job_id: str | None) -> Path:
        return self.output_dir / f"{self.record.scheduler}-{job_id}.out"
