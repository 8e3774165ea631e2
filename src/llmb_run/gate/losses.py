"""Judging the loss. Data and weights follow from the seed, so the same work gives the same loss."""

from collections.abc import Sequence

from llmb_run.gate.baseline import ReferenceValue
from llmb_run.gate.verdicts import at_best, first_few
from llmb_run.report.build import ValidRun
from llmb_run.report.model import Statistic, Verdict

# Other kernels round differently, and training amplifies that. So a loss may differ from the
# baseline's by the largest of: this share of it, this amount, and this many standard deviations.
_SHARE = 0.2
_AMOUNT = 0.2
_DEVIATIONS = 5


def with_losses(
    verdict: Verdict, runs: Sequence[ValidRun], expected: ReferenceValue | Statistic | None
) -> Verdict:
    """Lower the verdict for each run that has diverged, or has not computed the baseline's loss."""
    diverged: list[str] = []
    too_low: list[str] = []
    for run, result in runs:
        loss = result.loss
        if loss.last is None:
            continue
        ending = f"job {run.record.job_id} ended at {loss.last:.4g}"
        if expected and abs(loss.last - expected.mean) > _tolerance(expected):
            found = diverged if loss.last > expected.mean else too_low
            found.append(f"{ending} against the baseline's {expected.mean:.4g}")
        elif loss.has_diverged:
            diverged.append(f"{ending} after starting at {loss.first:.4g}")
    if diverged:
        verdict = at_best(verdict, "fail", f"the loss diverged: {first_few(diverged)}")
    if too_low:
        reason = f"the loss is too low for the same data and weights: {first_few(too_low)}"
        verdict = at_best(verdict, "inconclusive", reason)
    return verdict


def _tolerance(expected: ReferenceValue | Statistic) -> float:
    return max(_SHARE * abs(expected.mean), _AMOUNT, _DEVIATIONS * (expected.stdev or 0))
