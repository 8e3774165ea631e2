"""Where a job's time went over all its attempts, and what each restart cost.

Attempts may run on nodes whose clocks differ. So everything within an attempt is measured on one
clock, and only the wait between two attempts compares two.

On Kubeflow, and for ranks started by hand, an attempt ends with its last event. After Kueue has
suspended a job, only the time since its pods came back counts. XLA and Neuron do not say when they
compile, so their first step's extra time counts as start-up.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean

from llmb_run.contract.records.event_types import (
    CheckpointEvent,
    Event,
    RestoreEvent,
    StartEvent,
    StepEvent,
)
from llmb_run.contract.records.launches import Launch
from llmb_run.contract.records.result import CheckpointFigures, Recovery, TimeBreakdown

_PARTS = tuple(TimeBreakdown.__dataclass_fields__)


@dataclass
class _Attempt:
    """What the events say of one attempt. Times are by the clock of its rank 0."""

    launched_at: float | None
    process_started_at: float
    first_step: int
    load_s: float
    # When its first step began, or else when it was ready to.
    ready_at: float
    # Its last event that shows work, and its last of any kind.
    worked_until: float
    last_event_at: float
    stall_s: float = 0
    was_drilled: bool = False
    has_completed: bool = False
    # By step, in order.
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    seconds: "array[float]" = field(default_factory=lambda: array("d"))
    compiled: "array[int]" = field(default_factory=lambda: array("b"))

    def add_step(self, step: StepEvent) -> None:
        seconds = step.get("step_time_s") or 0
        if not self.numbers:
            self.ready_at = max(self.ready_at, step.get("time", 0) - seconds)
        self.numbers.append(step["step"])
        self.seconds.append(seconds)
        self.compiled.append(bool(step.get("compiled")))


@dataclass
class _Span:
    """One attempt's share of the job's time."""

    began: float
    ended: float
    parts: dict[str, float]
    # None if its ranks never got as far as their start event.
    attempt: _Attempt | None = None
    # From its last work to its end. None if nothing recorded that end.
    teardown_s: float | None = None
    lost_steps: int = 0
    # None if no script has recorded the attempt.
    job_id: str | None = None


class JobTime:
    """Follows the events of a job's ranks, at 17 bytes a step."""

    def __init__(self) -> None:
        self._attempts: list[_Attempt] = []
        # False once an attempt lacks its times, as those of earlier releases do.
        self._has_times = True
        self._has_earlier_job = False
        self._next_load_s = 0.0
        self._saves: list[CheckpointEvent] = []
        self._loads: list[RestoreEvent] = []

    def add(self, event: Event) -> None:
        if event["event"] == "start":
            self._start(event)
        elif event["event"] == "restore":
            self._loads.append(event)
            self._next_load_s = event.get("load_s") or 0
        else:
            if event["event"] == "checkpoint":
                self._saves.append(event)
            if self._attempts:
                _follow(self._attempts[-1], event)

    def has_drill(self) -> bool:
        return any(attempt.was_drilled for attempt in self._attempts[:-1])

    def checkpoint(self) -> CheckpointFigures | None:
        """The figures of the saves and loads of all attempts. None if none was measured."""
        saves = [save for save in self._saves if save.get("save_s") is not None]
        loads = [load for load in self._loads if load.get("load_s") is not None]
        if not saves and not loads:
            return None
        # A job that saves in the background still waits for its last save, which is not typical.
        background = [save for save in saves if save.get("background")]
        typical = background or saves
        return CheckpointFigures(
            bytes=saves[-1].get("bytes") if saves else loads[-1].get("bytes"),
            save_s=_mean([save["save_s"] for save in typical]),
            load_s=_mean([load["load_s"] for load in loads]),
            stall_s=_mean([_stall_s(save) for save in typical]),
            saves=len(saves),
            background=bool(background),
        )

    def account(
        self, launches: Sequence[Launch], usual_step_s: float
    ) -> tuple[TimeBreakdown | None, list[Recovery]]:
        """Split the time of a job that has completed, and give each of its restarts."""
        if not self._has_times or not self._attempts:
            return None, []
        spans = list(self._spans(launches, usual_step_s))
        parts = {part: sum(span.parts[part] for span in spans) for part in _PARTS}
        parts["waiting"] = _waiting_s(spans)
        started = [place for place, span in enumerate(spans) if span.attempt]
        recoveries = [_recovery(spans[lost : next_ + 1]) for lost, next_ in pairwise(started)]
        return TimeBreakdown(**parts), recoveries

    def _start(self, event: StartEvent) -> None:
        load_s, self._next_load_s = self._next_load_s, 0
        launched_at = event.get("launched_at")
        process_started_at = event.get("process_started_at") or launched_at
        is_by_hand = launched_at is None
        is_after_end = self._attempts and self._attempts[-1].has_completed
        if is_by_hand and is_after_end and event["first_step"] == 1:
            # Not a restart, but another job in the same directory.
            self._attempts, self._saves, self._loads = [], [], []
            self._has_times = self._has_earlier_job = True
        if process_started_at is None or (now := event.get("time")) is None:
            self._has_times = False
            process_started_at = now = 0
        self._attempts.append(
            _Attempt(launched_at, process_started_at, event["first_step"], load_s, now, now, now)
        )

    def _spans(self, launches: Sequence[Launch], usual_step_s: float) -> Iterator[_Span]:
        """Yield every attempt in order, with those that only the job script has recorded."""
        attempts = self._attempts
        places = {launch.began: place for place, launch in enumerate(launches)}
        seen = len(launches) if self._has_earlier_job else 0
        for number, attempt in enumerate(attempts):
            later = attempts[number + 1 :]
            began, ended, job_id = attempt.launched_at, None, None
            if began is not None and began in places:
                place = places[began]
                yield from map(_failed_start, launches[seen:place])
                seen = max(seen, place + 1)
                ended, job_id = launches[place].ended, launches[place].job_id
            # torchrun's --max-restarts makes several attempts in one launch.
            if number and attempts[number - 1].launched_at == began:
                began = None
            if later and later[0].launched_at == attempt.launched_at:
                ended = None
            lost_from = min((other.first_step for other in later), default=math.inf)
            yield replace(_span(attempt, began, ended, lost_from, usual_step_s), job_id=job_id)


