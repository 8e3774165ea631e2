"""The command that tests a finding's part again, with as few other nodes as it takes."""

import itertools
import shlex
from collections.abc import Sequence

from llmb_run.accept.evidence import Evidence
from llmb_run.accept.record import AcceptanceRequest
from llmb_run.accept.stages.levels import lowest_level_with
from llmb_run.accept.stages.storage import StorageStage
from llmb_run.report.faults import AcceptFinding
from llmb_run.topology.hostlist import compress

_PARTNERS = 3
_PARTNER_SWITCHES = 2


def command_for(
    finding: AcceptFinding,
    request: AcceptanceRequest,
    evidence: Evidence,
    healthy: Sequence[str],
    peers_only: bool,
) -> str:
    level = lowest_level_with(finding.stage)
    if finding.stage == "fabric" and request.level in ("standard", "burn-in"):
        level = "standard"  # its rounds are longer
    words = ["llmb-run", "accept", "--level", level]
    if level == "burn-in" and request.duration_s:
        words += ["--duration", f"{request.duration_s}s"]
    if not request.nodes:
        words += ["--nodes", str(len(evidence.nodes))]
    elif request.partition:
        words += ["--partition", request.partition]
        if nodelist := compress(_nodes_for(finding, evidence, healthy)) or request.nodelist:
            words += ["--nodelist", nodelist]
    if finding.stage == StorageStage.name:
        for path in [finding.path] if finding.path else request.paths[:1]:
            words += ["--path", path]
    if peers_only:
        words.append("--peers-only")
    for setting in request.overrides.items() if level == request.level else ():
        words += ["--set", "=".join(setting)]
    return shlex.join(words)


def _nodes_for(finding: AcceptFinding, evidence: Evidence, healthy: Sequence[str]) -> set[str]:
    """Return the nodes to test, or none if it takes all of them."""
    fabric_of = evidence.topology.fabric_of
    if finding.switch in evidence.behind:
        parent_of = evidence.topology.parent_of
        fabric = fabric_of.get(evidence.behind[finding.switch][0])
        siblings = [
            name
            for name in evidence.behind
            if name != finding.switch
            and parent_of.get(name) == parent_of.get(finding.switch)
            and fabric_of.get(evidence.behind[name][0]) == fabric
        ]
        switches = (finding.switch, *siblings[:_PARTNER_SWITCHES])
        return {node for name in switches for node in evidence.behind[name]}
    # A wrong answer in a job over several nodes may need all of them.
    if not finding.nodes or (finding.kind == "wrong_answer" and finding.partners):
        return set()
    fabrics = set(map(fabric_of.get, finding.nodes))
    others = dict.fromkeys([*finding.partners, *healthy])
    partners = (node for node in others if fabric_of.get(node) in fabrics)
    return {*finding.nodes, *itertools.islice(partners, _PARTNERS)}
