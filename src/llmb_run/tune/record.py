"""What a tuning stores: its request, and why the launcher cancelled a trial.

The request is in `.llmb/tunings/UID/ID.json`. The rounds are the counts in its batch, and the
results stay in the runs.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from llmb_run.config.placement import Placement
from llmb_run.contract.kinds.main_metric import TOKENS_PER_S
from llmb_run.runs import records
from llmb_run.runs.batch import JobDescription
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store
from llmb_run.runs.tags import is_tuning_tag

# A withdrawn trial has not failed: its nodes were busy, or the tuning could not continue.
StopReason = Literal["time_limit", "requeued", "withdrawn"]


@dataclass(frozen=True)
class Candidate:
    """One way to run the job."""

    # The settings in which it differs from the other candidates.
    settings: dict[str, object]
    # The full-length job, as `submit` would send it.
    job: JobDescription
    # The overrides that turn it into a short trial.
    trial: dict[str, bool | int | float | str]
    # All of the job's parameters and resources, to detect a change between rounds.
    setup: dict[str, object]
    estimated_memory_gb: float | None


@dataclass(frozen=True)
class Skipped:
    """A combination that is not run, and why."""

    settings: dict[str, object]
    reason: str


@dataclass(frozen=True, kw_only=True)
class TuningRequest:
    """What a tuning tries, and what it may spend."""

    candidates: list[Candidate]
    skipped: list[Skipped]
    # The name of the metric that the candidates are ranked by.
    metric: str = TOKENS_PER_S
    budget_device_hours: float
    trial_time_s: int
    slurm_extras: dict[str, str | None] = field(default_factory=dict)
    # Both are None until it starts. The id is also the tag of its runs.
    id: str | None = None
    batch: str | None = None

    @property
    def placement(self) -> Placement:
        return Placement.of(self.slurm_extras)

    @property
    def scale(self) -> int:
        return self.candidates[0].job["scale"]


@dataclass(frozen=True)
class Stop:
    """Why the launcher cancelled a trial, and its run time, which the scheduler may forget."""

    reason: StopReason
    held_s: int


def save(store: Store, request: TuningRequest) -> None:
    """Store a tuning that has started."""
    folder = _folder(store)
    folder.mkdir(parents=True, exist_ok=True)
    records.save(folder / f"{request.id}.json", request, durable=True)


def my_tunings(store: Store) -> Iterator[TuningRequest]:
    """Yield the user's own tunings, newest first."""
    for path in sorted(_folder(store).glob("*.json"), reverse=True):
        if is_tuning_tag(path.stem):
            yield records.load(path, TuningRequest, "Restore it, or start a new tuning.")


def save_stop(run: Run, stop: Stop) -> None:
    """Call this before cancelling a trial, so that no launcher thinks the user cancelled it."""
    records.save(_stop_file(run), stop)


def stop_of(run: Run) -> Stop | None:
    """Return why a launcher cancelled this trial or tried to, or None if none did."""
    return records.load_if_present(_stop_file(run), Stop, "Remove it.")


def _stop_file(run: Run) -> Path:
    return run.dir / f".stopped-{run.record.job_id}.json"


def _folder(store: Store) -> Path:
    return store.private / "tunings" / str(os.getuid())
