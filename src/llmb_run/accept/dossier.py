"""Everything that a verdict is judged from, and the verdict that follows. It needs no cluster."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

from pydantic_core import to_json

from llmb_run import __version__
from llmb_run.accept.evidence import Evidence, Rules, StageRun
from llmb_run.accept.judge import Judge
from llmb_run.accept.model import Acceptance, EarlierAttempt, Judgement, Revision
from llmb_run.accept.output.confirm import Equipment, confirm_command
from llmb_run.accept.output.disagreements import with_witnesses
from llmb_run.accept.output.reproduce import command_for
from llmb_run.accept.record import AcceptanceRequest, now
from llmb_run.contract.grouping import grouped
from llmb_run.report.faults import Fault
from llmb_run.report.standing import VerdictStatus
from llmb_run.schedulers.base import exclusion_flag
from llmb_run.topology.hostlist import compress, in_order
from llmb_run.topology.tree import Topology

# Gives the command that takes these nodes out of service for this reason, if there is one.
Drain = Callable[[Sequence[str], str], str | None]


@dataclass(frozen=True)
class Collected:
    """What an acceptance and its retests were asked to do, and what their jobs reported."""

    # By attempt, oldest first.
    requests: dict[str, AcceptanceRequest]
    runs: list[StageRun]

    def as_json(self) -> bytes:
        return to_json(self)


@dataclass(frozen=True)
class Circumstances:
    """What a verdict depends on, or shows, besides its own evidence."""

    rules: Rules
    finished_at: str
    known_faults: list[Fault] = field(default_factory=list)
    wrong_answers: list[Fault] = field(default_factory=list)
    history: list[EarlierAttempt] = field(default_factory=list)
    revisions: list[Revision] = field(default_factory=list)


def evidence_of(
    request: AcceptanceRequest,
    runs: Sequence[StageRun],
    known_faults: Sequence[Fault] = (),
    wrong_answers: Sequence[Fault] = (),
) -> Evidence:
    seen = {node for run in runs for node in (*run.finished, *run.failed)}
    return Evidence(
        level=request.level,
        nodes=request.nodes or in_order(seen),
        topology=Topology.parse(request.topology),
        runs=runs,
        devices=request.devices,
        has_fabric=request.has_fabric,
        can_pin=bool(request.nodes),
        checks=request.checks,
        listed_gpus=request.listed_gpus,
        known_faults=known_faults,
        wrong_answers=wrong_answers,
        is_partial=request.is_partial,
        paths=request.paths,
        weakened={
            name: value for name, value in request.overrides.items() if name not in request.harmless
        },
    )


class Dossier:
    def __init__(self, collected: Collected, circumstances: Circumstances) -> None:
        self.collected = collected
        self.circumstances = circumstances
        *_, (self._id, self._request) = collected.requests.items()
        known = circumstances.known_faults, circumstances.wrong_answers
        self._judge = Judge(evidence_of(self._request, collected.runs, *known), circumstances.rules)

    @cached_property
    def judgement(self) -> Judgement:
        judgement = with_witnesses(self._judge.judgement(), self._judge)
        healthy = judgement.nodes_with("pass")
        context = self._request, self._judge.evidence, healthy, self.circumstances.rules.peers_only
        equipment = Equipment(
            judgement.inventory,
            judgement.gpus,
            self._request.devices,
            list(dict.fromkeys([*healthy, *judgement.nodes])),
            self._judge.evidence.behind,
        )
        findings = [
            replace(
                item,
                reproduce=command_for(item, *context) if item.severity == "fail" else None,
                confirm=confirm_command(item, equipment),
            )
            for item in judgement.findings
        ]
        return replace(judgement, findings=findings)

    def acceptance(
        self, revision: int | None, digest: str | None = None, drain: Drain | None = None
    ) -> Acceptance:
        """Return the verdict. `digest` is that of the file which the evidence was read from."""
        request, judgement, circumstances = self._request, self.judgement, self.circumstances
        failed = self._judge.nodes_to_drain()
        commands = (
            drain(nodes, f"llmb-run accept: {judgement.reasons[nodes[0]]}") if drain else None
            for nodes in grouped(failed, judgement.reasons.get)
        )
        return Acceptance(
            **vars(judgement),
            llmb_run=__version__,
            id=self._id,
            revision=revision,
            judged_at=now(),
            evidence_sha256=digest or hashlib.sha256(self.collected.as_json()).hexdigest(),
            settings=circumstances.rules,
            cluster=request.cluster,
            partition=request.partition,
            nodelist=request.nodelist,
            level=request.level,
            peers_only=circumstances.rules.peers_only,
            overrides=request.overrides,
            user=request.user,
            started_at=next(iter(self.collected.requests.values())).started_at,
            finished_at=circumstances.finished_at,
            good_nodes=compress(judgement.nodes_with("pass")),
            exclude=exclusion_flag(request.scheduler, failed) if failed else None,
            drain=list(filter(None, commands)),
            history=circumstances.history,
            revisions=circumstances.revisions,
        )

    def status(self, cleared_before: Sequence[str]) -> VerdictStatus:
        """Return what the verdict says about each part, for later acceptances and for alerts."""
        judge, judgement = self._judge, self.judgement
        ids = self.collected.requests.keys()
        reached = {node for run in self.collected.runs for node in (*run.finished, *run.failed)}
        switches = {
            name
            for item in judge.assessments
            for _, (kind, name, _) in item.samples
            if kind == "switch"
        }
        is_full_strength = judgement.narrowed.keys().isdisjoint(("level", "set", "tolerance"))
        status = VerdictStatus(
            verdict=judgement.verdict,
            partition=self._request.partition,
            finished_at=datetime.fromisoformat(self.circumstances.finished_at),
            replaces=list(ids)[:-1],
            narrowed=list(judgement.narrowed),
            tested_nodes={
                node: given for node, given in judgement.nodes.items() if node in reached
            },
            tested_switches={
                item.name: item.verdict
                for item in judgement.switches
                if item.verdict and item.name in switches
            },
            unreached=[node for node in judgement.nodes if node not in reached],
            faults=self._own(judge.faults),
            wrong_answers=self._own(
                [
                    item
                    for item in judge.cleared
                    if item.finding.kind == "wrong_answer" and not item.is_doubt
                ]
            ),
            cleared=[
                *cleared_before,
                *(
                    item.key
                    for item in judge.cleared
                    if item.acceptance and item.acceptance not in ids
                ),
            ],
            proofs=list(judge.proofs()) if is_full_strength else [],
        )
        if not self._request.is_triage:
            return status
        return replace(
            status, tested_nodes={}, tested_switches={}, unreached=[], cleared=[], proofs=[]
        )

    def _own(self, faults: Sequence[Fault]) -> list[Fault]:
        """Return this acceptance's faults. A stored one keeps the limit that it broke."""
        own = {
            fault.key: replace(fault, acceptance=self._id)
            for fault in faults
            if not fault.acceptance
        }
        own |= {fault.key: fault for fault in faults if fault.acceptance in self.collected.requests}
        return list(own.values())
