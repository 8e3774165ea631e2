"""Finding nodes that make a configuration's runs slow whenever they are included.

This reveals faults that no rank or check detects, such as a slow link.
"""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from llmb_run.contract.grouping import grouped
from llmb_run.report.metrics import as_speed
from llmb_run.topology.peers import upper_quartile
from llmb_run.watch.history.model import LASTING_NIGHTS
from llmb_run.watch.history.nights import Nightly
from llmb_run.watch.history.node_tests import NodeOutcome
from llmb_run.watch.history.samples import has_ratios
from llmb_run.watch.history.trends import figures_of

# A run's expected speed comes from the faster runs of this many nights on each side.
_WINDOW = 6
_MIN_TOLERANCE = 0.03
# Noise may exceed this occasionally. That is harmless, since noise hits all nodes equally.
_SLOW_DEVIATIONS = 2.2
# The lower quartile of the absolute difference of two normal values, in standard deviations.
_QUARTILE_DIFFERENCE = 0.451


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
    speeds = _speeds(line)
    if len({nodes for by_nodes in speeds.values() for nodes in by_nodes}) < 2:
        return []
    series = [speed for by_nodes in speeds.values() for speed in by_nodes.values()]
    steps = sorted(abs(math.log(b / a)) for a, b in itertools.pairwise(series))
    noise = steps[len(steps) // 4] / _QUARTILE_DIFFERENCE
    floor = math.exp(-max(_MIN_TOLERANCE, _SLOW_DEVIATIONS * noise))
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


def _speeds(line: Nightly) -> dict[str, dict[frozenset[str], float]]:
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

    This is Fisher's exact test. Importing it from scipy.stats would double the command's time.
    """
    counts = range(slow_with, min(slow, included) + 1)
    every_way = _log_choices(total, included)
    return sum(
        math.exp(_log_choices(slow, n) + _log_choices(total - slow, included - n) - every_way)
        for n in counts
    )


def _log_choices(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
