"""Where a run's mean step went, and what bounds it, from the seconds that its ranks recorded."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from llmb_run.contract.events import BREAKDOWN_PARTS, StepBreakdownEvent
from llmb_run.contract.result import Bound, StepBreakdown


def breakdown_of(
    events: Sequence[StepBreakdownEvent], mean_step_s: float | None
) -> tuple[StepBreakdown | None, Bound | None]:
    """The events' shares of the mean step, and the largest."""
    seconds = {part: sum(event["seconds"][part] for event in events) for part in BREAKDOWN_PARTS}
    host_s = seconds.pop("host")
    total_s = sum(seconds.values())
    if not total_s or not mean_step_s:
        return None, None
    parts = {part: value / total_s * mean_step_s for part, value in seconds.items()}
    return StepBreakdown(**parts), _bound(seconds, host_s)


def mean_breakdown(breakdowns: Sequence[StepBreakdown]) -> StepBreakdown:
    """Each part's mean over several runs."""
    parts = vars(breakdowns[0])
    return StepBreakdown(**{part: fmean(vars(each)[part] for each in breakdowns) for part in parts})


def _bound(seconds: Mapping[str, float], host_s: float) -> Bound:
    candidates: dict[Bound, float] = {
        "compute": seconds["compute"] + seconds["optimizer"] - host_s,
        "communication": seconds["communication"],
        "data": seconds["data"],
        "host": host_s,
    }
    return max(candidates, key=candidates.__getitem__)
