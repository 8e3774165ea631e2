"""Each node over time, and which nodes are repeatedly slow."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from llmb_run.contract.records.result import DEVICE_SPEED
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.report.standing import Standings
from llmb_run.runs.tags import is_acceptance_tag
from llmb_run.topology.criteria import MATMUL, MEMORY, TO_DEVICE, TO_HOST
from llmb_run.topology.hostlist import in_order
from llmb_run.watch.history.model import (
    LASTING_NIGHTS,
    NodeEvidence,
    NodeHistory,
    NodeNight,
    NodeStatus,
)
from llmb_run.watch.history.node_tests import (
    RANK_SPEED,
    NodeOutcome,
    NodeTest,
    flagged_tests,
    measured_tests,
    suspects_in,
)
from llmb_run.watch.history.samples import Nightly, RunSample

# The allowed probability that one test blames a node when none is slow.
_CHANCE = 0.02
# The share of nights on which a healthy node looks slow is assumed to be between these.
_MIN_FALSE_RATE = 0.005
_MAX_FALSE_RATE = 0.2
# An intermittently slow node has recovered once its run of good nights is this unlikely by chance.
_CHANCE_OF_PAUSE = 0.05


def node_histories(
    samples: Sequence[RunSample],
    nights: dict[RunSample, str],
    lines: dict[str, Nightly],
    standings: Standings,
) -> list[NodeHistory]:
    """Return the history of every node in these runs, worst first. `lines` are keyed by label."""
    tests = [*measured_tests(samples, nights), *flagged_tests(samples, nights)]
    evidence: dict[str, list[NodeEvidence]] = {}
    for test in tests:
        for node in _repeatedly_slow(test):
            evidence.setdefault(node, []).append(_evidence(test, node, []))
    known = set(evidence)
    for label, line in lines.items():
        for suspects in suspects_in(line, known, _CHANCE / len(lines)):
            test = NodeTest(label, "included", dict.fromkeys(suspects.nodes, suspects.readings))
            tests.append(test)
            for node in suspects.nodes:
                others = [other for other in suspects.nodes if other != node]
                evidence.setdefault(node, []).append(_evidence(test, node, others))

    readings: dict[str, list[dict[str, NodeOutcome]]] = {
        node: [] for sample in samples for node in sample.run.nodes
    }
    for test in tests:
        for node, by_night in test.readings.items():
            readings.setdefault(node, []).append(by_night)
    histories = [_history(n, readings[n], evidence.get(n, [])) for n in in_order(readings)]
    if standings.statuses:
        last_at = _last_run_times(samples, nights)
        histories = [_with_standing(history, standings, last_at) for history in histories]
    return sorted(histories, key=lambda history: get_args(NodeStatus).index(history.status))


def _last_run_times(
    samples: Sequence[RunSample], nights: dict[RunSample, str]
) -> dict[tuple[str, str], float]:
    """Return when each node's last job of each night was sent, apart from those of `accept`."""
    return {
        (node, nights[sample]): sample.run.submitted_at
        for sample in samples
        if not is_acceptance_tag(sample.run.tag)
        for node in sample.run.nodes
    }


def _with_standing(
    history: NodeHistory, standings: Standings, last_at: dict[tuple[str, str], float]
) -> NodeHistory:
    """Apply the node's status from `accept`: an open fault counts, and so does a later pass."""
    node = history.node
    standing = standings.nodes.get(node)
    if standing is None:
        return history

    def has_passed_since(night: str, stage: str) -> bool:
        return standings.proof_after(node, stage, last_at.get((node, night), 0)) is not None

    evidence = [
        replace(
            item,
            has_recovered=item.has_recovered
            or has_passed_since(item.last_night, _stage_that_tests(item)),
        )
        for item in history.evidence
    ]
    status = _status(history.nights, evidence)
    if status == "watch":
        night = history.nights[-1].night
        if evidence or (node, night) not in last_at or has_passed_since(night, "training"):
            status = "recovered" if has_passed_since(night, "nodes") else status
    if standing.verdict == "fail" and status not in ("slow", "faulty"):
        status = "faulty"
    return NodeHistory(node, status, history.nights, evidence, standing.verdict)


