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

# The workloads whose runs have the figures.
STORAGE_WORKLOADS = ("microbenchmark_storage", "accept_storage")
Direction = Literal["write", "read"]
# The measurements of one node alone, of each node among all, and of all nodes.
_NAMES = {
    "write": (storage.WRITE_ALONE, storage.WRITE, storage.WRITE_TOTAL),
    "read": (storage.READ_ALONE, storage.READ, storage.READ_TOTAL),
}
# In GB/s, for one node and for 128: the lowest tier in NVIDIA's DGX H100 SuperPOD reference design.
_LOWEST_TIER = {"write": (2, 30), "read": (4, 60)}
_TIER_NODES = 128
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
            (min(len(run.result.nodes), nodes), figure)
            for run in reversed(self.runs)
            if run.record.workload in STORAGE_WORKLOADS
            and run.result
            and not run.fault
            and recorded_partition(run) == self.partition
            and (figure := self._of_run(run, direction, nodes))
        ]
        if tests:
            return max(tests, key=lambda test: test[0])[1]
        one_node, many = _LOWEST_TIER[direction]
        rate = min(max(one_node, many * nodes / _TIER_NODES), ranks * _RANK_GB_PER_S)
        return SourcedFigure.assumed(rate, f"storage that {direction}s {rate:.3g} GB/s")

    def _of_run(self, run: Run, direction: Direction, nodes: int) -> SourcedFigure | None:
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
        tested = len(run.result.nodes)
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
        return SourcedFigure(rate, "scaled", source, [str(run.record.job_id)])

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
