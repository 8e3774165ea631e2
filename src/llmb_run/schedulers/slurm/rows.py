"""Querying sacct and squeue, and matching their rows to runs."""

import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from llmb_run.config.resources import seconds
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.run import Run
from llmb_run.runs.state import ENDED, PENDING, Status
from llmb_run.schedulers.slurm.client import ask_slurm
from llmb_run.schedulers.slurm.failures import SlurmFailure, classify
from llmb_run.schedulers.slurm.handle import SlurmHandle

CLOCK_SKEW_S = 120
# A requeue resets a job's submission time, which can then be this much later than the run's.
_MAX_REQUEUE_DELAY_S = 14 * 86400
SACCT = (
    "sacct",
    "--allocations",
    "--duplicates",
    "--noheader",
    "--parsable2",
    "--format=JobIDRaw,State,Elapsed,Submit,JobName,WorkDir",
)
SQUEUE = ("squeue", "--noheader", "--all", "--states=all", "--format=%A|%T %r|%M|%V|%j|%Z")
# A job's name may contain `|` and line breaks, so a row ends only where the next one starts.
_ROW_START = r"(\d+)\|([^|\n]*)\|([^|\n]*)\|(\d[\d:T-]*)\|"
_ROW = re.compile(rf"^{_ROW_START}(.*?)$(?=\n{_ROW_START}|\n?\Z)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class JobRow:
    """One job in sacct or squeue."""

    status: Status
    submitted_at: float
    # NAME|WORKDIR, either of which may contain `|` too.
    name_and_workdir: str

    @property
    def is_live(self) -> bool:
        return self.status.state not in ENDED

    def works_in(self, workdir: str) -> bool:
        return _comparable(self.name_and_workdir).endswith(_comparable(f"|{workdir}"))


def query(*command: str) -> tuple[list[JobRow], str | None]:
    """Return the rows, and an error message if the query failed and so may have missed jobs."""
    result = ask_slurm(*command)
    if not result.ok:
        if classify(result) in (SlurmFailure.UNKNOWN_JOB, SlurmFailure.NO_ACCOUNTING):
            return [], None
        return [], result.error or f"{command[0]} failed."
    rows = []
    for found in _ROW.finditer(result.out):
        job_id, state_and_reason, elapsed, submitted, name_and_workdir = found.groups()[:5]
        job_state, _, reason = state_and_reason.partition(" ")
        status = Status(
            job_state.rstrip("+"),
            job_id,
            seconds(elapsed) if elapsed[:1].isdecimal() else None,
            reason if job_state == PENDING else None,
        )
        rows.append(JobRow(status, _epoch(submitted), name_and_workdir))
    return rows, None


def belongs_to(row: JobRow, run: Run) -> bool:
    """Whether a row with the run's job id is its job. Slurm reuses ids, and users rename jobs."""
    handle = SlurmHandle.of(run)
    delay_s = row.submitted_at - run.record.submitted_at
    if handle.workdir is None:
        # For a job that a recipe submitted, only the submission time is known.
        return -CLOCK_SKEW_S <= delay_s < _MAX_REQUEUE_DELAY_S
    if row.works_in(handle.workdir):
        # No other job works in a run's own directory, however far apart the clocks are.
        if delay_s >= -CLOCK_SKEW_S:
            return True
        return run.native and (row.is_live or run.log_of(row.status.job_id).exists())
    # `scontrol update` can change the directory too.
    name, _, workdir = row.name_and_workdir.rpartition("|")
    is_another_run = Path(workdir).name.isdecimal() and Path(workdir, RECORD_FILE).exists()
    return name == handle.name and abs(delay_s) <= CLOCK_SKEW_S and not is_another_run


def _comparable(text: str) -> str:
    """Reduce a path to the characters that sacct is sure to keep."""
    return re.sub(r"[^A-Za-z0-9/|]", "", text)


def _epoch(text: str) -> float:
    return float(text) if text.isdecimal() else datetime.fromisoformat(text).timestamp()
