"""Where a run's mean step went, and its bottleneck, from the seconds that its ranks recorded."""

from collections.abc import Mapping, Sequence
from statistics import fmean, mode

from llmb_run.contract.records.event_types import BREAKDOWN_PARTS, StepBreakdownEvent
from llmb_run.contract.records.result import Bound, Result, StepBreakdown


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
