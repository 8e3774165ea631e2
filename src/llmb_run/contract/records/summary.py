"""Computing a run's result from its events."""

import statistics
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from pathlib import Path

from llmb_run.contract.files import write_json
from llmb_run.contract.records.event_types import EndEvent, Event, StartEvent, StepBreakdownEvent
from llmb_run.contract.records.events import stream_events
from llmb_run.contract.records.goodput import JobTime
from llmb_run.contract.records.launches import Launch, read_launches
from llmb_run.contract.records.measurement import Finding, Measurement
from llmb_run.contract.records.result import (
    RESULT_FILE,
    ParameterCount,
    Peak,
    Rank,
    Result,
    StepTimes,
)
from llmb_run.contract.records.slow_parts import slow_device
from llmb_run.contract.records.steps import Steps, breakdown_of

_NOTHING_MEASURED = "nothing was measured: record steps, or call session.measure"
_NO_DRILL = "the restart drill did not take place: run it again, in a new directory"


class _Measurements:
    """Averages the repeats of each measurement."""

    def __init__(self) -> None:
        self._repeats: dict[Hashable, tuple[Measurement, array[float]]] = {}

    def __bool__(self) -> bool:
        return bool(self._repeats)

    def add(self, item: Measurement) -> None:
        self._repeats.setdefault(item.key, (item, array("d")))[1].append(item.value)

    def merge(self, other: "_Measurements") -> None:
        for key, (first, values) in other._repeats.items():
            self._repeats.setdefault(key, (first, array("d")))[1].extend(values)

    def averaged(self) -> list[Measurement]:
        return [
            replace(first, value=statistics.fmean(values))
            for first, values in self._repeats.values()
        ]


@dataclass
class _LastAttempt:
    """The last attempt at a job, with the earlier steps that it did not do again."""

    start: StartEvent = field(default_factory=StartEvent)
    steps: Steps = field(default_factory=Steps)
    breakdowns: list[StepBreakdownEvent] = field(default_factory=list)
    measurements: _Measurements = field(default_factory=_Measurements)
    # By their text, since several ranks may flag the same fault.
    findings: dict[str, Finding] = field(default_factory=dict)
    end: EndEvent = field(default_factory=EndEvent)

    def after(self, event: Event) -> "_LastAttempt":
        """Add an event, and return the attempt that is now the last."""
        if event["event"] == "step":
            self.steps.append(event)
        elif event["event"] == "start":
            self.steps.keep_before(event["first_step"])
            kept = [item for item in self.breakdowns if item["step"] < event["first_step"]]
            return _LastAttempt(start=event, steps=self.steps, breakdowns=kept)
        elif event["event"] == "step_breakdown":
            self.breakdowns.append(event)
        elif event["event"] == "measurement" and "measurement" in event:
            self.measurements.add(Measurement(**event["measurement"]))
        elif event["event"] == "finding" and "finding" in event:
            finding = Finding(**event["finding"])
            self.findings[repr(finding)] = finding
        elif event["event"] == "end":
            self.end = event
        return self


