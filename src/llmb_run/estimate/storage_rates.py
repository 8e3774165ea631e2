"""How fast a job can write and read the install's file system."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

from llmb_run.contract.records import storage
from llmb_run.estimate.matching import recorded_partition
from llmb_run.estimate.model import SourcedFigure
from llmb_run.runs.run import Run
from llmb_run.topology.storage_tiers import needed_for

Direction = Literal["write", "read"]
# The measurements of one node alone, of each node among all, and of all nodes.
_NAMES = {
    "write": (storage.WRITE_ALONE, storage.WRITE, storage.WRITE_TOTAL),
    "read": (storage.READ_ALONE, storage.READ, storage.READ_TOTAL),
}
# What one rank moves. In NVIDIA's sample log for Llama 3.1 8B, eight save 105 GB in 25 s.
_RANK_GB_PER_S = 0.5


@dataclass(frozen=True)
class StorageTests:
    """The storage tests of an install, oldest first, for the jobs of one partition."""

    runs: Sequence[Run]
    install: Path
    partition: str | None

    def gb_per_s(self, direction: Direction, nodes: int, ranks: int) -> SourcedFigure:
        """Return the rate of a whole job, from the latest test with the nearest number of nodes."""
        tests = [
            test
            for run in reversed(self.runs)
            if run.record.workload == storage.WORKLOAD
            and run.result
            and not run.fault
            and recorded_partition(run) == self.partition
            and (test := self._of_run(run, direction, nodes))
        ]
        if tests:
            return max(tests, key=lambda test: min(test[0], nodes))[1]
        rate = min(getattr(needed_for(0, nodes), direction), ranks * _RANK_GB_PER_S)
        return SourcedFigure.assumed(rate, f"storage that {direction}s {rate:.3g} GB/s")

    def _of_run(
        self, run: Run, direction: Direction, nodes: int
    ) -> tuple[int, SourcedFigure] | None:
        """Return how many nodes a run has tested, and the rate that follows for `nodes`."""
        assert run.result
        measurements = run.result.measurements
        alone, together, total = (
            [
                item.value
                for item in measurements
                if item.name == name
                and item.value > 0
                and self._holds_runs(item.labels.get("path"))
            ]
            for name in _NAMES[direction]
        )
        # One of an acceptance's jobs reports for the nodes of all.
        tested = len(together or alone) or len(run.result.nodes)
        if total:
            # More nodes may get more from the file system, but no test has shown it.
            rate = max(total)
            if nodes < tested:
                rate = min(rate, nodes * median(alone or together or [rate / tested]))
        elif together or alone:  # each node has a disk of its own, and a save waits for the slowest
            rate = nodes * min(together or alone)
        else:
            return None
        source = f"storage that {direction}s {rate:.3g} GB/s, by a test on {tested} node(s)"
        return tested, SourcedFigure(rate, "scaled", source, [str(run.record.job_id)])

    def _holds_runs(self, label: object) -> bool:
        """Whether a tested folder is on the file system that checkpoints are written to."""
        path = Path(str(label))
        if path == self.install:
            return True
        # Any other folder is left untouched, since it may be a mount that hangs.
        with contextlib.suppress(OSError):
            is_related = self.install.is_relative_to(path) or path.is_relative_to(self.install)
            return is_related and path.stat().st_dev == self.install.stat().st_dev
        return False
