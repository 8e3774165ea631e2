"""A run's steps, and where their time went."""

import math
import statistics
from array import array
from collections.abc import Mapping, Sequence
from itertools import compress
from statistics import fmean, mode
from typing import Any

from llmb_run.contract.records.event_types import BREAKDOWN_PARTS, StepBreakdownEvent
from llmb_run.contract.records.events import STEP_COUNTS
from llmb_run.contract.records.result import Bound, Loss, Result, StepBreakdown, StepSpikes

_ABSENT = math.nan
# The loss of a step whose event says that it was not finite.
_NOT_FINITE = math.inf
# A spike takes this many times the median, and is this many median deviations above it.
_SPIKE_RATIO = 1.5
_SPIKE_DEVIATIONS = 8
_MIN_STEPS_FOR_SPIKES = 8


class Steps:
    """What the summary needs of each step event, in the order of the events.

    Columns of numbers take 65 bytes a step, where the events take 2,000.
    """

    def __init__(self) -> None:
        self._numbers = array("q")
        self._timed = array("b")
        self._losses = array("d")
        self._figures = {name: array("d") for name in ("step_time_s", *STEP_COUNTS)}

    def __len__(self) -> int:
        return len(self._numbers)

    def append(self, step: Mapping[str, Any]) -> None:
        self._numbers.append(step["step"])
        self._timed.append(bool(step["timed"]))
        loss = step.get("loss", _ABSENT)
        self._losses.append(_NOT_FINITE if loss is None else loss)
        for name, column in self._figures.items():
            value = step.get(name)
            column.append(_ABSENT if value is None else value)

    def keep_before(self, first_step: int) -> None:
        """Drop the steps that an attempt which begins at this one will do again."""
        is_kept = bytes(number < first_step for number in self._numbers)
        if all(is_kept):
            return
        columns: list[array[Any]] = [self._numbers, self._timed, self._losses]
        for column in (*columns, *self._figures.values()):
            column[:] = array(column.typecode, compress(column, is_kept))

    def are_first(self, count: int) -> bool:
        """Whether these are the steps from 1 to `count`, each once and in order."""
        is_in_order = all(number == place for place, number in enumerate(self._numbers, 1))
        return len(self) == count and is_in_order

    def any_timed(self) -> bool:
        return any(self._timed)

    def timed_seconds(self) -> "array[float]":
        return array("d", compress(self._figures["step_time_s"], self._timed))

    def per_second(self, count: str) -> float | None:
        """The rate of one of STEP_COUNTS over the timed steps. None if any of them lacks it."""
        seconds = sum(compress(self._figures["step_time_s"], self._timed))
        total = sum(compress(self._figures[count], self._timed))
        if not seconds or math.isnan(total):
            return None
        return total / seconds

    def spikes(self) -> StepSpikes | None:
        """None if there are none. A step with more tokens than most may take longer."""
        times = self.timed_seconds()
        if len(times) < _MIN_STEPS_FOR_SPIKES:
            return None
        usual_s = statistics.median(times)
        deviation_s = statistics.median(abs(seconds - usual_s) for seconds in times)
        limit_s = max(_SPIKE_RATIO * usual_s, usual_s + _SPIKE_DEVIATIONS * deviation_s)
        tokens = array("d", compress(self._figures["padded_tokens"], self._timed))
        usual_tokens = statistics.median(tokens)
        spikes = [
            (seconds, number)
            for seconds, count, number in zip(
                times, tokens, compress(self._numbers, self._timed), strict=True
            )
            if seconds > limit_s * (count / usual_tokens if count > usual_tokens > 0 else 1)
        ]
        if not spikes:
            return None
        longest_s, worst_step = max(spikes)
        lost_s = sum(seconds - usual_s for seconds, _ in spikes)
        return StepSpikes(len(spikes), worst_step, longest_s / usual_s, lost_s / sum(times))

    def loss(self) -> Loss:
        if not self._losses:
            return Loss()
        return Loss(_if_finite(self._losses[0]), _if_finite(self._losses[-1]))

    def first_without_finite_loss(self) -> int | None:
        """The number of the first step whose loss was not finite, if there is one."""
        if _NOT_FINITE not in self._losses:
            return None
        return self._numbers[self._losses.index(_NOT_FINITE)]


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def breakdown_of(
    events: Sequence[StepBreakdownEvent], mean_step_s: float | None
) -> tuple[StepBreakdown | None, Bound | None]:
    """Split the mean step by the events' shares, and name the bottleneck."""
    seconds = {part: sum(event["seconds"][part] for event in events) for part in BREAKDOWN_PARTS}
    host_s = seconds.pop("host")
    if not any(seconds.values()) or not mean_step_s:
        return None, None
    return _scaled(seconds, mean_step_s), _bound(seconds, host_s)


def pooled_breakdown(results: Sequence[Result]) -> tuple[StepBreakdown | None, Bound | None]:
    """Split the mean step of all runs by the shares of those that have a breakdown.

    The bottleneck is the most common one, or in a tie the latest.
    """
    breakdowns = [vars(result.step_breakdown_s) for result in results if result.step_breakdown_s]
    means = [result.step_time_s.mean for result in results if result.step_time_s.mean]
    bounds = [result.bound_by for result in reversed(results) if result.bound_by]
    if not (breakdowns and means and bounds):
        return None, None
    seconds = {part: sum(each[part] for each in breakdowns) for part in breakdowns[0]}
    return _scaled(seconds, fmean(means)), mode(bounds)


def _scaled(seconds: Mapping[str, float], step_s: float) -> StepBreakdown:
    shares = StepBreakdown(**seconds).shares()
    return StepBreakdown(**{part: share * step_s for part, share in shares.items()})


def _bound(seconds: Mapping[str, float], host_s: float) -> Bound:
    candidates: dict[Bound, float] = {
        "compute": seconds["compute"] + seconds["optimizer"] - host_s,
        "communication": seconds["communication"],
        "data": seconds["data"],
        "host": host_s,
    }
    return max(candidates, key=candidates.__getitem__)
