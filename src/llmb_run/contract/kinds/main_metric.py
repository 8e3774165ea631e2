"""A run's main metric: the one figure that `llmb-run jobs` shows and `tune` ranks by."""

import statistics
from dataclasses import replace

from llmb_run.contract.records.measurement import PLACE_LABELS, Measurement
from llmb_run.contract.records.result import Result

TOKENS_PER_S = "tokens_per_s"


def main_figure(result: Result | None, metric: str) -> Measurement | None:
    """Return a run's value of the metric, with its unit and direction. None if it has no value.

    Any metric but tokens/s is the name of a measurement. Its value is the one for the whole job,
    or else the median over the nodes and devices. Values with other labels are left out.
    """
    if result is None:
        return None
    if metric == TOKENS_PER_S:
        rate = result.tokens_per_s
        return None if rate is None else Measurement(metric, rate, "tokens/s", "higher")
    found = [
        item
        for item in result.measurements
        if item.name == metric and item.labels.keys() <= set(PLACE_LABELS)
    ]
    if not found:
        return None
    used = [item for item in found if not item.labels] or found
    return replace(used[0], value=statistics.median(item.value for item in used), labels={})
