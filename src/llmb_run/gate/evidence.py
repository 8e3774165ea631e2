"""What is on record, and which of it is newer than a baseline."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmb_run.gate.baseline import Baseline
from llmb_run.gate.matching import folded
from llmb_run.report.filters import Filter
from llmb_run.report.model import Identity
from llmb_run.report.retests import Retests
from llmb_run.report.submissions import PlannedWork, Plans, Submissions, time_of_batch
from llmb_run.runs.run import Run
from llmb_run.runs.store import Damage, Records, Store

_PLACE = re.compile(
    r"/workloads/(?P<workload>[^/]+)(?:/experiments(?:/(?P<name>[^/]+)(?:/[^/]+)?)?)?$"
)


@dataclass(frozen=True)
class RunSelection:
    """The records of an install or an archive, and the filter to apply to them."""

    records: Records
    chosen: Filter
    # None for an archive.
    store: Store | None = None

    @cached_property
    def runs(self) -> list[Run]:
        """Those that pass the filter."""
        return self.chosen.apply(self.records.runs)

    @cached_property
    def plans(self) -> Plans:
        return Plans(self.store, self.records)

    def retests(self, submissions: Submissions | None = None) -> Retests:
        return Retests(self.runs, submissions or Submissions(self.runs), self.plans)

    def damaged(self) -> Iterator[Damage]:
        """The damage that the filter is not seen to exclude."""
        for damage in self.records.damaged:
            if damage.run:
                is_wanted = self.chosen.admits_record(damage.run)
            else:
                is_wanted = self._may_be_wanted(damage.path)
            if is_wanted:
                yield damage

    def is_older(self, folder: Path, than: float) -> bool:
        """Whether a run directory is seen to be older than a logical time, as a later number is."""
        if not folder.name.isdecimal():
            return False
        return any(
            int(run.dir.name) > int(folder.name) and run.record.order <= than
            for run in self._by_parent.get(folder.parent, [])
        )

    def _may_be_wanted(self, path: Path) -> bool:
        chosen = self.chosen
        place = _PLACE.search(path.as_posix())
        if place and not chosen.may_admit_workload(place["workload"]):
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
    """What a damaged run ran, if its record or its path tells."""
    return damage.run.identity if damage.run else _identity_in(damage.path)


def _identity_in(path: Path) -> Identity | None:
    place = _PLACE.search(path.as_posix())
    if not place or not place["name"]:
        return None
    workload = place["workload"]
    name = re.fullmatch(rf"{re.escape(workload)}_(.+)_([^_]+)_gpus(\d+)", place["name"])
    return (workload, name[1], name[2], int(name[3])) if name else None


class SinceBaseline:
    """Divides the evidence at a baseline's latest run.

    Values written by hand have no time, so for them every run is current.
    """

    def __init__(self, evidence: RunSelection, baseline: Baseline, all_runs: bool) -> None:
        self._evidence = evidence
        self._baseline = baseline
        references = baseline.configurations
        measured = [item for item in references if not item.is_hand_written]
        self._timeless = {folded(item.identity) for item in references}
        self._timeless -= {folded(item.identity) for item in measured}

        records = evidence.records
        known = [*records.runs, *(damage.run for damage in records.damaged if damage.run)]
        recorded = {run.record.id: run.record.order for run in known}
        run_ids = {run_id for item in measured for run_id in item.run_ids}
        # Whether it was made from other records than these, as on another cluster.
        self.is_foreign = run_ids.isdisjoint(recorded)

        times = [time for item in measured if (time := item.logical_time or item.submitted_at)]
        if not times:  # an older report gives no times, but its runs may still be here
            times = [recorded[run_id] for run_id in run_ids & recorded.keys()]
        if measured and not times and baseline.generated_at:
            times = [baseline.generated_at.timestamp()]
        if all_runs and self.is_foreign:
            times = []
        self._time = max(times, default=-math.inf)

    def is_own(self, run: Run) -> bool:
        """Whether the baseline was made from this run."""
        return self._baseline.includes(run.record.id, run.record.job_id)

    def is_current(self, run: Run) -> bool:
        if folded(run.identity) in self._timeless:
            return True
        return run.record.order > self._time and not self.is_own(run)

    def damaged(self) -> Iterator[Damage]:
        """The damage that may be to a current run."""
        for damage in self._evidence.damaged():
            if damage.run:
                matters = self.is_current(damage.run)
            else:
                identity = identity_of(damage)
                is_timeless = identity is not None and folded(identity) in self._timeless
                matters = is_timeless or not self._evidence.is_older(damage.path, than=self._time)
            if matters:
                yield damage

    @cached_property
    def planned_work(self) -> list[PlannedWork]:
        """What the batches since the baseline planned, as far as the filter admits it."""
        chosen = self._evidence.chosen
        plans = self._evidence.plans
        return [
            work
            for batch_id in plans.batch_ids(after=self._time)
            for work in plans.of(batch_id)
            if chosen.admits_batch(batch_id, work.batch.tag) and chosen.admits_time(work.planned_at)
        ]

    def damaged_plans(self) -> Iterator[tuple[float, Damage]]:
        """The plans since the baseline that cannot be read, each with its batch's time."""
        chosen = self._evidence.chosen
        plans = self._evidence.plans
        for batch_id in plans.batch_ids(after=self._time):
            plans.of(batch_id)  # reading it is what finds the damage
            planned_at = time_of_batch(batch_id)
            if batch_id not in plans.damaged or not chosen.admits_time(planned_at):
                continue
            if chosen.batches is None or batch_id in chosen.batches:
                yield planned_at, plans.damaged[batch_id]
