"""One run directory. Each file in it has one kind of writer, so none needs a lock."""

import contextlib
import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json, read_json, write_atomically, write_json
from llmb_run.contract.result import RESULT_FILE, Result
from llmb_run.contract.result import SCHEMA_VERSION as RESULT_VERSION
from llmb_run.contract.spec import NATIVE
from llmb_run.contract.summary import with_implied_reports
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

SCHEMA_VERSION = 1
RECORD_FILE = "run.json"  # by the launcher that submits
STATE_FILE = "state.json"  # a cache, by whoever sees the job end
EXIT_FILE = "exit.json"  # by the job script, at its start and at its end
_STATE_AFTER_STOP = {"time_limit": TIMEOUT, "cancelled": CANCELLED}


@dataclass(frozen=True)
class Record:
    """What the launcher knows of a run when it submits it: the content of run.json."""

    id: str
    workload: str
    model_size: str
    dtype: str
    scale: int
    gpu_type: str
    profile: bool
    proxy: bool
    scheduler: str
    launcher_type: str
    framework: str | None
    name: str  # as the scheduler knows the job
    # When the latest submission began, in seconds since the epoch.
    submitted_at: float
    params: Json = field(default_factory=dict)
    # The names in `params` that cannot change the speed of a run.
    incidental_params: list[str] = field(default_factory=list)
    overrides: Json = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    # The content of llmb-config_<JOBID>.yaml, but for its job_info.
    settings: Json = field(default_factory=dict)
    job_id: str | None = None
    earlier_job_ids: list[str] = field(default_factory=list)
    # What the scheduler needs, beside the id, to submit, find and watch the job.
    handle: Json = field(default_factory=dict)
    # Where an outside recipe writes, if not here.
    output_dir: str | None = None
    # The `submit` that made the run, who typed it, and its --tag. None in an older record.
    batch: str | None = None
    user: str | None = None
    tag: str | None = None


class Run:
    """A run directory: its record, its job's state and its result."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.dir = folder
        self.record = record

    @classmethod
    def load(cls, folder: Path) -> "Run":
        stored = _read_record(folder, RECORD_FILE, SCHEMA_VERSION)
        del stored["schema_version"]
        return cls(folder, Record(**stored))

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
        # On one line, since indenting is done in Python and would slow a large batch down.
        stored = json.dumps({"schema_version": SCHEMA_VERSION, **vars(self.record)})
        write_atomically(self.dir / RECORD_FILE, stored + "\n")

    def discard(self) -> None:
        """Delete a run that the scheduler has certainly not taken."""
        (self.dir / RECORD_FILE).unlink(missing_ok=True)
        shutil.rmtree(self.dir, ignore_errors=True)

    @cached_property
    def status(self) -> Status:
        """The job's state as last known. `workflows.tracking.refresh` brings it up to date."""
        # Only a cache, so a damaged one is as good as none.
        with contextlib.suppress(UserError, KeyError, TypeError):
            stored = self._read(STATE_FILE, SCHEMA_VERSION)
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
        """None until the job has ended. Fields that are newer than the run are filled in."""
        try:
            result = _read_result(f"{self.dir}/{RESULT_FILE}")
        except FileNotFoundError:
            return None
        if result.measurements or result.findings:
            return result
        return with_implied_reports(result)  # it may be older than those two fields

    def forget_result(self) -> None:
        """Have `result` read its file again."""
        with contextlib.suppress(AttributeError):  # it has not been read yet
            del self.result

    def is_readable(self, warn: Callable[[str], None]) -> bool:
        """Whether the result, if there is one, can be read. If not, `warn` is told why."""
        job_id = self.record.job_id
        try:
            _ = self.result
        except (UserError, OSError) as error:
            warn(f"Skipped job {job_id}: {error} `llmb-run jobs refresh {job_id}` rebuilds it.")
            return False
        return True

    def script_status(self) -> Status | None:
        """The state in exit.json: RUNNING once the job script has started, then how it ended."""
        stored = self._read(EXIT_FILE, SCHEMA_VERSION)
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

    def _read(self, name: str, version: int) -> Json | None:
        try:
            return _read_record(self.dir, name, version)
        except FileNotFoundError:
            return None


def _read_result(path: str) -> Result:
    # Straight from the bytes takes half the time, which counts over thousands of runs.
    with open(path, "rb", buffering=0) as file, contextlib.suppress(ValidationError):  # noqa: PTH123
        result = _result_reader().validate_json(file.read())
        if result.schema_version == RESULT_VERSION:
            return result
    # This way takes all that Python's JSON does, and tells a damaged file from a later release's.
    try:
        return _result_reader().validate_python(read_json(path, RESULT_VERSION))
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged ({name} is missing or of the wrong type).") from None


@cache
def _result_reader() -> TypeAdapter[Result]:
    return TypeAdapter(Result)


def _read_record(folder: Path, name: str, version: int) -> Json:
    # `jobs` reads three for each run, where pathlib and json would take most of its time.
    return read_json(f"{folder}/{name}", version, _parse)


def _parse(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:
        return json.loads(data)  # also takes a byte order mark, and bytes that were not UTF-8
