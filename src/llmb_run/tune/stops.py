"""Why the launcher has cancelled a trial. It is stored in the trial's directory beforehand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmb_run.contract.files import write_json
from llmb_run.runs.records import read_typed
from llmb_run.runs.run import Run

SCHEMA_VERSION = 1

# A trial that is withdrawn has not failed: its nodes were busy, or the tuning could not go on.
Reason = Literal["time_limit", "requeued", "withdrawn"]


@dataclass(frozen=True)
class Stop:
    """The reason, and how long the trial had held its nodes, which a scheduler may forget."""

    reason: Reason
    held_s: int


def note_stop(run: Run, stop: Stop) -> None:
    """Store it, so that no launcher takes the cancellation for the user's."""
    write_json(_path(run), {"schema_version": SCHEMA_VERSION, **vars(stop)})


def stop_of(run: Run) -> Stop | None:
    """None unless a launcher has cancelled this trial, or has tried to."""
    path = _path(run)
    return read_typed(path, Stop, SCHEMA_VERSION, "Remove it.") if path.exists() else None


def _path(run: Run) -> Path:
    return run.dir / f".stopped-{run.record.job_id}.json"
