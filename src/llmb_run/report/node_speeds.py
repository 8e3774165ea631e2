"""Each node's speed against its peers, pooled over jobs."""

import statistics
from collections.abc import Iterator, Sequence

from llmb_run.contract.hardware import CPU
from llmb_run.contract.records.result import Result
from llmb_run.report.model import Configuration, NodeSpeed
from llmb_run.runs.run import Run
from llmb_run.topology.ranks import RankLimits

# Only the newest jobs tell how a node is now.
_JOBS_OF_A_NODE = 5
_MAX_RUNS = 2500
_MAX_RANKS = 200_000


def speeds_by_run(
    configurations: Sequence[Configuration], runs: Sequence[Run]
) -> dict[Run, dict[str, float]]:
    """Of the newest valid runs, the oldest first, each node's share of its peers' speed.

    In a job of several nodes, that is its slowest device's. A job of one node has no peers in it,
    so it is held against the same job on other nodes.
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
    typical = {
        index: statistics.median_high(statistics.median(rates) for rates in by_node.values())
        for index, by_node in alone.items()
        if len(by_node) > 1
    }
    found = {}
    for run, result in newest:
        speeds: dict[str, float] = {}
        if len(result.nodes) > 1:
            for rank in result.ranks:
                if rank.speed:
                    speeds[rank.host] = min(rank.speed, speeds.get(rank.host, rank.speed))
        elif (usual := typical.get(configuration_of[run.record.id])) and _throughput(result):
            speeds = dict.fromkeys(result.nodes, _throughput(result) / usual)
        if speeds:
            found[run] = speeds
    return found


def pooled_speeds(configurations: Sequence[Configuration], runs: Sequence[Run]) -> list[NodeSpeed]:
    """The slowest first. A node whose newest job was fast enough is not slow."""
    samples: dict[str, list[float]] = {}
    for speeds in speeds_by_run(configurations, runs).values():
        for node, speed in speeds.items():
            samples.setdefault(node, []).append(speed)
    if not samples:
        return []
    recent = {node: values[-_JOBS_OF_A_NODE:] for node, values in samples.items()}
    medians = {node: statistics.median(values) for node, values in recent.items()}
    on_cpu = all(item.gpu_type == CPU for item in configurations)
    floor = RankLimits(on_cpu).of(list(medians.values())).floor
    return [
        NodeSpeed(node, round(speed, 3), len(recent[node]), max(speed, recent[node][-1]) < floor)
        for node, speed in sorted(medians.items(), key=lambda item: item[1])
    ]


def _newest(runs: Sequence[Run]) -> Iterator[tuple[Run, Result]]:
    ranks = 0
    for run in runs[: -_MAX_RUNS - 1 : -1]:
        if run.result and ranks < _MAX_RANKS:
            ranks += run.result.world_size
            yield run, run.result


def _throughput(result: Result) -> float:
    return result.tokens_per_s or result.tflops_per_device or result.samples_per_s or 0
