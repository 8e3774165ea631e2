"""Describes an acceptance's checks as pieces of work, and summarises its verdict."""

from collections.abc import Iterator, Sequence

from llmb_run.accept.model import Acceptance, JudgedCheck
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import size_text
from llmb_run.report.model import Params, Statistic
from llmb_run.runs.run import Run
from llmb_run.sidebyside.benchmarks import PATH
from llmb_run.sidebyside.model import AcceptanceSummary
from llmb_run.sidebyside.work import DoneWork, MeasuredFigure
from llmb_run.topology.criteria import BURN_IN, CRITERIA, NODE_ALL_REDUCE, TRAINING

LABEL = "acceptance"
_RANKS = "ranks"
_BURN_IN_S = "burn_in_s"
# These run on all of one node's devices, so their number of ranks is the node's design.
_WITHIN_A_NODE = (NODE_ALL_REDUCE, TRAINING)


def summary_of(acceptance: Acceptance) -> AcceptanceSummary:
    return AcceptanceSummary(
        id=acceptance.id,
        verdict=acceptance.verdict,
        level=acceptance.level,
        nodes=len(acceptance.nodes),
        failed_nodes=len(acceptance.nodes_with("fail")),
        untested_nodes=len(acceptance.nodes_with("untested")),
        faults=[item.message for item in acceptance.findings if item.severity == "fail"],
        narrowed=list(acceptance.narrowed.values()),
    )


def work_of_checks(cluster: int, acceptance: Acceptance, runs: Sequence[Run]) -> Iterator[DoneWork]:
    # Above `smoke`, a higher level only adds stages and time, which leave a typical rate as it is.
    strength: Params = {"level": "smoke" if acceptance.level == "smoke" else "above smoke"}
    if "set" in acceptance.narrowed:
        strength |= acceptance.overrides
    # A burn-in gives its slowest interval, which falls as it gets longer.
    lengths = sorted({str(run.record.params.get(_BURN_IN_S) or "") for run in runs} - {""})
    of_burn_in = strength | {_BURN_IN_S: " or ".join(lengths)}
    for same_check in grouped(acceptance.checks, lambda check: check.check):
        for repeated in grouped(same_check, lambda check: repr((check.device, check.labels))):
            # Only the burn-in measures the same thing in a second stage.
            for is_burn_in, check in enumerate(repeated):
                name = _name(check, same_check, bool(is_burn_in))
                task = of_burn_in if is_burn_in or check.check == BURN_IN else strength
                yield _work(cluster, check, name, task, bool(is_burn_in))


def _work(
    cluster: int, check: JudgedCheck, name: str, strength: Params, is_burn_in: bool
) -> DoneWork:
    of_site = [PATH, "nvls", *([_RANKS] if check.check in _WITHIN_A_NODE else [])]
    labels: Params = {
        label: size_text(value) if label == "bytes" and isinstance(value, int) else value
        for label, value in check.labels.items()
    }
    task = strength | {label: value for label, value in labels.items() if label not in of_site}
    better = CRITERIA[check.check].better if check.check in CRITERIA else "higher"
    typical = Statistic(check.typical, stdev=None, ci95=None, n=1)
    worst = check.lowest if check.count > 1 else None
    return DoneWork(
        cluster=cluster,
        label=LABEL,
        family=(check.check, is_burn_in),
        title=(check.check, is_burn_in),
        figures=[MeasuredFigure(name, check.unit, better, typical, worst)],
        task=task,
        asked_for=frozenset(task),
        site={label: value for label, value in labels.items() if label in of_site},
        tokens_per_s=typical if check.check == TRAINING else None,
    )


def _name(check: JudgedCheck, same_check: Sequence[JudgedCheck], is_burn_in: bool) -> str:
    """Return the check's title, with what sets it apart if it was judged more than once."""
    details = [check.device] if any(other.device != check.device for other in same_check) else []
    details += [
        f"{label}={value}"
        for label, value in check.labels.items()
        if any(other.labels.get(label) != value for other in same_check)
    ]
    if is_burn_in:
        details.append("burn-in")
    title = check.title or check.check
    return f"{title} ({', '.join(details)})" if details else title
