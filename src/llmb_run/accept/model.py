"""The types of an acceptance's outcome. Their fields are those of the JSON."""

from dataclasses import dataclass, field
from typing import Literal

from llmb_run.accept.evidence import Level, Stage
from llmb_run.accept.references import ExpectedValue
from llmb_run.contract.records.measurement import Finding, Measurement, Part, Severity
from llmb_run.report.model import Outcome
from llmb_run.topology.criteria import CRITERIA

SCHEMA_VERSION = 1
NodeVerdict = Literal["pass", "fail", "untested"]


@dataclass(frozen=True)
class JudgedCheck:
    """One check across all the parts that were compared, and the limits that were applied."""

    check: str
    # The kind of device.
    device: str
    unit: str
    count: int
    typical: float
    lowest: float
    # Fractions of `typical`. None if there were no peers.
    spread: float | None
    tolerance: float | None
    reference: ExpectedValue | None


@dataclass(frozen=True)
class Switch:
    """A switch, and the result for its uplink."""

    name: str
    parent: str | None
    # Empty above the leaves.
    nodes: list[str]
    verdict: NodeVerdict | None
    # Its throughput on its slowest rail, as a fraction of what its nodes could send.
    efficiency: float | None


@dataclass(frozen=True)
class Coverage:
    """How many nodes have been through a stage, and in which jobs."""

    stage: Stage
    nodes: int
    job_ids: list[str | None]


@dataclass
class Conclusions:
    """The results that the rules collect on the way to a verdict."""

    findings: list[Finding] = field(default_factory=list)
    # What could not be judged. Obstacles prevent a pass, and remarks do not.
    obstacles: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # The nodes that have neither passed nor failed, with the reason.
    untested: dict[str, str] = field(default_factory=dict)
    # The untested nodes that the scheduler has marked as down.
    down: set[str] = field(default_factory=set)
    # The nodes at both ends of slow links, where it is not known which end is at fault.
    undecided: set[str] = field(default_factory=set)
    # The stages that failed as a whole, rather than on a particular node.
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
        measured: float | None = None,
        expected: float | None = None,
        unit: str | None = None,
    ) -> None:
        self.findings.append(
            Finding(severity, part, nodes, None, check, measured, expected, unit, message, action)
        )

    def flag_slow(
        self,
        check: str,
        nodes: list[str],
        message: str,
        measured: float,
        expected: float,
        action: str | None = None,
        part: Part | None = None,
    ) -> None:
        """Add a failure of a speed check. The check's criterion supplies the defaults."""
        usual = CRITERIA[check]
        action = action or usual.action
        self.flag(
            "fail",
            part or usual.part,
            nodes,
            check,
            message,
            action,
            measured,
            expected,
            usual.unit,
        )


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """The verdict on the evidence."""

    verdict: Outcome
    nodes: dict[str, NodeVerdict]
    findings: list[Finding]
    not_judged: list[str]
    # The entries of `not_judged` that prevent a pass.
    obstacles: list[str]
    # The failed and untested nodes, with the reason.
    reasons: dict[str, str]
    checks: list[JudgedCheck]
    coverage: list[Coverage]
    # The stages that failed as a whole. A retest repeats them on all nodes.
    failed_stages: list[Stage]
    switches: list[Switch]
    fabric_rounds: int
    # The majority's hardware and software, and each GPU's UUID by node.
    inventory: dict[str, str]
    gpus: dict[str, dict[str, str]]
    measurements: list[Measurement]

    def nodes_with(self, verdict: NodeVerdict) -> list[str]:
        return [node for node, given in self.nodes.items() if given == verdict]


@dataclass(frozen=True)
class EarlierAttempt:
    """The first attempt or a retest, with the verdict that it had when it ended."""

    id: str
    started_at: str
    verdict: Outcome
    tested: str
    untested: str
    findings: list[Finding]


@dataclass(frozen=True, kw_only=True)
class Acceptance(Judgement):
    """A verdict, with the details of the cluster and the test that its report shows."""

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
        """True only for a pass, so that `assert acceptance` fails on any other verdict."""
        return self.verdict == "pass"
