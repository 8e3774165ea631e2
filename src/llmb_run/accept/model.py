"""The types of an acceptance's outcome. Their fields are those of the JSON."""

from dataclasses import dataclass, field
from typing import Literal

from llmb_run.accept.evidence import Level, Stage
from llmb_run.accept.references import ExpectedValue
from llmb_run.contract.records.measurement import Finding, Measurement, Part, Severity

SCHEMA_VERSION = 1
NodeVerdict = Literal["pass", "fail", "untested"]
Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class JudgedCheck:
    """One speed over all the parts that were compared, and what it was held against."""

    check: str
    # The kind of device.
    device: str
    unit: str
    count: int
    typical: float
    lowest: float
    # Shares of `typical`. None where there were no peers.
    spread: float | None
    tolerance: float | None
    reference: ExpectedValue | None


@dataclass(frozen=True)
class Switch:
    """A switch, and how its uplink did."""

    name: str
    parent: str | None
    # Empty above the leaves.
    nodes: list[str]
    verdict: NodeVerdict | None
    # What it carried on its slowest rail, as a share of what the nodes could send.
    efficiency: float | None


@dataclass(frozen=True)
class Coverage:
    """How many nodes have been through a stage, and in which jobs."""

    stage: Stage
    nodes: int
    job_ids: list[str | None]


@dataclass
class Conclusions:
    """What each part of the judging adds to the verdict."""

    findings: list[Finding] = field(default_factory=list)
    # What could not be judged. The first kind prevents a pass.
    obstacles: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # By node, why it has neither passed nor failed.
    untested: dict[str, str] = field(default_factory=dict)
    # The untested nodes that the scheduler has marked as down.
    down: set[str] = field(default_factory=set)
    # The ends of slow links, of which only one need be at fault.
    undecided: set[str] = field(default_factory=set)
    # Those that fell short as a whole, and not on any one node.
    failed_stages: set[Stage] = field(default_factory=set)
    measurements: list[Measurement] = field(default_factory=list)
    checks: list[JudgedCheck] = field(default_factory=list)

    def flag(
        self,
        severity: Severity,
        part: Part,
        nodes: list[str],
        check: str,
        message: str,
        action: str,
        *,
        switch: str | None = None,
        measured: float | None = None,
        expected: float | None = None,
        unit: str | None = None,
    ) -> None:
        self.findings.append(
            Finding(severity, part, nodes, switch, check, measured, expected, unit, message, action)
        )


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """The verdict on the evidence."""

    verdict: Verdict
    nodes: dict[str, NodeVerdict]
    findings: list[Finding]
    not_judged: list[str]
    # Those of `not_judged` that prevent a pass.
    obstacles: list[str]
    # By node, why it has failed or is untested.
    reasons: dict[str, str]
    checks: list[JudgedCheck]
    coverage: list[Coverage]
    # Those that fell short as a whole, which a retest repeats on all nodes.
    failed_stages: list[Stage]
    switches: list[Switch]
    fabric_rounds: int
    # What most nodes have, and by node, each GPU's UUID.
    inventory: dict[str, str]
    gpus: dict[str, dict[str, str]]
    measurements: list[Measurement]

    def nodes_with(self, verdict: NodeVerdict) -> list[str]:
        return [node for node, given in self.nodes.items() if given == verdict]


@dataclass(frozen=True)
class EarlierAttempt:
    """The first attempt or a retest, as it stood when it ended."""

    id: str
    started_at: str
    verdict: Verdict
    tested: str
    untested: str
    findings: list[Finding]


@dataclass(frozen=True, kw_only=True)
class Acceptance(Judgement):
    """A verdict, with all that its report says of the cluster and the test."""

    schema_version: int = SCHEMA_VERSION
    llmb_run: str
    id: str
    cluster: str | None
    partition: str | None
    # Set if only a part of the partition was to be tested.
    nodelist: str | None
    level: Level
    peers_only: bool
    # The stages' parameters that were changed from their defaults.
    overrides: dict[str, str]
    user: str
    started_at: str
    finished_at: str
    # The flag that keeps jobs off the failed nodes, and commands that take them out of service.
    exclude: str | None
    drain: list[str]
    history: list[EarlierAttempt]

    def __bool__(self) -> bool:
        """So that `assert acceptance` cannot pass a cluster that failed."""
        return self.verdict == "pass"
