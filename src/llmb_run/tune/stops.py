"""Why the launcher has cancelled a trial. It is stored in the trial's directory beforehand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmb_run.runs import records
from llmb_run.runs.run import Run

# A trial that is withdrawn has not failed: its nodes were busy, or the tuning could not go on.
Reason = Literal["time_limit", "requeued", "withdrawn"]


@dataclass(frozen=True)
class Stop:
    """The reason, and how long the trial had held its nodes, which a scheduler may forget."""

    reason: Reason
    held_s: int


def note_stop(run: Run, stop: Stop) -> None:
    """Store it, so that no launcher takes the cancellation for the user's."""
    records.save(_path(run), stop)


def stop_of(run: Run) -> Stop | None:
    """None unless a launcher has cancelled this trial, or has tried to."""
    return records.load_if_present(_path(run), Stop, "Remove it.")


def _path(run: Run) -> Path:
    return run.dir / f".stopped-{run.record.job_id}.json"
