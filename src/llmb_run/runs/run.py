"""One run directory. Each file in it has one kind of writer, so none needs a lock."""

import contextlib
import shutil
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json, write_json
from llmb_run.contract.result import Result
from llmb_run.contract.spec import NATIVE
from llmb_run.runs.record import (
    RECORD_FILE,
    SCHEMA_VERSION,
    Record,
    read_record,
    read_stored,
    write_record,
)
from llmb_run.runs.result_file import read_result
from llmb_run.runs.state import (
    CANCELLED,
    COMPLETED,
    FAILED,
    RUNNING,
    SUBMITTING,
    TIMEOUT,
    UNKNOWN,
    Status,
)

STATE_FILE = "state.json"  # a cache, by whoever sees the job end
EXIT_FILE = "exit.json"  # by the job script, at its start and at its end
_STATE_AFTER_STOP = {"time_limit": TIMEOUT, "cancelled": CANCELLED}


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
        """The job's state as last known. `workflows.tracking.refresh` brings it up to date."""
        # Only a cache, so a damaged one is as good as none.
        with contextlib.suppress(UserError, KeyError, TypeError):
            stored = self._read(STATE_FILE)
            if stored and self.record.job_id and stored["status"]["job_id"] == self.record.job_id:
                return Status(**stored["status"])
        return Status(UNKNOWN if self.record.job_id else SUBMITTING, self.record.job_id)

    def remember_status(self) -> None:
        """Store the state of an ended job, so that the scheduler need not be asked again."""
        stored = {"schema_version": SCHEMA_VERSION, "status": asdict(self.status)}
        # Only a cache: someone who may read the install but not write to it can still look.
        with contextlib.suppress(OSError):
            write_json(self.dir / STATE_FILE, stored)

    @cached_property
    def result(self) -> Result | None:
        """None until the job has ended."""
        return read_result(self.dir)

    def forget_result(self) -> None:
        """Have `result` read its file again."""
        with contextlib.suppress(AttributeError):  # it has not been read yet
            del self.result

    def script_status(self) -> Status | None:
        """The state in exit.json: RUNNING once the job script has started, then how it ended."""
        stored = self._read(EXIT_FILE)
        if not stored or stored["job_id"] in self.record.earlier_job_ids:
            return None
        if stored["exit_code"] is None:
            state = RUNNING
        elif stored["exit_code"] == 0:
            state = COMPLETED
        else:
            state = _STATE_AFTER_STOP.get(stored["stop"], FAILED)
        return Status(state, stored["job_id"], stored["elapsed_s"], stored["stop"] or None)

    @property
    def fault(self) -> str | None:
        """Why the run's numbers cannot be used; None for a good run."""
        if self.result and not self.result.valid:
            return str(self.result.invalid_reason)
        if self.status.state != COMPLETED:
            return f"the job is {self.status.state}"
        return None if self.result else "the job gave no result"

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

    def _read(self, name: str) -> Json | None:
        try:
            return read_stored(self.dir, name)
        except FileNotFoundError:
            return None
