"""Judging each repeat of a batch against the others, since their mean can hide a slow node."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmb_run.contract.grouping import grouped
from llmb_run.contract.hardware import CPU
from llmb_run.contract.records.node_checks import REPEAT_SPEED
from llmb_run.contract.records.result import Result
from llmb_run.gate.baseline import Reference
from llmb_run.gate.verdicts import at_best, first_few, with_step_growth
from llmb_run.report.build import ValidRun
from llmb_run.report.metrics import BUS_BANDWIDTH, THROUGHPUT, as_speed, metrics_of
from llmb_run.report.model import JobFinding, Verdict
from llmb_run.runs.run import Run
from llmb_run.topology.ranks import RankLimits

_SPEEDS = (*THROUGHPUT, BUS_BANDWIDTH)


@dataclass(frozen=True)
class _Repeat:
    run: Run
    result: Result
    speed: float

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(sorted(self.result.nodes))


def with_slow_repeats(
    verdict: Verdict, runs: Sequence[ValidRun], reference: Reference | None, threshold: float
) -> Verdict:
    """Lower the verdict if a repeat is slow among its peers, by more than the threshold allows.

    It fails where the nodes of that repeat were slow each time, and other nodes were not.
    """
    repeats = next((found for metric in _SPEEDS if (found := _repeats(runs, metric))), [])
    if len(repeats) < 2:
        return verdict
    limit = _limits(runs).of([repeat.speed for repeat in repeats])
    floor = min(limit.floor, threshold * limit.typical)
    slow = [repeat for repeat in repeats if repeat.speed < floor]
    if not slow:
        return verdict
    verdict = _with_slow(verdict, slow, repeats, limit.typical)
    if reference is None:
        return verdict
    slowest = min(slow, key=lambda repeat: repeat.speed)
    return with_step_growth(verdict, slowest.result.step_breakdown_s, reference)


def single_node_speeds(runs: Sequence[ValidRun], metric: str) -> dict[str, float]:
    """Of repeats on one node each, every node's share of the usual speed. It takes two nodes."""
    repeats = [repeat for repeat in _repeats(runs, metric) if len(repeat.nodes) == 1]
    speeds = {
        same[0].nodes[0]: statistics.median(repeat.speed for repeat in same)
        for same in grouped(repeats, lambda repeat: repeat.nodes)
    }
    if len(speeds) < 2:
        return {}
    typical = _limits(runs).of(list(speeds.values())).typical
    return {node: speed / typical for node, speed in speeds.items()}


def _with_slow(
    verdict: Verdict, slow: Sequence[_Repeat], repeats: Sequence[_Repeat], typical: float
) -> Verdict:
    slow_runs = {repeat.run for repeat in slow}
    healthy = {repeat.nodes for repeat in repeats if repeat.run not in slow_runs}
    blamed = [repeat for repeat in slow if repeat.nodes and repeat.nodes not in healthy]

    def listed(some: Sequence[_Repeat]) -> str:
        return first_few([_describe(repeat, typical) for repeat in some])

    if unsteady := [repeat for repeat in slow if not repeat.nodes or repeat.nodes in healthy]:
        verdict = at_best(verdict, "inconclusive", f"the repeats are unsteady: {listed(unsteady)}")
    if not blamed:
        return verdict
    # A slow job of several nodes does not show which of them, or which link, is at fault.
    findings = [_finding(repeat, typical) for repeat in blamed if len(repeat.nodes) == 1]
    verdict = replace(verdict, findings=[*verdict.findings, *findings])
    return at_best(verdict, "fail", f"slower than the other repeats: {listed(blamed)}")


def _describe(repeat: _Repeat, typical: float) -> str:
    place = f" on {first_few(repeat.nodes, '+')}" if repeat.nodes else ""
    return f"job {repeat.run.record.job_id}{place} at {repeat.speed / typical:.0%}"


def _finding(repeat: _Repeat, typical: float) -> JobFinding:
    [node] = repeat.nodes
    return JobFinding(
        severity="fail",
        part="host",
        nodes=[node],
        switch=None,
        check=REPEAT_SPEED,
        measured=None,
        expected=None,
        unit=None,
        message=f"Slow: {node} ran at {repeat.speed / typical:.0%} of the other nodes' speed",
        action=None,
        job_id=repeat.run.record.job_id,
    )


def _repeats(runs: Sequence[ValidRun], metric: str) -> list[_Repeat]:
    return [
        _Repeat(run, result, as_speed(measured.value, measured.better))
        for run, result in runs
        if (measured := metrics_of(result).get(metric)) and measured.value
    ]


def _limits(runs: Sequence[ValidRun]) -> RankLimits:
    return RankLimits(on_cpu=runs[0][0].record.gpu_type == CPU)