def _follow(attempt: _Attempt, event: Event) -> None:
    """Add an event that comes after the attempt's start event."""
    is_work = True
    if event["event"] == "step":
        attempt.add_step(event)
    elif event["event"] == "checkpoint":
        attempt.stall_s += _stall_s(event)
    elif event["event"] == "drill":
        attempt.was_drilled = True
    elif event["event"] == "end":
        if event.get("before_start"):
            return  # it belongs to a later attempt
        attempt.has_completed = event["status"] == "completed"
        is_work = event["status"] != "failed"
    attempt.last_event_at = max(attempt.last_event_at, event.get("time") or 0)
    if is_work:
        attempt.worked_until = attempt.last_event_at


def _span(
    attempt: _Attempt, began: float | None, ended: float | None, lost_from: float, usual_s: float
) -> _Span:
    """Split an attempt that was launched at `began`, and whose steps from `lost_from` were lost."""
    ranks_s = attempt.last_event_at - attempt.process_started_at
    if began is None:
        began = attempt.process_started_at
    # The script may run on another host than rank 0. Its own clock limits the error that makes.
    lead_s = max(attempt.process_started_at - began, 0)
    tail_s = 0.0
    if ended is not None:
        outside_s = max(ended - began - ranks_s, 0)
        lead_s = min(lead_s, outside_s)
        tail_s = outside_s - lead_s
    total_s = lead_s + ranks_s + tail_s

    parts = dict.fromkeys(_PARTS, 0.0)
    parts["loading"] = attempt.load_s
    parts["saving"] = attempt.stall_s
    setup_s = attempt.ready_at - attempt.process_started_at - attempt.load_s
    parts["startup"] = lead_s + max(setup_s, 0)
    lost_steps = 0
    for place, number in enumerate(attempt.numbers):
        seconds = attempt.seconds[place]
        if seconds > usual_s and (attempt.compiled[place] or place == 0):
            # Even with no compiler, the first step opens connections and allocates memory.
            parts["compiling" if attempt.compiled[place] else "startup"] += seconds - usual_s
            seconds = usual_s
        lost_steps += number >= lost_from
        parts["repeated" if number >= lost_from else "productive"] += seconds
    parts["other"] = max(total_s - sum(parts.values()), 0)

    noticing_s = attempt.last_event_at - attempt.worked_until
    teardown_s = noticing_s + tail_s if ended is not None or noticing_s else None
    return _Span(began, began + total_s, parts, attempt, teardown_s, lost_steps)


def _failed_start(launch: Launch) -> _Span:
    """An attempt that never trained. If it was killed, its time counts as waiting."""
    ended = max(launch.began, launch.ended or launch.began)
    parts = dict.fromkeys(_PARTS, 0.0) | {"startup": ended - launch.began}
    return _Span(launch.began, ended, parts, job_id=launch.job_id)


def _waiting_s(spans: Sequence[_Span]) -> float:
    return sum(max(later.began - earlier.ended, 0.0) for earlier, later in pairwise(spans))


def _recovery(spans: Sequence[_Span]) -> Recovery:
    """The restart from the first of these attempts to the last, past any that failed to start."""
    lost, *later = spans
    phases = {
        "waiting": _waiting_s(spans),
        **{
            part: sum(span.parts[part] for span in later)
            for part in ("startup", "loading", "compiling")
        },
        "repeated": lost.parts["repeated"],
    }
    return Recovery(
        drill=bool(lost.attempt and lost.attempt.was_drilled),
        requeued=bool(lost.job_id) and lost.job_id == later[-1].job_id,
        lost_steps=lost.lost_steps,
        detection=lost.teardown_s,
        total=sum(phases.values()) + (lost.teardown_s or 0),
        **phases,
    )


def _stall_s(save: CheckpointEvent) -> float:
    stall_s = save.get("stall_s")
    return (save.get("save_s") or 0) if stall_s is None else stall_s


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
