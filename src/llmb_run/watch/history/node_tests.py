"""The evidence about each node: its speed relative to its peers, its findings, and whether a
configuration's runs are slow whenever it is included. The last reveals faults that no rank or
check detects, such as a slow link.
"""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llmb_run.contract.grouping import grouped
from llmb_run.contract.hardware import CPU
from llmb_run.contract.records.measurement import Better
from llmb_run.contract.records.storage import UNEVEN
from llmb_run.report.metrics import as_speed
from llmb_run.report.node_speeds import compare_nodes
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.peers import MAD_TO_STDEV, upper_quartile
from llmb_run.topology.ranks import RankLimits
from llmb_run.watch.history.model import LASTING_NIGHTS
from llmb_run.watch.history.samples import Nightly, RunSample, has_ratios
from llmb_run.watch.history.trends import figures_of, throughput_of

RANK_SPEED = "rank speed"
_SLOW_DEVIATIONS = 3
# A run's expected speed comes from the faster runs of this many nights on each side.
_WINDOW = 6
_MIN_TOLERANCE = 0.03
# Noise may exceed this occasionally. That is harmless, since noise hits all nodes equally.
_SLOW_RUN_DEVIATIONS = 2.2
# The lower quartile of the absolute difference of two normal values, in standard deviations.
_QUARTILE_DIFFERENCE = 0.451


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


# By night: a node's share of its peers' speed in each kind of work, and their tolerance there.
_Comparisons = dict[str, list[tuple[float, float]]]


def measured_tests(
    samples: Sequence[RunSample], nights: dict[RunSample, str]
) -> Iterator[NodeTest]:
    """Compare each node with those that did the same work on the same night."""
    pools: dict[tuple[_Measure, str, Hashable], dict[str, list[float]]] = {}
    for sample in samples:
        work = sample.conditions.key.setup
        for measure, speeds in _speeds(sample):
            pool = pools.setdefault((measure, nights[sample], work), {})
            for node, speed in speeds.items():
                pool.setdefault(node, []).append(speed)

    compared: dict[_Measure, dict[str, _Comparisons]] = {}
    for (measure, night, _), pool in pools.items():
        if len(pool) > 1:
            shares, limit = compare_nodes(pool, measure.tolerance)
            by_node = compared.setdefault(measure, {})
            for node, share in shares.items():
                by_node.setdefault(node, {}).setdefault(night, []).append((share, limit.tolerance))
    for measure, by_node in compared.items():
        yield _judged(measure.title, by_node)


def flagged_tests(samples: Sequence[RunSample], nights: dict[RunSample, str]) -> Iterator[NodeTest]:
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


def _speeds(sample: RunSample) -> Iterator[tuple[_Measure, dict[str, float]]]:
    """Yield each of a run's values by node, on a scale where higher is better."""
    run = sample.run
    on_cpu = sample.conditions.setup.gpu_type == CPU
    usual = RankLimits(on_cpu).min_tolerance
    if run.rank_speeds:
        yield _Measure(RANK_SPEED, usual), run.rank_speeds
    if len(run.nodes) == 1 and (throughput := throughput_of(run)):
        figure, value = throughput
        yield _Measure(figure.name, usual), _as_speeds({run.nodes[0]: value}, figure.better)
    for item in run.measured:
        criterion = CRITERIA.get(item.name)
        tolerance = criterion.min_tolerance(on_cpu) if criterion else None
        if item.by_node and item.name not in UNEVEN:
            yield (
                _Measure(item.title, max(tolerance or 0, usual)),
                _as_speeds(item.by_node, item.better),
            )


def _as_speeds(values: dict[str, float], better: Better) -> dict[str, float]:
    """Convert values to speeds, skipping zero and negative ones. A check flags any faults there."""
    return {node: as_speed(value, better) for node, value in values.items() if has_ratios(value)}


def _judged(title: str, compared: dict[str, _Comparisons]) -> NodeTest:
    """Decide which nights were slow: below the peers' limit, and beyond the nights' own noise."""
    nightly = {
        node: {night: _typical_comparison(found) for night, found in by_night.items()}
        for node, by_night in compared.items()
    }
    swings = []
    for by_night in nightly.values():
        swings += [abs(math.log(b / a)) for (a, _), (b, _) in itertools.pairwise(by_night.values())]
    noise = statistics.median_low(swings or [0]) * MAD_TO_STDEV / math.sqrt(2)
    noise_floor = math.exp(-_SLOW_DEVIATIONS * noise)
    readings = {
        node: {
            night: NodeOutcome(share, share < 1 - tolerance and share < noise_floor)
            for night, (share, tolerance) in by_night.items()
        }
        for node, by_night in nightly.items()
    }
    return NodeTest(title, "measured", readings)


