"""Working a run's result out from its events."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from llmb_run.contract.events import EndEvent, Event, StartEvent, StepEvent, read_events
from llmb_run.contract.files import write_json
from llmb_run.contract.measurement import Finding, Measurement
from llmb_run.contract.node_checks import NodeChecks, slow_device
from llmb_run.contract.result import RESULT_FILE, Loss, Peak, Rank, Result, StepTimes

_Count = Literal["samples", "tokens", "supervised_tokens", "padded_tokens", "flops"]
_NOTHING_MEASURED = "nothing was measured: record steps, or call session.measure"


@dataclass
class _Attempt:
    """The last attempt at a job, with the earlier steps that it did not do again."""

    start: StartEvent = field(default_factory=StartEvent)
    steps: list[StepEvent] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    end: EndEvent = field(default_factory=EndEvent)


def write_result(run_dir: Path) -> Result:
    """Work the result out, and store it."""
    result = summarise(read_events(run_dir))
    write_json(run_dir / RESULT_FILE, vars(result))
    return result


def summarise(events: Sequence[Event]) -> Result:
    """The result that these events add up to, valid or not."""
    if reason := _incomplete_step(events):
        return Result.invalid(reason)
    if any("node_rank" in event for event in events):
        result = _of_separate_nodes(events)
    else:
        result = _of_ranks(_last_attempt(events))
    if gap := _gap_in_log(events):
        result = replace(result, valid=False, invalid_reason=gap)
    return with_implied_reports(result)


def with_implied_reports(result: Result) -> Result:
    """Add the measurements and findings that `slow_ranks` and `node_checks` stand for."""
    if not result.slow_ranks and not result.node_checks:
        return result
    slow_ranks = result.ranks_found_slow()
    checks = NodeChecks.of(result)
    findings = [*map(slow_device, slow_ranks), *checks.findings(slow_ranks)]
    return replace(
        result,
        measurements=[*checks.measurements(result.ranks), *result.measurements],
        findings=[*findings, *result.findings],
    )


def step_time_statistics(times: Sequence[float]) -> StepTimes:
    """The mean, median, 95th percentile and standard deviation, as far as there are any."""
    if not times:
        return StepTimes()
    if len(times) == 1:
        return StepTimes(mean=times[0], median=times[0], p95=times[0])
    return StepTimes(
        mean=statistics.fmean(times),
        median=statistics.median(times),
        p95=statistics.quantiles(times, n=20, method="inclusive")[-1],
        stdev=statistics.stdev(times),
    )


def _last_attempt(events: Sequence[Event]) -> _Attempt:
    attempt = _Attempt()
    for event in events:
        if event["event"] == "start":
            kept = [step for step in attempt.steps if step["step"] < event["first_step"]]
            attempt = _Attempt(start=event, steps=kept)
        elif event["event"] == "step":
            attempt.steps.append(event)
        elif event["event"] == "measurement" and "measurement" in event:
            attempt.measurements.append(Measurement(**event["measurement"]))
        elif event["event"] == "finding" and "finding" in event:
            attempt.findings.append(Finding(**event["finding"]))
        elif event["event"] == "end":
            attempt.end = event
    return attempt


def _of_ranks(attempt: _Attempt) -> Result:
    """The result of a job whose ranks work together, and whose rank 0 records for all."""
    start = attempt.start
    steps = attempt.steps
    end = attempt.end
    timed = [step for step in steps if step["timed"]]
    ranks = _ranks(start, end)
    peak = Peak(**peak_info) if (peak_info := start.get("peak")) else None
    flops = _per_second(timed, "flops")
    tflops = flops / len(ranks) / 1e12 if flops and ranks else None
    mfu = tflops / peak.tflops if tflops and peak else None
    reason = _invalid_reason(attempt)
    if reason is None and peak and mfu and mfu > 1:
        reason = f"an MFU of {mfu:.0%} is impossible: check the peak of {peak.tflops:g}"
    return Result(
        valid=reason is None,
        invalid_reason=reason,
        world_size=len(ranks),
        nodes=list(dict.fromkeys(rank.host for rank in ranks)),
        backend=start.get("backend"),
        device=start.get("device_name"),
        steps=len(steps),
        timed_steps=len(timed),
        step_time_s=step_time_statistics([step["step_time_s"] for step in timed]),
        samples_per_s=_per_second(timed, "samples"),
        tokens_per_s=_per_second(timed, "tokens"),
        supervised_tokens_per_s=_per_second(timed, "supervised_tokens"),
        padded_tokens_per_s=_per_second(timed, "padded_tokens"),
        tflops_per_device=tflops,
        mfu=mfu,
        peak_memory_gb=end.get("peak_memory_gb"),
        loss=Loss(steps[0].get("loss"), steps[-1].get("loss")) if steps else Loss(),
        slow_ranks=end.get("slow_ranks") or [],
        ranks=ranks,
        node_checks=end.get("node_checks"),
        evaluation=end.get("evaluation"),
        data=start.get("data"),
        flops_convention=start.get("flops_convention"),
        peak=peak,
        precision=start.get("precision"),
        versions=start.get("versions", {}),
        environment=start.get("environment", {}),
        stand_ins=start.get("stand_ins", []),
        measurements=_averaged(attempt.measurements),
        findings=_distinct(attempt.findings),
    )


def _of_separate_nodes(events: Sequence[Event]) -> Result:
    """The result of a job with no process group. What each node reported is kept, even if
    another one failed."""
    last_submission = max(event.get("attempt", 0) for event in events)
    by_node: dict[int, list[Event]] = {}
    for event in events:
        if event.get("attempt", 0) == last_submission:
            by_node.setdefault(event.get("node_rank", 0), []).append(event)
    attempts = [_last_attempt(by_node[node_rank]) for node_rank in sorted(by_node)]
    started = [attempt for attempt in attempts if attempt.start]
    if not started:
        return Result.invalid("no node started")

    ranks = [rank for attempt in started for rank in _ranks(attempt.start, attempt.end)]
    problems = []
    for attempt, rank in zip(started, ranks, strict=True):
        if not attempt.end:
            problems.append(f"{rank.host} did not finish")
        elif attempt.end["status"] != "completed":
            problems.append(f"{rank.host}: {attempt.end['reason']}")
    first = started[0].start
    if missing := first["planned_world_size"] - len(started):
        problems.append(f"{missing} of {first['planned_world_size']} nodes never started")
    measurements = [item for attempt in started for item in attempt.measurements]
    findings = [item for attempt in started for item in attempt.findings]
    if not (problems or measurements or findings):
        problems.append(_NOTHING_MEASURED)
    return Result(
        valid=not problems,
        invalid_reason="; ".join(problems) or None,
        world_size=len(ranks),
        nodes=[rank.host for rank in ranks],
        step_time_s=StepTimes(),
        ranks=ranks,
        versions=first.get("versions", {}),
        environment=first.get("environment", {}),
        stand_ins=first.get("stand_ins", []),
        measurements=_averaged(measurements),
        findings=_distinct(findings),
    )


def _ranks(start: StartEvent, end: EndEvent) -> list[Rank]:
    places = start.get("ranks", [])
    speeds = end.get("rank_speeds") or [None] * len(places)
    return [
        Rank(place["rank"], place["host"], place["device"], speed)
        for place, speed in zip(places, speeds, strict=False)
    ]


def _per_second(timed: Sequence[StepEvent], count: _Count) -> float | None:
    seconds = sum(step["step_time_s"] for step in timed)
    if not seconds or any(step.get(count) is None for step in timed):
        return None
    return sum(step[count] for step in timed) / seconds


def _averaged(measurements: Sequence[Measurement]) -> list[Measurement]:
    """One value for what a run measured several times in the same place."""
    repeats: dict[Hashable, list[Measurement]] = {}
    for item in measurements:
        repeats.setdefault(item.key, []).append(item)
    return [
        replace(group[0], value=statistics.fmean(item.value for item in group))
        for group in repeats.values()
    ]


def _distinct(findings: Sequence[Finding]) -> list[Finding]:
    """Several ranks may flag the same fault."""
    return list({repr(finding): finding for finding in findings}.values())


def _incomplete_step(events: Sequence[Event]) -> str | None:
    """A workload that records its own steps may leave out what the rates need."""
    for event in events:
        if event["event"] == "step":
            needed = ["step", "timed", "step_time_s"] if event.get("timed") else ["step", "timed"]
            if missing := [name for name in needed if event.get(name) is None]:
                return f"a step event lacks {' and '.join(missing)}"
    return None


def _gap_in_log(events: Sequence[Event]) -> str | None:
    """Events that were read from a log are numbered, so a lost one shows."""
    last_number: dict[tuple[int, int], int] = {}
    for event in events:
        writer = (event.get("attempt", 0), event.get("node_rank", 0))
        if "number" in event and event["number"] != last_number.get(writer, 0) + 1:
            return f"the log has a gap before event {event['number']}; it may have been rotated"
        last_number[writer] = event.get("number", 0)
    return None


def _invalid_reason(attempt: _Attempt) -> str | None:
    start = attempt.start
    steps = attempt.steps
    end = attempt.end
    for step in steps:
        if "loss" in step and step["loss"] is None:
            return f"the loss is not finite at step {step['step']}"
    if end and end["status"] != "completed":
        return str(end["reason"])
    if not start:
        return "training never started"
    if len(start["ranks"]) != start["planned_world_size"]:
        return f"the world size is {len(start['ranks'])}, not {start['planned_world_size']}"
    if not end:
        return f"no end record: the run broke off after {len(steps)} of {start['max_steps']} steps"
    if [step["step"] for step in steps] != list(range(1, start["max_steps"] + 1)):
        return f"the events do not hold each of the {start['max_steps']} steps once"
    if steps and not any(step["timed"] for step in steps):
        return "no step was timed: raise max_steps or lower timing_warmup_steps"
    if not (steps or attempt.measurements or attempt.findings):
        return _NOTHING_MEASURED
    return None
