"""A tuning's file, `.llmb/tunings/UID/ID.json`: its candidates and its limits.

The rounds are the counts in its batch, and the evidence stays in the runs.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.config.placement import Placement
from llmb_run.runs import records
from llmb_run.runs.batch import JobDescription
from llmb_run.runs.store import Store
from llmb_run.runs.tags import is_tuning_tag


@dataclass(frozen=True)
class Candidate:
    """One way to run the job."""

    # What tells it from the other candidates.
    settings: dict[str, object]
    # The job in full, as `submit` would send it.
    job: JobDescription
    # The overrides that make a brief trial of it.
    trial: dict[str, bool | int]
    # All the parameters and resources of the job, by which a change between two rounds shows.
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
    budget_device_hours: float
    trial_time_s: int
    slurm_extras: dict[str, str | None] = field(default_factory=dict)

    @property
    def placement(self) -> Placement:
        return Placement.of(self.slurm_extras)

    # Both are None until it starts. The id is also the tag of its runs.
    id: str | None = None
    batch: str | None = None

    @property
    def scale(self) -> int:
        return self.candidates[0].job["scale"]


def save(store: Store, request: TuningRequest) -> None:
    """Store a tuning that has started."""
    folder = _folder(store)
    folder.mkdir(parents=True, exist_ok=True)
    records.save(folder / f"{request.id}.json", request, durable=True)


def my_tunings(store: Store) -> Iterator[TuningRequest]:
    """The user's own, the newest first."""
    for path in sorted(_folder(store).glob("*.json"), reverse=True):
        if is_tuning_tag(path.stem):
            yield records.load(path, TuningRequest, "Restore it, or tune afresh.")


def _folder(store: Store) -> Path:
    return store.private / "tunings" / str(os.getuid())