class Summary:
    """Summarises a run's events in one pass, without keeping them."""

    def __init__(self, events: Iterable[Event], launches: Sequence[Launch] | None = ()) -> None:
        """`launches` is None if their record is damaged, which leaves the job's time unknown."""
        self.last_event: Event | None = None
        self._launches = launches
        self._time = JobTime()
        self._ranks = _LastAttempt()
        self._has_rank_events = False
        # In a job with no process group: by submission, and then by node.
        self._nodes: dict[int, dict[int, _LastAttempt]] = {}
        self._last_numbers: dict[tuple[int, int], int] = {}
        # The first problem of each kind.
        self._incomplete_step: str | None = None
        self._gap: str | None = None
        self._damage: str | None = None
        for event in events:
            self._add(event)

    @classmethod
    def of_run(cls, run_dir: Path) -> "Summary":
        return cls(stream_events(run_dir), read_launches(run_dir))

    def result(self) -> Result:
        """The result, valid or not."""
        if self._incomplete_step:
            return Result.invalid(self._incomplete_step)
        if self._nodes and self._has_rank_events:
            return Result.invalid("some events do not say which node wrote them")
        if self._nodes:
            by_node = self._nodes[max(self._nodes)]
            result = _of_separate_nodes([by_node[node_rank] for node_rank in sorted(by_node)])
        else:
            result = _of_ranks(self._ranks)
        if self._gap:
            result = replace(result, valid=False, invalid_reason=self._gap)
        if self._damage:
            reasons = filter(None, (self._damage, result.invalid_reason))
            result = replace(result, valid=False, invalid_reason="; ".join(reasons))
        return self._with_job_time(result)

    def _with_job_time(self, result: Result) -> Result:
        result = replace(result, checkpoint=self._time.checkpoint())
        if result.valid and self._ranks.start.get("restart_drill") and not self._time.has_drill():
            return replace(result, valid=False, invalid_reason=_NO_DRILL)
        usual_step_s = result.step_time_s.median
        # Until a job has completed, any of its steps may still be lost.
        if not result.valid or not usual_step_s or self._launches is None:
            return result
        breakdown, recoveries = self._time.account(self._launches, usual_step_s)
        if breakdown is None:
            return result
        goodput = breakdown.productive / breakdown.total
        return replace(result, goodput=goodput, time_breakdown_s=breakdown, recoveries=recoveries)

    def _add(self, event: Event) -> None:
        self.last_event = event
        if event["event"] == "damaged_line":
            self._damage = self._damage or event.get("reason")
            return
        if reason := _incomplete_step(event):
            self._incomplete_step = self._incomplete_step or reason
            return
        if "number" in event:
            self._check_number(event)
        if "node_rank" in event:
            by_node = self._nodes.setdefault(event.get("attempt", 0), {})
            attempt = by_node.get(event["node_rank"]) or _LastAttempt()
            by_node[event["node_rank"]] = attempt.after(event)
        else:
            self._ranks = self._ranks.after(event)
            self._time.add(event)
            self._has_rank_events = True

    def _check_number(self, event: Event) -> None:
        """Events that were read from a log are numbered, so a lost one shows."""
        writer = (event.get("attempt", 0), event.get("node_rank", 0))
        number = event["number"]
        if number != self._last_numbers.get(writer, 0) + 1 and not self._gap:
            self._gap = f"the log has a gap before event {number}; it may have been rotated"
        self._last_numbers[writer] = number


def write_result(run_dir: Path) -> Result:
    """Compute the result and store it."""
    result = Summary.of_run(run_dir).result()
    write_json(run_dir / RESULT_FILE, vars(result))
    return result


def summarise(events: Iterable[Event]) -> Result:
    """Return the result of these events, valid or not."""
    return Summary(events).result()


def step_time_statistics(times: Sequence[float]) -> StepTimes:
    """The mean, median, 95th percentile and standard deviation, where they are defined."""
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


def _of_ranks(attempt: _LastAttempt) -> Result:
    """The result of a job whose ranks work together, and whose rank 0 records for all."""
    start = attempt.start
    steps = attempt.steps
    end = attempt.end
    times = steps.timed_seconds()
    step_time_s = step_time_statistics(times)
    breakdown, bound_by = breakdown_of(attempt.breakdowns, step_time_s.mean)
    ranks = _ranks(start, end)
    slow = end.get("slow_ranks") or []
    peak = None
    if peak_info := start.get("peak"):
        peak = Peak(peak_info["tflops"], peak_info["dtype"], peak_info["source"])
    count = start.get("parameter_count")
    flops = steps.per_second("flops")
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
        timed_steps=len(times),
        step_time_s=step_time_s,
        step_spikes=steps.spikes(),
        step_breakdown_s=breakdown,
        bound_by=bound_by,
        no_breakdown_reason=start.get("no_breakdown_reason"),
        samples_per_s=steps.per_second("samples"),
        tokens_per_s=steps.per_second("tokens"),
        supervised_tokens_per_s=steps.per_second("supervised_tokens"),
        padded_tokens_per_s=steps.per_second("padded_tokens"),
        tflops_per_device=tflops,
        mfu=mfu,
        peak_memory_gb=end.get("peak_memory_gb"),
        attention_kernel=end.get("attention_kernel"),
        loss=steps.loss(),
        slow_ranks=slow,
        ranks=ranks,
        evaluation=end.get("evaluation"),
        data=start.get("data"),
        flops_convention=start.get("flops_convention"),
        peak=peak,
        precision=start.get("precision"),
        parameter_count=ParameterCount(count["total"], count["active"]) if count else None,
        versions=start.get("versions") or {},
        environment=start.get("environment") or {},
        stand_ins=start.get("stand_ins") or [],
        measurements=attempt.measurements.averaged(),
        findings=[
            *(slow_device(rank) for rank in ranks if rank.rank in slow),
            *attempt.findings.values(),
        ],
    )


