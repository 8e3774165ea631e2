"""The runs that a command's filters select, which were submitted together, and what was planned."""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError, Warn, ignore
from llmb_run.contract.grouping import grouped
from llmb_run.jobs.tracking import current_records
from llmb_run.report.filters import Filter
from llmb_run.report.model import Identity
from llmb_run.report.standing import Standings
from llmb_run.runs.batch import Batch, BatchJob
from llmb_run.runs.run import Run
from llmb_run.runs.store import Damage, Records, Store

# The longest pause between the jobs of one `submit`.
_MAX_PAUSE_S = 300
_RUN_PATH = re.compile(
    r"/workloads/(?P<workload>[^/]+)(?:/experiments(?:/(?P<name>[^/]+)(?:/[^/]+)?)?)?$"
)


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


@dataclass(frozen=True)
class RunSelection:
    """The records of an install or an archive, and the filter to apply to them."""

    records: Records
    chosen: Filter
    # None for an archive.
    store: Store | None = None

    @classmethod
    def of_install(cls, cluster: Cluster, chosen: Filter, warn: Warn) -> "RunSelection":
        """Load an install's records, with the current state of their jobs."""
        return cls(current_records(cluster, warn), chosen, Store(cluster.config.llmb_install))

    @cached_property
    def runs(self) -> list[Run]:
        """The runs that match the filter."""
        return self.chosen.apply(self.records.runs)

    @cached_property
    def plans(self) -> Plans:
        return Plans(self.store, self.records)

    @cached_property
    def standings(self) -> Standings:
        """What the install's acceptances say about each part. An archive has none."""
        return Standings.of(self.store.install, ignore) if self.store else Standings()

    def planned_work(self, after: float) -> Iterator[PlannedWork]:
        """Yield the jobs planned after a logical time, in the batches that match the filter."""
        for batch_id in self.plans.batch_ids(after):
            for work in self.plans.of(batch_id):
                is_selected = self.chosen.admits_batch(batch_id, work.batch.tag)
                if is_selected and self.chosen.admits_time(work.planned_at):
                    yield work

    def damaged(self) -> Iterator[Damage]:
        """Yield the unreadable records, except those that the filter certainly excludes."""
        for damage in self.records.damaged:
            if damage.run:
                is_selected = self.chosen.admits_record(damage.run)
            else:
                is_selected = self._may_be_selected(damage.path)
            if is_selected:
                yield damage

    def is_older(self, folder: Path, than: float) -> bool:
        """Whether an unreadable run is certainly no newer than a logical time.

        Run directories are numbered in order, so a readable one with a higher number shows this.
        """
        if not folder.name.isdecimal():
            return False
        return any(
            int(run.dir.name) > int(folder.name) and run.record.order <= than
            for run in self._by_parent.get(folder.parent, [])
        )

    def _may_be_selected(self, path: Path) -> bool:
        chosen = self.chosen
        parts = _RUN_PATH.search(path.as_posix())
        if parts and not chosen.may_admit_workload(parts["workload"]):
            return False
        identity = _identity_in(path)
        if identity and not chosen.admits(identity):
            return False
        if self.is_older(path, than=math.nextafter(chosen.since, -math.inf)):
            return False
        work = self._work_by_damaged_path.get(path)
        return work is None or chosen.admits_batch(work.batch.id, work.batch.tag)

    @cached_property
    def _work_by_damaged_path(self) -> dict[Path, PlannedWork]:
        if self.chosen.tags is None and self.chosen.batches is None:
            return {}
        return {
            damage.path: work
            for batch_id in self.plans.batch_ids(after=-math.inf)
            for work in self.plans.of(batch_id)
            for damage in work.damaged
        }

    @cached_property
    def _by_parent(self) -> dict[Path, list[Run]]:
        by_parent: dict[Path, list[Run]] = {}
        for run in self.records.runs:
            if run.dir.name.isdecimal():
                by_parent.setdefault(run.dir.parent, []).append(run)
        return by_parent


def identity_of(damage: Damage) -> Identity | None:
    """Return what an unreadable run ran, if its record or its path shows that."""
    return damage.run.identity if damage.run else _identity_in(damage.path)


def _identity_in(path: Path) -> Identity | None:
    parts = _RUN_PATH.search(path.as_posix())
    if not parts or not parts["name"]:
        return None
    workload = parts["workload"]
    name = re.fullmatch(rf"{re.escape(workload)}_(.+)_([^_]+)_gpus(\d+)", parts["name"])
    return (workload, name[1], name[2], int(name[3])) if name else None
