"""Measures one path: each node alone, all nodes at once, and then small files."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llmb_run.checks.storage.group import PathGroup
from llmb_run.checks.storage.stream import Done
from llmb_run.checks.storage.turns import TurnResult, take_turns
from llmb_run.contract.records import storage as names
from llmb_run.contract.records.measurement import Labels, Reporter
from llmb_run.topology.storage_tiers import StorageRates, tier_text, tiers_reached

_Test = Callable[[Sequence[str], float], Mapping[str, Sequence[Done]]]
# The most of the free space that the test fills, and the least that a stream needs.
_FREE_SHARE = 0.25
_MIN_BLOCKS = 4
# Deleting small files may take this many times as long as making them.
_DELETION_FACTOR = 10


class PathRates:
    def __init__(self, group: PathGroup, params: Mapping[str, Any], reporter: Reporter) -> None:
        self._group = group
        self._params = params
        self._reporter = reporter
        self._block_bytes = params["storage_block_mb"] * 2**20
        self._blocks = 0
        self._at_once = 1
        self._have_read: set[str] = set()
        # By check: each node's rate while the others waited.
        self.alone: dict[str, dict[str, TurnResult]] = {}

    def measure(self) -> str | None:
        """Report all rates. Return a summary, or None if no node could finish."""
        group = self._group
        group.set_up(self._block_bytes)
        self._blocks = self._blocks_that_fit()
        if not group.nodes:
            return None
        has_names = not group.remove_names()
        mount = group.mounts[(group.nodes or list(group.mounts))[0]]
        self._labels: Labels = {
            "path": group.path,
            "scope": names.SHARED if group.is_shared else names.LOCAL,
            "streams": group.streams,
            "io": "direct" if mount.is_direct else "cached",
        }
        # Local disks do not compete, and one turn serves them all.
        turns = self._params["storage_turns"] if group.is_shared else 1
        self._at_once = max(math.ceil(len(group.nodes) / turns), 1)
        self._measure_alone(names.WRITE_ALONE, self._write)
        self._measure_alone(names.READ_ALONE, self._read)
        if not group.nodes:
            return None
        typical = StorageRates(
            *(
                statistics.median(item.usual for item in self.alone[check].values())
                for check in (names.READ_ALONE, names.WRITE_ALONE)
            )
        )
        summary = f"{group.path} ({mount.type}) is local to each node: {typical}."
        if group.is_shared:
            summary = f"{group.path} ({mount.type}) is shared: {self._measure_together(typical)}"
        self._measure_small_files()
        if has_names:
            summary += " Its test files kept their names, since it cannot share unlinked ones."
        return summary if group.nodes else None

    def _blocks_that_fit(self) -> int:
        """Return the most blocks that a stream may write. Drop the nodes with too little space."""
        group = self._group
        sharing = len(group.nodes) if group.is_shared else 1
        smallest = _MIN_BLOCKS * self._block_bytes * group.streams
        room = {node: group.mounts[node].free_bytes * _FREE_SHARE / sharing for node in group.nodes}
        needed_gb = smallest * sharing / _FREE_SHARE / 1e9
        text = f"has less than the {needed_gb:.3g} GB free that the test needs"
        group.drop(names.UNTESTED, [node for node in room if room[node] < smallest], text)
        most = min([self._params["storage_max_gb"] * 1e9, *(room[node] for node in group.nodes)])
        return max(int(most / group.streams / self._block_bytes), 1)

    def _write(self, nodes: Sequence[str], seconds: float) -> Mapping[str, Sequence[Done]]:
        return self._group.write(nodes, seconds, self._blocks)

    def _read(self, nodes: Sequence[str], seconds: float) -> Mapping[str, Sequence[Done]]:
        """A repeat reads new files, since the speed also depends on where a file is stored."""
        group = self._group
        self._write([group.writer_for(node) for node in nodes if node in self._have_read], seconds)
        self._have_read.update(nodes)
        return group.read(nodes, seconds)

    def _measure_alone(self, check: str, test: _Test) -> None:
        def turn(nodes: Sequence[str]) -> dict[str, float]:
            done = test(nodes, self._params["storage_seconds"])
            rates = {node: _rate(own) / 1e9 for node, own in done.items()}
            shown = ", ".join(f"{node} {rate:.3g}" for node, rate in rates.items())
            print(f"{check} of {self._group.path}, in GB/s: {shown}", flush=True)
            return rates

        self.alone[check] = take_turns(self._group.nodes, self._at_once, turn)
        for node, result in self.alone[check].items():
            self._report(check, result.rate, node)
            usual = {names.USUAL: f"{result.usual:.4g}"}
            self._reporter.note(check, usual, self._group.path, node=node)

    def _measure_together(self, alone: StorageRates) -> str:
        group = self._group
        if self._at_once > 1:  # the turns were shared, so let one node have the file system
            fastest = max(group.nodes, key=self.alone[names.WRITE_ALONE].__getitem__)
            seconds = self._params["storage_seconds"]
            write, read = (test([fastest], seconds) for test in (self._write, group.read))
            if write and read:
                alone = StorageRates(_rate(read[fastest]) / 1e9, _rate(write[fastest]) / 1e9)
        write_total = self._total(names.WRITE, names.WRITE_TOTAL, self._write)
        total = StorageRates(self._total(names.READ, names.READ_TOTAL, group.read), write_total)
        count = len(group.nodes)
        reached = tiers_reached(alone, total, count)
        if count:
            self._report(names.TIER, reached, None, "of 3")
        text = f"{alone} on one node"
        text += f", and {total} on {count:,} at once" if count > 1 else ""
        if self._at_once > 1:
            text += f". Its nodes were compared {self._at_once} at a time"
        return f"{text}. {tier_text(reached, max(count, 1))}"

    def _total(self, of_node: str, of_all: str, test: _Test) -> float:
        done = test(self._group.nodes, self._params["storage_total_seconds"])
        if not done:
            return 0
        for node, own in done.items():
            self._report(of_node, _rate(own) / 1e9, node)
        streams = [item for own in done.values() for item in own]
        # The nodes' clocks may differ, but all worked between the order and the last answer.
        longest = max(item.seconds for item in streams)
        seconds = min(_seconds(streams), max(self._group.last_task_s, longest))
        total = sum(item.amount for item in streams) / seconds / 1e9
        self._report(of_all, total, None)
        return total

    def _measure_small_files(self) -> None:
        group = self._group
        seconds = self._params["storage_seconds"]
        made = group.timed(group.nodes, "create_files", seconds, lambda *_: [seconds])

        def of_neighbour(node: str, stream: int) -> list[object]:
            writer = group.writer_for(node)
            return [writer, made[writer][stream].amount, seconds]

        phases = {names.CREATE_FILES: made}
        for check, task in ((names.STAT_FILES, "stat_files"), (names.READ_FILES, "read_files")):
            phases[check] = group.timed(group.nodes, task, seconds, of_neighbour)
            group.blame_wrong(phases[check], "small file")
        longest_s = _DELETION_FACTOR * seconds
        phases[names.DELETE_FILES] = group.timed(
            group.nodes,
            "delete_files",
            longest_s,
            lambda node, n: [made[node][n].amount, longest_s],
        )
        for check, done in phases.items():
            for node, own in done.items():
                self._report(check, _rate(own), node, "files/s")

    def _report(self, check: str, value: float, node: str | None, unit: str = "GB/s") -> None:
        judged = check not in (*names.UNEVEN, names.TIER)
        self._reporter.measure(
            check, value, unit, "higher", judged=judged, node=node, **self._labels
        )


def _seconds(streams: Sequence[Done]) -> float:
    """Return the time from the first stream's start to the last one's end."""
    first = min(item.began_at for item in streams)
    return max(item.began_at - first + item.seconds for item in streams)


def _rate(streams: Sequence[Done]) -> float:
    return sum(item.amount for item in streams) / _seconds(streams)