def _typical_comparison(found: list[tuple[float, float]]) -> tuple[float, float]:
    """Return the median share and the median tolerance. Most nodes have only one of each."""
    if len(found) == 1:
        return found[0]
    shares, tolerances = zip(*found, strict=True)
    return statistics.median(shares), statistics.median(tolerances)


@dataclass(frozen=True)
class _NodeSetNight:
    """The runs of one night on one set of nodes."""

    night: str
    nodes: frozenset[str]
    speed: float
    is_slow: bool


@dataclass(frozen=True)
class Suspects:
    """Nodes that were all in the same slow runs, and how those runs did on each night."""

    nodes: list[str]
    readings: dict[str, NodeOutcome]


def suspects_in(line: Nightly, known: set[str], chance: float) -> Iterator[Suspects]:
    """Yield the suspects, strongest evidence first.

    Slow runs that a `known` node or an earlier suspect explains are ignored. `chance` is the
    allowed probability of blaming a node when none is slow.
    """
    placements = [item for item in _placements(line) if not (item.is_slow and item.nodes & known)]
    while slow := [item for item in placements if item.is_slow]:
        included = Counter(node for item in placements for node in item.nodes)
        slow_with = Counter(node for item in slow for node in item.nodes)
        chances = {
            node: _fisher(count, included[node], len(slow), len(placements))
            for node, count in slow_with.items()
            if count >= LASTING_NIGHTS
        }
        lowest = min(chances.values(), default=1)
        if lowest * len(included) > chance:
            return
        tied = sorted(node for node in chances if chances[node] == lowest)
        own = [item for item in placements if tied[0] in item.nodes]
        readings = {}
        for of_night in grouped(own, lambda item: item.night):
            best = max(of_night, key=lambda item: item.speed)  # others may have had a slow partner
            readings[best.night] = NodeOutcome(best.speed, best.is_slow)
        if sum(reading.is_slow for reading in readings.values()) >= LASTING_NIGHTS:
            yield Suspects([n for n in tied if all(n in item.nodes for item in own)], readings)
        placements = [item for item in placements if not (item.is_slow and tied[0] in item.nodes)]


def _placements(line: Nightly) -> list[_NodeSetNight]:
    """Return the runs that are clearly slow or clearly healthy.

    A run must be so compared with both the nights before and the nights after it. Any other is
    next to a cluster-wide change, or too new to judge, and is left out.
    """
    speeds = _run_speeds(line)
    if len({nodes for by_nodes in speeds.values() for nodes in by_nodes}) < 2:
        return []
    series = [speed for by_nodes in speeds.values() for speed in by_nodes.values()]
    steps = sorted(abs(math.log(b / a)) for a, b in itertools.pairwise(series))
    noise = steps[len(steps) // 4] / _QUARTILE_DIFFERENCE
    floor = math.exp(-max(_MIN_TOLERANCE, _SLOW_RUN_DEVIATIONS * noise))
    nightly = [upper_quartile(list(by_nodes.values())) for by_nodes in speeds.values()]
    placements = []
    for index, (night, by_nodes) in enumerate(speeds.items()):
        earlier = upper_quartile(nightly[max(index - _WINDOW, 0) : index + 1])
        later = upper_quartile(nightly[index : index + _WINDOW + 1])
        low, high = sorted((earlier, later))
        for nodes, speed in by_nodes.items():
            if speed < floor * low or speed >= floor * high:
                placements.append(_NodeSetNight(night, nodes, speed / low, speed < floor * low))
    return placements


def _run_speeds(line: Nightly) -> dict[str, dict[frozenset[str], float]]:
    """Return the median of the line's first metric as a speed, by night and set of nodes."""
    speeds: dict[str, dict[frozenset[str], list[float]]] = {}
    first = None
    for night, samples in line.items():
        for sample in samples:
            figure, value = next(figures_of(sample.run), (None, 0))
            first = first or figure
            if figure and figure == first and has_ratios(value) and sample.run.nodes:
                values = speeds.setdefault(night, {}).setdefault(frozenset(sample.run.nodes), [])
                values.append(as_speed(value, figure.better))
    return {night: _medians(by_nodes) for night, by_nodes in speeds.items()}


def _medians(values: dict[frozenset[str], list[float]]) -> dict[frozenset[str], float]:
    return {nodes: statistics.median(of_nodes) for nodes, of_nodes in values.items()}


def _fisher(slow_with: int, included: int, slow: int, total: int) -> float:
    """Return the probability that a healthy node is in at least this many slow placements.

    This is Fisher's exact test. Importing scipy.stats for it would add 50 MB and 0.6 s.
    """
    counts = range(slow_with, min(slow, included) + 1)
    every_way = _log_choices(total, included)
    return sum(
        math.exp(_log_choices(slow, n) + _log_choices(total - slow, included - n) - every_way)
        for n in counts
    )


def _log_choices(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
