"""Querying sacct and squeue, and matching their rows to runs, even those with no job id."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from llmb_run.config.resources import seconds
from llmb_run.runs.ledger import job_ids_near
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.run import ENDED, PENDING, Run, Status
from llmb_run.schedulers.slurm.client import SlurmFailure, ask_slurm, classify, cluster_names
from llmb_run.schedulers.slurm.controller import SlurmHandle, owner_of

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
# How long after its run is recorded an outside recipe's job may still reach the controller.
_MAX_SUBMISSION_S = 600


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


@dataclass(frozen=True)
class JobSearch:
    """The recent jobs of the users who submitted some runs."""

    rows: list[JobRow]
    controller_answered: bool

    @classmethod
    def around(cls, runs: Sequence[Run], cluster_flags: Sequence[str]) -> "JobSearch":
        """Ask by user and not by name, since a site's plugin may rename every job."""
        users = ",".join(sorted({str(owner_of(run)) for run in runs}))
        times = [run.record.submitted_at for run in runs]
        queued, error = query(*SQUEUE, *cluster_flags, f"--user={users}")
        accounted, _ = query(
            *SACCT,
            *cluster_flags,
            f"--user={users}",
            f"--starttime={_slurm_time(min(times) - CLOCK_SKEW_S)}",
            f"--endtime={_slurm_time(max(times) + _MAX_SUBMISSION_S)}",
        )
        return cls([*queued, *accounted], controller_answered=error is None)

    def job_id_of(self, run: Run, taken: Collection[str] = ()) -> str | None:
        """Return the id of the run's job, if it is in these rows or has written to its directory.

        `taken` are ids that have just been found for other runs.
        """
        handle = SlurmHandle.of(run)
        if handle.workdir is None:
            return None
        in_workdir = [
            row
            for row in self.rows
            if row.works_in(handle.workdir) and row.status.job_id not in run.record.earlier_job_ids
        ]
        if not run.native:
            # A recipe's jobs share a directory, and its repeats a name. Order tells them apart.
            named = [row for row in in_workdir if str(handle.name) in row.name_and_workdir]
            return min(set(_sent_since(run, named)).difference(taken), key=int, default=None)
        candidates = [row for row in in_workdir if not _is_from_deleted_run(row, run)]
        if candidates:
            newest = max(candidates, key=lambda row: (row.submitted_at, int(_id_of(row))))
            return _id_of(newest)
        reported = run.script_status()
        return reported.job_id if reported else None

    def suspects_of(self, run: Run) -> list[str]:
        """Return the live jobs that a self-submitting recipe may have created for this run."""
        return _sent_since(run, [row for row in self.rows if row.is_live])


def settle_cluster(run: Run) -> bool:
    """If Slurm had a choice of clusters, record in the run's handle which one has its job.

    Returns False if a cluster that may have the job did not respond.
    """
    handle = SlurmHandle.of(run)
    if handle.cluster_choice is None or handle.workdir is None:
        return True
    names = cluster_names(handle.cluster_choice)
    have_all_answered = bool(names)
    for name in names:
        there = replace(handle, cluster=name)
        search = JobSearch.around([run], there.cluster_flags)
        # An id from the run's own files does not say which cluster assigned it.
        job_id = search.job_id_of(run)
        if any(_id_of(row) == job_id and row.works_in(handle.workdir) for row in search.rows):
            run.record = replace(run.record, handle=there.to_json())
            return True
        have_all_answered &= search.controller_answered
    return have_all_answered


def _sent_since(run: Run, rows: Sequence[JobRow]) -> list[str]:
    """Return the ids of the jobs submitted just after this run that belong to no other run."""
    after_job_id = SlurmHandle.of(run).after_job_id
    # Slurm keeps whole seconds.
    job_ids = [
        _id_of(row)
        for row in rows
        if -2 < row.submitted_at - run.record.submitted_at < _MAX_SUBMISSION_S
        and int(_id_of(row)) > after_job_id
    ]
    recorded = job_ids_near(run, _MAX_SUBMISSION_S) if job_ids else set()
    return [job_id for job_id in dict.fromkeys(job_ids) if job_id not in recorded]


def _is_from_deleted_run(row: JobRow, run: Run) -> bool:
    """Whether the job is older than the run, and has ended without a trace in its directory."""
    is_older = row.submitted_at < run.record.submitted_at
    return is_older and not row.is_live and not run.log_of(_id_of(row)).exists()


def _id_of(row: JobRow) -> str:
    return str(row.status.job_id)


def _slurm_time(epoch: float) -> str:
    return f"{datetime.fromtimestamp(epoch):%Y-%m-%dT%H:%M:%S}"
