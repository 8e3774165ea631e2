"""A copy of each record under `.llmb/ledger`, which outlives the deletion of a run's directory.

The scheduler may still have a deleted run's job. With the copy, that job is not sent again, and
its directory is not given to a new run.
"""

import os
from pathlib import Path

from llmb_run.runs.record import RECORD_FILE, write_record
from llmb_run.runs.run import Run
from llmb_run.runs.store import load_run


def ledger_dir(run_dir: Path) -> Path:
    """The folder that holds the copy of a run's record. It can be loaded as a run."""
    workload, _, experiment, number = run_dir.parts[-4:]
    return _ledger_of(run_dir) / workload / experiment / number


def enter(run: Run) -> None:
    """Store the run's record as it is now."""
    folder = ledger_dir(run.dir)
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder, run.record)


def withdraw(run: Run) -> None:
    """Forget a run that the scheduler has not taken. Its number stays used."""
    (ledger_dir(run.dir) / RECORD_FILE).unlink(missing_ok=True)


def last_number(experiment_dir: Path) -> int:
    """The highest number that a run of this experiment has had, or 0."""
    entries = ledger_dir(experiment_dir / "0").parent.glob("*")
    return max((int(entry.name) for entry in entries if entry.name.isdecimal()), default=0)


def job_ids_near(run: Run, seconds: float) -> set[str]:
    """The job ids of the runs that were submitted within `seconds` of this one."""
    found = map(load_run, _ledger_of(run.dir).glob("*/*/*"))
    records = [other.record for other in found if isinstance(other, Run)]
    return {
        record.job_id
        for record in records
        if record.job_id and abs(record.submitted_at - run.record.submitted_at) <= seconds
    }


def deleted_runs(install: Path) -> list[Run]:
    """The copies of the records whose run directories have been deleted."""
    found = []
    for folder in install.glob(".llmb/ledger/*/*/*"):
        workload, experiment, number = folder.parts[-3:]
        run_dir = install / "workloads" / workload / "experiments" / experiment / number
        if not os.path.lexists(run_dir / RECORD_FILE):
            found.append(load_run(folder))
    return [copy for copy in found if isinstance(copy, Run)]


def _ledger_of(run_dir: Path) -> Path:
    """Return the ledger's folder. A ledger entry is as deep in the install as its run."""
    return run_dir.parents[4] / ".llmb" / "ledger"
