"""Says how the settings narrow what a verdict claims."""

from collections.abc import Iterator, Sequence

from llmb_run.accept.evidence import Evidence, Rules
from llmb_run.accept.model import JudgedCheck
from llmb_run.accept.rules.assessment import Assessment
from llmb_run.config.cluster.figures import ANY_SPEED
from llmb_run.report.standing import Narrowing
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.hostlist import some_nodes


def narrowed(
    evidence: Evidence, rules: Rules, assessments: Sequence[Assessment]
) -> dict[Narrowing, str]:
    checks = [check for item in assessments for check in item.checks if check.check in CRITERIA]
    lines: dict[Narrowing, str] = {}
    if evidence.level == "smoke":
        lines["level"] = "a smoke test finds only gross and steady faults"
    if evidence.is_partial:
        lines["nodes"] = f"it covers only {some_nodes(evidence.nodes)}"
    if evidence.weakened:
        settings = ", ".join(f"{name}={value}" for name, value in evidence.weakened.items())
        lines["set"] = f"the tests ran with {settings}"
    if wider := _listed(list(_wider_tolerances(checks, rules))):
        lines["tolerance"] = f"the config widens the tolerance for {wider}"
    if lower := _listed([text for item in assessments for text in item.lowered.values()]):
        lines["expect"] = f"the config asks for less than is usual of {lower}"
    if unlimited := _listed([check for item in assessments for check in item.peers_only]):
        lines["peers_only"] = (
            f"there is no reference for {unlimited}, so a uniformly slow cluster would pass too"
        )
    return lines


def unreferenced(checks: Sequence[JudgedCheck]) -> Iterator[str]:
    without = [check for check in checks if check.reference is None]
    if names := [check.check for check in without if check.tolerance is not None]:
        yield f"Compared with peers only (no reference value): {_listed(names)}."
    if names := [check.check for check in without if check.tolerance is None]:
        yield f"Measured but not judged (no peers or reference value): {_listed(names)}."


def _wider_tolerances(checks: Sequence[JudgedCheck], rules: Rules) -> Iterator[str]:
    for check in checks:
        allowed = rules.tolerance.get(check.check, 0)
        if allowed > (CRITERIA[check.check].min_tolerance(rules.on_cpu) or 0):
            yield f"{check.check} ({'any speed' if allowed == ANY_SPEED else f'{allowed:.0%}'})"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(names))