def _stage_that_tests(evidence: NodeEvidence) -> str:
    """Return the stage of `accept` that would find this again."""
    if evidence.name.startswith(PAIR_BANDWIDTH):
        return "fabric"
    is_of_device = evidence.name.partition(" ")[0] in (MATMUL, MEMORY, TO_DEVICE, TO_HOST)
    if is_of_device or evidence.name in (RANK_SPEED, DEVICE_SPEED):
        return "nodes"
    # No stage has the name of any other check, so nothing in `accept` clears it.
    return evidence.name if evidence.source == "flagged" else "training"


def _repeatedly_slow(test: NodeTest) -> Iterator[str]:
    """Yield the nodes that were slow on several nights, more often than chance explains."""
    outcomes = {
        node: [reading.is_slow for reading in by_night.values()]
        for node, by_night in test.readings.items()
    }
    rates = {node: min(sum(slow) / len(slow), _MAX_FALSE_RATE) for node, slow in outcomes.items()}
    total = sum(rates.values())
    for node, slow in outcomes.items():
        if sum(slow) < LASTING_NIGHTS:
            continue
        rate = max((total - rates[node]) / max(len(rates) - 1, 1), _MIN_FALSE_RATE)
        chance = _binomial_tail(sum(slow), len(slow), rate)
        streak = max(len(list(same)) for is_slow, same in itertools.groupby(slow) if is_slow)
        if streak >= LASTING_NIGHTS:
            chance = min(chance, (len(slow) - streak + 1) * rate**streak)
        if chance * len(outcomes) < _CHANCE:
            yield node


def _binomial_tail(count: int, trials: int, rate: float) -> float:
    """Return the probability of `count` or more successes."""
    from scipy.special import bdtrc  # slow to import, and a healthy cluster does not need it

    return float(bdtrc(count - 1, trials, rate))


def _evidence(test: NodeTest, node: str, together_with: list[str]) -> NodeEvidence:
    readings = test.readings[node]
    nights = sorted(readings)
    slow = [night for night in nights if readings[night].is_slow]
    speeds = [speed for night in slow if (speed := readings[night].speed) is not None]
    last = nights.index(slow[-1])
    good_nights = len(nights) - 1 - last
    rate = len(slow) / (last - nights.index(slow[0]) + 1)
    is_long_pause = (1 - rate) ** good_nights < _CHANCE_OF_PAUSE
    return NodeEvidence(
        name=test.name,
        source=test.source,
        slow_nights=len(slow),
        nights=len(nights),
        first_night=slow[0],
        last_night=slow[-1],
        speed=statistics.median(speeds) if speeds else None,
        sound_nights=good_nights,
        has_recovered=good_nights >= LASTING_NIGHTS and is_long_pause,
        together_with=together_with,
    )


def _history(
    node: str, tests: Sequence[dict[str, NodeOutcome]], evidence: list[NodeEvidence]
) -> NodeHistory:
    speeds: dict[str, float] = {}
    is_slow: dict[str, bool] = {}
    for by_night in tests:
        for night, reading in by_night.items():
            is_slow[night] = reading.is_slow or is_slow.get(night, False)
            if reading.speed is not None and reading.speed < speeds.get(night, math.inf):
                speeds[night] = reading.speed
    nights = [NodeNight(night, speeds.get(night), is_slow[night]) for night in sorted(is_slow)]
    return NodeHistory(node, _status(nights, evidence), nights, evidence)


def _status(nights: Sequence[NodeNight], evidence: Sequence[NodeEvidence]) -> NodeStatus:
    if unresolved := [item for item in evidence if not item.has_recovered]:
        return "slow" if any(map(_is_about_speed, unresolved)) else "faulty"
    if not nights:
        return "not compared"
    if nights[-1].is_slow:
        return "watch"
    return "recovered" if evidence else "ok"


def _is_about_speed(evidence: NodeEvidence) -> bool:
    return evidence.source != "flagged" or evidence.name in (DEVICE_SPEED, PAIR_BANDWIDTH)
