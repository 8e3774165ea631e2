"""Simulated file systems, which answer the storage test's real leader as its nodes would."""

import contextlib
import errno
import io
import os
import random

from llmb_run.checks.storage.leader import StorageLeader
from support.reporting import Kept

# The workload's defaults on a GPU.
PARAMS = {"storage_seconds": 3, "storage_total_seconds": 15, "storage_turns": 16}
PARAMS |= {"storage_streams": 0, "storage_block_mb": 16, "storage_max_gb": 64}
PARAMS |= {"storage_timeout_s": 60, "cold_import": True, "cold_import_s": 20}
# Of one node, in GB/s. The servers carry 5 times that.
RATES = {"write": 5, "read": 10}


class FileSystems:
    """`share(check, node)` is a node's share of the healthy speed, and `servers` that of theirs.

    `faults` has, by node or by (node, path): an errno, `hung`, `unmounted` (its folder is on the
    node's own disk), `dead`, `misreads` or `miswrites`. Other clients take up to `noise` of a turn.
    """

    def __init__(self, share=lambda check, node: 1, seed=0):
        self.share, self.servers, self.noise = share, 1, 0.02
        self.faults, self.local, self.free_gb, self.import_s = {}, set(), 1e6, 3
        # The seconds that the nodes have worked for, and the most that their files have taken.
        self.seconds = self.most_gb = 0
        self._rng = random.Random(seed)

    def test(self, nodes, params, devices, job):
        """Add to a job what the leader of these nodes reports."""
        self.nodes, self._sizes = list(nodes), {}
        session = Kept(nodes[0])
        leader = StorageLeader(session, params, len(nodes), devices * len(nodes))
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                leader.lead(self)
        finally:
            job.measurements += session.measurements
            job.findings += session.findings
            job.notes += session.notes

    def ask(self, nodes, task, *arguments, within_s):
        if task == "open":
            self._path, _, _, self._block = arguments
        nodes = [node for node in nodes if self._fault(node) != "dead"]
        self.nodes = [node for node in self.nodes if self._fault(node) != "dead"]
        if task != "run":
            return {n: {"seconds": self.import_s / self.share("cold_import", n)} for n in nodes}
        name, seconds, calls = arguments
        self.seconds += seconds * bool(nodes)
        load = 1 - self._rng.uniform(0, self.noise)
        return {node: self._answer(node, name, calls[node], len(nodes), load) for node in nodes}

    def _fault(self, node):
        return self.faults.get((node, self._path), self.faults.get(node))

    def _answer(self, node, task, streams, at_once, load):
        fault = self._fault(node)
        if fault == "hung":
            return {"hung_s": 60}
        if isinstance(fault, int) and (fault != errno.ENOSPC or task == "write"):
            return {"errno": fault, "text": os.strerror(fault)}
        is_local = self._path in self.local or fault == "unmounted"
        result = None
        if task == "create":
            point = "/" if fault == "unmounted" else self._path
            result = [point, "xfs" if is_local else "lustre", self.free_gb * 1e9, True]
        elif task == "look":
            result = node if is_local else "any"
        elif task in RATES:
            crowd = 1 if is_local else max(1, at_once / (5 * self.servers))
            own = min(self.share(f"storage_{task}_alone", node), 1 / crowd) * load
            rate = RATES[task] * 1e9 * own * self._rng.gauss(1, 0.01) / len(streams)
            result = getattr(self, f"_{task}")(node, rate, len(streams), *streams[0])
        elif task.endswith("_files"):
            seconds = 1 / self.share(f"storage_{task}", node) / self._rng.uniform(0.5, 1)
            result = [400, 0, seconds, 0]
        return {"results": [result] * len(streams)}

    def _write(self, node, rate, streams, generation, seconds, most_blocks):
        size = self._block * max(min(int(rate * seconds / self._block), most_blocks), 1)
        self._sizes[node] = size * streams / 1e9
        self.most_gb = max(self.most_gb, sum(self._sizes.values()))
        return [size, 0, size / rate, 0]

    def _read(self, node, rate, streams, writer, generation, size, seconds):
        wrong = self._fault(node) == "misreads" or self._fault(writer) == "miswrites"
        return [rate * (seconds or 1), int(wrong), seconds or 1, 0]