def _of_separate_nodes(attempts: Sequence[_LastAttempt]) -> Result:
    """The result of a job with no process group. What each node reported is kept, even if
    another one failed."""
    started = [attempt for attempt in attempts if attempt.start]
    if not started:
        return Result.invalid("no node started")

    ranks = [rank for attempt in started for rank in _ranks(attempt.start, attempt.end)]
    if any(len(attempt.start["ranks"]) != 1 for attempt in started):
        return Result.invalid("a node's start event does not name exactly one node")
    problems = []
    for attempt, rank in zip(started, ranks, strict=True):
        if not attempt.end:
            problems.append(f"{rank.host} did not finish")
        elif attempt.end["status"] != "completed":
            problems.append(f"{rank.host}: {attempt.end['reason']}")
    first = started[0].start
    if missing := first["planned_world_size"] - len(started):
        problems.append(f"{missing} of {first['planned_world_size']} nodes never started")
    measurements = _Measurements()
    findings: dict[str, Finding] = {}
    for attempt in started:
        measurements.merge(attempt.measurements)
        findings |= attempt.findings
    if not (problems or measurements or findings):
        problems.append(_NOTHING_MEASURED)
    return Result(
        valid=not problems,
        invalid_reason="; ".join(problems) or None,
        world_size=len(ranks),
        nodes=[rank.host for rank in ranks],
        step_time_s=StepTimes(),
        ranks=ranks,
        versions=first.get("versions") or {},
        environment=first.get("environment") or {},
        stand_ins=first.get("stand_ins") or [],
        measurements=measurements.averaged(),
        findings=list(findings.values()),
    )


def _ranks(start: StartEvent, end: EndEvent) -> list[Rank]:
    places = start.get("ranks", [])
    speeds = chain(end.get("rank_speeds") or [], repeat(None))
    compute_times = chain(end.get("rank_compute_s") or [], repeat(None))
    slow_when = end.get("slow_when") or {}
    return [
        Rank(
            place["rank"],
            place["host"],
            place["device"],
            speed,
            compute_s,
            slow_when.get(str(place["rank"])),
        )
        for place, speed, compute_s in zip(places, speeds, compute_times, strict=False)
    ]


def _incomplete_step(event: Event) -> str | None:
    """A workload that records its own steps may leave out what the rates need."""
    if event["event"] != "step":
        return None
    needed = ("step", "timed", "step_time_s") if event.get("timed") else ("step", "timed")
    missing = [name for name in needed if event.get(name) is None]
    return f"a step event lacks {' and '.join(missing)}" if missing else None


def _invalid_reason(attempt: _LastAttempt) -> str | None:
    start = attempt.start
    steps = attempt.steps
    end = attempt.end
    if (number := steps.first_without_finite_loss()) is not None:
        return f"the loss is not finite at step {number}"
    if end and end["status"] != "completed":
        return str(end["reason"])
    if not start:
        return "the workload never started"
    if len(start["ranks"]) != start["planned_world_size"]:
        return f"the world size is {len(start['ranks'])}, not {start['planned_world_size']}"
    if not end and not start["max_steps"]:
        return "no end record: the run broke off"
    if not end:
        return f"no end record: the run broke off after {len(steps)} of {start['max_steps']} steps"
    if len(end.get("rank_speeds") or start["ranks"]) != len(start["ranks"]):
        return f"the end record does not hold a speed for each of the {len(start['ranks'])} ranks"
    if not steps.are_first(start["max_steps"]):
        return f"the events do not contain each of the {start['max_steps']} steps once"
    if steps and not steps.any_timed():
        return "no step was timed: raise max_steps or lower timing_warmup_steps"
    if not (steps or attempt.measurements or attempt.findings):
        return _NOTHING_MEASURED
    return None
