"""The node benchmark's `node_checks`, and the measurements and findings that they stand for.

That field is older than measurements, and stored results have nothing else. Only this module
knows its keys.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from llmb_run.contract.records.measurement import Finding, Labels, Measurement
from llmb_run.contract.records.result import DEVICE_SPEED, Rank, Result

# The `check` of the finding that each slow link gets, and the name of each pair's measurement.
PAIR_BANDWIDTH = "pair_bandwidth"
# The `check` of the gate's finding for a node whose repeat was slower than the others.
REPEAT_SPEED = "repeat_speed"
_SPEED_CHECKS = (DEVICE_SPEED, PAIR_BANDWIDTH, REPEAT_SPEED)


@dataclass(frozen=True)
class NodeChecks:
    """The figures of `node_checks`, typed."""

    # By rank.
    matmul_tflops: list[float] = field(default_factory=list)
    # By the message's bytes, the largest last.
    busbw_gb_per_s: dict[int, float] = field(default_factory=dict)
    pair_gb_per_s: dict[tuple[str, str], float] = field(default_factory=dict)
    slow_nodes: list[str] = field(default_factory=list)
    slow_links: list[list[str]] = field(default_factory=list)

    @classmethod
    def of(cls, result: Result) -> "NodeChecks":
        """Empty if the result has none, or if a workload has put other things under that name."""
        stored = result.node_checks
        if not isinstance(stored, dict):
            return _NONE
        try:
            return cls(
                matmul_tflops=[float(rate) for rate in stored.get("matmul_tflops", [])],
                busbw_gb_per_s={
                    int(row["bytes"]): float(row["busbw_gb_per_s"])
                    for row in stored.get("all_reduce", [])
                },
                pair_gb_per_s={
                    (str(pair["nodes"][0]), str(pair["nodes"][1])): float(pair["gb_per_s"])
                    for pair in stored.get("pairs", [])
                },
                slow_nodes=[str(node) for node in stored.get("slow_nodes", [])],
                slow_links=[list(map(str, link)) for link in stored.get("slow_links", [])],
            )
        except (LookupError, TypeError, ValueError):
            return _NONE

    @property
    def largest_busbw_gb_per_s(self) -> float | None:
        """The bus bandwidth of the largest all-reduce, which is the one that `compare` judges."""
        return next(reversed(self.busbw_gb_per_s.values()), None)

    def measurements(self, ranks: Sequence[Rank]) -> list[Measurement]:
        """Every figure. None is judged singly: small messages and single links are too noisy."""
        found = []
        for labels, rate in zip(_device_labels(ranks), self.matmul_tflops, strict=False):
            found.append(Measurement("matmul", rate, "TFLOPS", "higher", labels, judged=False))
        for size, rate in self.busbw_gb_per_s.items():
            labels = {"bytes": size}
            found.append(Measurement("all_reduce", rate, "GB/s", "higher", labels, judged=False))
        for (node, peer), rate in self.pair_gb_per_s.items():
            labels = {"node": node, "peer": peer}
            found.append(Measurement(PAIR_BANDWIDTH, rate, "GB/s", "higher", labels, judged=False))
        return found

    def findings(self, slow_ranks: Sequence[Rank]) -> list[Finding]:
        """The slow links, and the nodes that are slow for no fault of a device."""
        with_slow_device = {rank.host for rank in slow_ranks}
        found = [
            _slow_link([node], f"Slow link: {node} with every partner")
            for node in self.slow_nodes
            if node not in with_slow_device
        ]
        action = "Test each end with other partners."
        for link in self.slow_links:
            found.append(_slow_link(link, f"Slow link: {' - '.join(link)}", action))
        return found


_NONE = NodeChecks()


def findings_of(result: Result) -> list[Finding]:
    """A result's findings. Slow ranks and links fail, also where they were stored as warnings."""
    if not result.slow_ranks and not result.node_checks:
        return result.findings
    return [
        replace(finding, severity="fail") if is_about_speed(finding) else finding
        for finding in result.findings
    ]


def is_about_speed(finding: Finding) -> bool:
    """Whether a finding is that of a slow rank or a slow link."""
    return finding.check in _SPEED_CHECKS


def exclusion(findings: Iterable[Finding]) -> tuple[str, str] | None:
    """What to call the nodes that later jobs should avoid, and the flag for it. None if none."""
    blaming = [finding for finding in findings if finding.nodes_to_exclude]
    if not blaming:
        return None
    nodes = sorted({node for finding in blaming for node in finding.nodes_to_exclude})
    name = "Slow nodes" if all(map(is_about_speed, blaming)) else "Faulty nodes"
    return name, f"--exclude {','.join(nodes)}"


def _device_labels(ranks: Sequence[Rank]) -> list[Labels]:
    """Ranks on CPUs all have the device `cpu`, so they are numbered within their node."""
    labels: list[Labels] = []
    counts = Counter[str]()
    for rank in ranks:
        device = rank.device if ":" in rank.device else f"{rank.device}:{counts[rank.host]}"
        labels.append({"node": rank.host, "device": device})
        counts[rank.host] += 1
    return labels


def slow_device(rank: Rank) -> Finding:
    """The finding for a rank that ran slower than the others."""
    message = f"Slow: {rank.host} {rank.device} (rank {rank.rank})"
    if rank.speed is not None:
        message += f" ran at {rank.speed:.0%} of the others' speed"
    if rank.slow_when:
        message += f", and was slow {rank.slow_when}"
    return Finding(
        severity="fail",
        part="device",
        nodes=[rank.host],
        switch=None,
        check=DEVICE_SPEED,
        measured=None,
        expected=None,
        unit=None,
        message=message,
        action=None,
    )


def _slow_link(nodes: list[str], message: str, action: str | None = None) -> Finding:
    return Finding(
        severity="fail",
        part="link",
        nodes=nodes,
        switch=None,
        check=PAIR_BANDWIDTH,
        measured=None,
        expected=None,
        unit=None,
        message=message,
        action=action,
    )
