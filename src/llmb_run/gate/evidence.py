"""What is on record, and which of it is newer than a baseline."""

import math
from collections.abc import Iterator
from functools import cached_property

from llmb_run.gate.baseline import Baseline
from llmb_run.gate.matching import folded
from llmb_run.report.selection import RunSelection as RunSelection
from llmb_run.report.selection import identity_of as identity_of
from llmb_run.report.submissions import PlannedWork, time_of_batch
from llmb_run.runs.run import Run
from llmb_run.runs.store import Damage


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
        return list(self._evidence.planned_work(after=self._time))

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
