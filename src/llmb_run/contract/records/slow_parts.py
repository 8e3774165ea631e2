"""The findings and measurements about slow devices and links, which several features share."""

from collections import Counter
from collections.abc import Iterable, Sequence

from llmb_run.contract.records.measurement import Finding, Labels
from llmb_run.contract.records.result import DEVICE_SPEED, Rank, Result

# The `check` of the finding that each slow link gets, and the name of each pair's measurement.
PAIR_BANDWIDTH = "pair_bandwidth"
# The `check` of the gate's finding for a node whose repeat was slower than the others.
REPEAT_SPEED = "repeat_speed"
SPEED_CHECKS = (DEVICE_SPEED, PAIR_BANDWIDTH, REPEAT_SPEED)
# The node benchmark's other measurements. None is judged by itself: they are too noisy.
MATMUL = "matmul"
ALL_REDUCE = "all_reduce"


def largest_busbw(result: Result) -> float | None:
    """Return the bus bandwidth of the node benchmark's largest all-reduce."""
    sizes = [
        item
        for item in result.measurements
        if (item.name, item.unit, item.judged) == (ALL_REDUCE, "GB/s", False)
        and item.labels.keys() == {"bytes"}
    ]
    return sizes[-1].value if sizes else None


def is_about_speed(finding: Finding) -> bool:
    """Whether a finding is that of a slow rank or a slow link."""
    return finding.check in SPEED_CHECKS


def nodes_to_avoid(findings: Iterable[Finding]) -> tuple[str, list[str]] | None:
    """Return a heading and the nodes that later jobs should avoid, or None if there are none."""
    blaming = [finding for finding in findings if finding.nodes_to_exclude]
    if not blaming:
        return None
    nodes = sorted({node for finding in blaming for node in finding.nodes_to_exclude})
    return "Slow nodes" if all(map(is_about_speed, blaming)) else "Faulty nodes", nodes


def device_labels(ranks: Sequence[Rank]) -> list[Labels]:
    """Return each rank's node and device. CPU ranks are numbered within their node."""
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
        action="Check its cooling, power limit and clocks, and what else runs on the node.",
        kind="slow",
    )


def slow_link(nodes: list[str]) -> Finding:
    """Return the finding for a slow pair of nodes, or for one node that is slow with all others."""
    message = f"Slow link: {' - '.join(nodes)}"
    action = None
    if len(nodes) == 1:
        message += " with every partner"
    else:
        action = "Test each end with other partners."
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
        kind="slow",
    )
