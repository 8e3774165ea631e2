"""Each node's speed relative to its peers, within one batch and pooled over jobs."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from llmb_run.contract.grouping import grouped
from llmb_run.contract.hardware import CPU
from llmb_run.contract.records.result import Result
from llmb_run.report.metrics import as_speed, metrics_of
from llmb_run.report.model import Configuration, NodeSpeed
from llmb_run.report.standing import Standings
from llmb_run.runs.run import Run
from llmb_run.topology.peers import Limit, limit_of
from llmb_run.topology.ranks import RankLimits

# Only the newest jobs show a node's current state.
_JOBS_PER_NODE = 5
_MAX_RUNS = 2500
_MAX_RANKS = 200_000


@dataclass(frozen=True)
class Repeat:
    """One of a batch's runs, with its speed on a scale where higher is better."""

    job_id: str | None
    result: Result
    nodes: tuple[str, ...]
    speed: float


def compare_nodes(
    samples: Mapping[str, Sequence[float]], min_tolerance: float
) -> tuple[dict[str, float], Limit]:
    """Return each node's median speed as a share of the healthy nodes', and the limit among them.

    `samples` holds each node's speeds in the same work.
    """
    # A history has millions of these lists, and most hold one value.
    speeds = {
        node: values[0] if len(values) == 1 else statistics.median(values)
        for node, values in samples.items()
    }
    limit = limit_of(list(speeds.values()), min_tolerance)
    return {node: speed / limit.typical for node, speed in speeds.items()}, limit


def repeats_of(runs: Sequence[tuple[Run, Result]], metric: str) -> list[Repeat]:
    """Return the runs that have this named metric, each with its speed by that metric."""
    repeats = []
    for run, result in runs:
        if (measured := metrics_of(result).get(metric)) and measured.value:
            speed = as_speed(measured.value, measured.better)
            repeats.append(Repeat(run.record.job_id, result, tuple(sorted(result.nodes)), speed))
    return repeats


def peer_limits(runs: Sequence[tuple[Run, Result]]) -> RankLimits:
    """Return the limits for comparing these runs with each other."""
    return RankLimits(on_cpu=runs[0][0].record.gpu_type == CPU)


def single_node_speeds(runs: Sequence[tuple[Run, Result]], metric: str) -> dict[str, float]:
    """Return each node's relative speed in a batch of one-node runs. It needs two nodes."""
    repeats = [repeat for repeat in repeats_of(runs, metric) if len(repeat.nodes) == 1]
    samples = {
        same[0].nodes[0]: [repeat.speed for repeat in same]
        for same in grouped(repeats, lambda repeat: repeat.nodes)
    }
    if len(samples) < 2:
        return {}
    shares, _ = compare_nodes(samples, peer_limits(runs).min_tolerance)
    return shares


def slowest_ranks(result: Result) -> dict[str, float]:
    """Return the speed of each node's slowest rank, relative to the job's healthy ranks."""
    speeds: dict[str, float] = {}
    for rank in result.ranks:
        if rank.speed:
            speeds[rank.host] = min(rank.speed, speeds.get(rank.host, rank.speed))
    return speeds


def speeds_by_run(
    configurations: Sequence[Configuration], runs: Sequence[Run]
) -> dict[Run, dict[str, float]]:
    """Return each node's speed relative to its peers in the newest valid runs, oldest first.

    In a multi-node job, a node is as fast as its slowest device. A one-node job is compared with
    the same job on other nodes.
    """
    configuration_of = {
        run_id: index for index, item in enumerate(configurations) for run_id in item.run_ids
    }
    newest = list(_newest([run for run in runs if run.record.id in configuration_of]))[::-1]
    alone: dict[int, dict[str, list[float]]] = {}
    for run, result in newest:
        if len(result.nodes) == 1 and (rate := _throughput(result)):
            by_node = alone.setdefault(configuration_of[run.record.id], {})
            by_node.setdefault(result.nodes[0], []).append(rate)
    typical = {}
    for index, by_node in alone.items():
        if len(by_node) > 1:
            _, limit = compare_nodes(by_node, _min_tolerance([configurations[index]]))
            typical[index] = limit.typical
    found = {}
    for run, result in newest:
        speeds: dict[str, float] = {}
        if len(result.nodes) > 1:
            speeds = slowest_ranks(result)
        elif (usual := typical.get(configuration_of[run.record.id])) and _throughput(result):
            speeds = dict.fromkeys(result.nodes, _throughput(result) / usual)
        if speeds:
            found[run] = speeds
    return found


def pooled_speeds(
    configurations: Sequence[Configuration], runs: Sequence[Run], standings: Standings
) -> list[NodeSpeed]:
    """Return the nodes, slowest first.

    A node is not slow if its newest job was fast enough, or if it has trained in `accept` since.
    """
    samples: dict[str, list[float]] = {}
    last_run_at: dict[str, float] = {}
    for run, speeds in speeds_by_run(configurations, runs).items():
        last_run_at |= dict.fromkeys(speeds, run.record.submitted_at)
        for node, speed in speeds.items():
            samples.setdefault(node, []).append(speed)
    if not samples:
        return []
    recent = {node: values[-_JOBS_PER_NODE:] for node, values in samples.items()}
    shares, limit = compare_nodes(recent, _min_tolerance(configurations))
    return [
        NodeSpeed(
            node,
            round(share, 3),
            len(recent[node]),
            is_slow=share < 1 - limit.tolerance
            and recent[node][-1] < limit.floor
            and not standings.proof_after(node, "training", last_run_at[node]),
            accept=standings.nodes[node].verdict if node in standings.nodes else None,
        )
        for node, share in sorted(shares.items(), key=lambda item: item[1])
    ]


def _min_tolerance(configurations: Sequence[Configuration]) -> float:
    return RankLimits(on_cpu=all(item.gpu_type == CPU for item in configurations)).min_tolerance


def _newest(runs: Sequence[Run]) -> Iterator[tuple[Run, Result]]:
    ranks = 0
    for run in runs[: -_MAX_RUNS - 1 : -1]:
        if run.result and ranks < _MAX_RANKS:
            ranks += run.result.world_size
            yield run, run.result


def _throughput(result: Result) -> float:
    return result.tokens_per_s or result.tflops_per_device or result.samples_per_s or 0
