"""The runs of an install or an archive that a command's filters select."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import Warn
from llmb_run.jobs.tracking import current_records
from llmb_run.report.filters import Filter
from llmb_run.report.model import Identity
from llmb_run.report.submissions import PlannedWork, Plans
from llmb_run.runs.run import Run
from llmb_run.runs.store import Damage, Records, Store

_RUN_PATH = re.compile(
    r"/workloads/(?P<workload>[^/]+)(?:/experiments(?:/(?P<name>[^/]+)(?:/[^/]+)?)?)?$"
)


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
