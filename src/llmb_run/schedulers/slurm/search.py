"""Finding the job of a run for which sbatch returned no id."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from llmb_run.runs.ledger import job_ids_near
from llmb_run.runs.run import Run
from llmb_run.schedulers.slurm.client import cluster_names
from llmb_run.schedulers.slurm.handle import SlurmHandle, owner_of
from llmb_run.schedulers.slurm.rows import CLOCK_SKEW_S, SACCT, SQUEUE, JobRow, query

# How long after its run is recorded an outside recipe's job may still reach the controller.
_MAX_SUBMISSION_S = 600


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
