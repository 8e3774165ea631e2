"""Direct evidence about each node: its speed relative to its peers, and its findings."""

import itertools
import math
import statistics
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llmb_run.contract.hardware import CPU
from llmb_run.contract.records.measurement import Better
from llmb_run.report.metrics import as_speed
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.peers import MAD_TO_STDEV, limit_of
from llmb_run.topology.ranks import RankLimits
from llmb_run.watch.history.samples import Sample, has_ratios
from llmb_run.watch.history.trends import throughput_of

RANK_SPEED = "rank speed"
_SLOW_DEVIATIONS = 3


class NodeOutcome(NamedTuple):
    """A node's outcome in one test on one night."""

    speed: float | None
    is_slow: bool


@dataclass
class NodeTest:
    """One way of checking whether a node is healthy, with its outcomes by node and by night."""

    name: str
    source: Literal["measured", "flagged", "included"]
    readings: dict[str, dict[str, NodeOutcome]] = field(default_factory=dict)


class _Measure(NamedTuple):
    title: str
    # A node is slow only if it falls short of its peers' speed by at least this share.
    tolerance: float


def measured_tests(samples: Sequence[Sample], nights: dict[Sample, str]) -> Iterator[NodeTest]:
    """Compare each node with those that did the same work on the same night."""
    pools: dict[tuple[_Measure, str, Hashable], dict[str, list[float]]] = {}
    for sample in samples:
        work = sample.conditions.key.setup
        for measure, speeds in _speeds(sample):
            pool = pools.setdefault((measure, nights[sample], work), {})
            for node, speed in speeds.items():
                pool.setdefault(node, []).append(speed)

    shares: dict[_Measure, dict[str, dict[str, list[float]]]] = {}
    for (measure, night, _), pool in pools.items():
        if len(pool) > 1:
            speeds = {node: _median(values) for node, values in pool.items()}
            typical = limit_of(list(speeds.values()), measure.tolerance).typical
            by_node = shares.setdefault(measure, {})
            for node, speed in speeds.items():
                by_node.setdefault(node, {}).setdefault(night, []).append(speed / typical)
    for measure, by_node in shares.items():
        yield _judged(measure, by_node)


def flagged_tests(samples: Sequence[Sample], nights: dict[Sample, str]) -> Iterator[NodeTest]:
    """Yield a test for each check that has blamed a node.

    Only a workload that runs the check can clear that node.
    """
    workloads: dict[str, set[str]] = {}
    for sample in samples:
        for check in sample.run.flagged:
            workloads.setdefault(check, set()).add(sample.conditions.setup.workload)
    healthy = NodeOutcome(None, is_slow=False)
    for check, with_check in workloads.items():
        test = NodeTest(check, "flagged")
        for sample in samples:
            night = nights[sample]
            if sample.run.outcome == "valid" and sample.conditions.setup.workload in with_check:
                for node in sample.run.nodes:
                    test.readings.setdefault(node, {}).setdefault(night, healthy)
            for node in sample.run.flagged.get(check, []):
                test.readings.setdefault(node, {})[night] = NodeOutcome(None, is_slow=True)
        yield test


def _speeds(sample: Sample) -> Iterator[tuple[_Measure, dict[str, float]]]:
    """Yield each of a run's values by node, on a scale where higher is better."""
    run = sample.run
    on_cpu = sample.conditions.setup.gpu_type == CPU
    usual = RankLimits(on_cpu).least_tolerance
    if run.rank_speeds:
        yield _Measure(RANK_SPEED, usual), run.rank_speeds
    if len(run.nodes) == 1 and (throughput := throughput_of(run)):
        figure, value = throughput
        yield _Measure(figure.name, usual), _as_speeds({run.nodes[0]: value}, figure.better)
    for item in run.measured:
        criterion = CRITERIA.get(item.name)
        tolerance = criterion.least_tolerance(on_cpu) if criterion else None
        if item.by_node:
            yield (
                _Measure(item.title, max(tolerance or 0, usual)),
                _as_speeds(item.by_node, item.better),
            )


def _as_speeds(values: dict[str, float], better: Better) -> dict[str, float]:
    """Convert values to speeds, skipping zero and negative ones. A check flags any faults there."""
    return {node: as_speed(value, better) for node, value in values.items() if has_ratios(value)}


def _median(values: list[float]) -> float:
    """Return the median, with a shortcut for one value, since there may be millions of calls."""
    return values[0] if len(values) == 1 else statistics.median(values)


def _judged(measure: _Measure, shares: dict[str, dict[str, list[float]]]) -> NodeTest:
    """Decide which nights were slow. A noisy measurement gets a wider tolerance."""
    nightly = {
        node: {night: _median(values) for night, values in by_night.items()}
        for node, by_night in shares.items()
    }
    swings = []
    for by_night in nightly.values():
        swings += [abs(math.log(b / a)) for a, b in itertools.pairwise(by_night.values())]
    noise = statistics.median_low(swings or [0]) * MAD_TO_STDEV / math.sqrt(2)
    floor = min(1 - measure.tolerance, math.exp(-_SLOW_DEVIATIONS * noise))
    readings = {
        node: {night: NodeOutcome(share, share < floor) for night, share in by_night.items()}
        for node, by_night in nightly.items()
    }
    return NodeTest(measure.title, "measured", readings)
