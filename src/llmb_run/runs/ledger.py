"""A copy of each record under `.llmb/ledger`, which outlives the deletion of a run's directory.

The scheduler may still have a deleted run's job. With the copy, that job is not sent again, and
its directory is not given to a new run.
"""

from pathlib import Path

from llmb_run.runs.record import RECORD_FILE, write_record
from llmb_run.runs.run import Run


def ledger_dir(run_dir: Path) -> Path:
    """The folder that holds the copy of a run's record. It can be loaded as a run."""
    experiment_dir = run_dir.parent
    workload_dir = experiment_dir.parents[1]
    install = workload_dir.parents[1]
    return install / ".llmb" / "ledger" / workload_dir.name / experiment_dir.name / run_dir.name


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
