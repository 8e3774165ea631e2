"""Which runs were submitted together, and what their batches had planned."""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.grouping import grouped
from llmb_run.runs.batch import Batch, BatchJob
from llmb_run.runs.run import Run
from llmb_run.runs.store import Damage, Records, Store

# The longest pause between the jobs of one `submit`.
_MAX_PAUSE_S = 300


class Submissions:
    """Separates the runs of one `submit` from those of the next, and a batch from its resume.

    Adopted and rebuilt runs may have no batch, so a long pause also ends a submission. Runs for
    which `side` differs, such as a baseline's and later ones, never count as submitted together.
    """

    def __init__(
        self, runs: Sequence[Run], side: Callable[[Run], Hashable] = lambda run: None
    ) -> None:
        self._first_of: dict[Run, Run] = {}
        for batch in grouped(runs, lambda run: (run.record.batch, side(run))):
            first = previous = batch[0]
            for run in batch:
                if run.record.order - previous.record.order > _MAX_PAUSE_S:
                    first = run
                self._first_of[run] = first
                previous = run

    def first_of(self, run: Run) -> Run:
        """Return the first run of this run's submission, which identifies that submission."""
        return self._first_of[run]

    def is_later(self, run: Run, than: Run) -> bool:
        """Whether `run` belongs to another submission, and was submitted after `than`."""
        is_apart = self._first_of[run] is not self._first_of[than]
        return is_apart and run.record.order > than.record.order

    def latest_batch(self, runs: Sequence[Run]) -> list[Run]:
        """Return those of these runs that belong to the batch that began last."""
        batches = grouped(runs, lambda run: run.record.batch or self._first_of[run])
        return max(reversed(batches), key=_began_at)


def _began_at(batch: Sequence[Run]) -> float:
    """Return when a batch began. `jobs resume` updates a run's time, but not its batch's."""
    record = batch[0].record
    if record.batch is not None:
        return min(record.order, time_of_batch(record.batch))
    if all(run.record.earlier_job_ids for run in batch):
        return -math.inf
    return record.order


def time_of_batch(batch_id: str) -> float:
    """Return the logical time in a batch's id, or infinity if the id does not start with one."""
    nanoseconds = re.match(r"\d{19}(?=-)", batch_id)
    return int(nanoseconds[0]) / 1e9 if nanoseconds else math.inf


@dataclass(frozen=True)
class PlannedWork:
    """One job of a batch's plan, with the runs that exist for its repeats."""

    batch: Batch
    job: BatchJob
    runs: list[Run]
    damaged: list[Damage]

    @property
    def planned_at(self) -> float:
        return time_of_batch(self.batch.id)

    @property
    def missing_count(self) -> int:
        """How many repeats were never submitted or have been deleted."""
        return max(0, self.job["count"] - len(self.runs) - len(self.damaged))


class Plans:
    """The plans of an install's batches, read when they are needed. An archive has none."""

    def __init__(self, store: Store | None, records: Records) -> None:
        self._store = store
        self._records = records
        self._read: dict[str, list[PlannedWork]] = {}
        # The plans that could not be read, by batch id.
        self.damaged: dict[str, Damage] = {}

    def batch_ids(self, after: float) -> Iterator[str]:
        """Yield the ids of the batches that began after this time."""
        return (name for name in sorted(self._folders) if after < time_of_batch(name) < math.inf)

    def of(self, batch_id: str | None) -> list[PlannedWork]:
        """Return what a batch planned, or an empty list if its plan is missing or unreadable."""
        if batch_id is None or batch_id not in self._folders:
            return []
        if batch_id not in self._read:
            folder = self._folders[batch_id]
            self._read[batch_id] = []
            try:
                self._read[batch_id] = self._planned_work(Batch(folder))
            except (UserError, OSError) as error:
                self.damaged[batch_id] = Damage(folder, str(error))
        return self._read[batch_id]

    def _planned_work(self, batch: Batch) -> list[PlannedWork]:
        work = []
        for identity, job in batch.jobs.items():
            found = [self._by_folder.get(folder) for folder in set(batch.run_dirs(identity))]
            # A deleted run's directory may have been reused by another batch.
            runs = [run for run in found if isinstance(run, Run) and run.record.batch == batch.id]
            runs.sort(key=lambda run: run.record.order)
            damaged = [damage for damage in found if isinstance(damage, Damage)]
            work.append(PlannedWork(batch, job, runs, damaged))
        return work

    @cached_property
    def _folders(self) -> dict[str, Path]:
        if self._store is None:
            return {}
        return {folder.name: folder for folder in self._store.private.glob("batches/*")}

    @cached_property
    def _by_folder(self) -> dict[Path, Run | Damage]:
        runs = {run.dir: run for run in self._records.runs}
        return {**runs, **{damage.path: damage for damage in self._records.damaged}}
