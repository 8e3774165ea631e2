"""The types of an acceptance's outcome. Their fields are those of the JSON."""

from dataclasses import dataclass, field
from typing import Literal

from llmb_run.accept.evidence import ExpectedValue, Level, Rules
from llmb_run.contract.records.measurement import Labels, Measurement
from llmb_run.report.faults import AcceptFinding
from llmb_run.report.model import Outcome
from llmb_run.report.standing import Narrowing, PartVerdict

SCHEMA_VERSION = 1
WitnessOutcome = Literal["pass", "fail", "no result"]


@dataclass(frozen=True, kw_only=True)
class JudgedCheck:
    """One check across all the parts that were compared, and the limits that were applied."""

    check: str
    title: str = ""
    # The kind of device, and how it was measured.
    device: str
    labels: Labels = field(default_factory=dict)
    unit: str
    count: int
    typical: float
    # The worst value, which for a latency is the highest.
    lowest: float
    # Fractions of `typical`. None if there were no peers.
    spread: float | None = None
    tolerance: float | None = None
    peer_limit: float | None = None
    # The strictest limit besides the peers'.
    reference: ExpectedValue | None = None
    reference_limit: float | None = None
    # False if its limits all go back to a comparison with peers.
    has_reference: bool = False


@dataclass(frozen=True)
class PairRate:
    """The slowest rail of what one node sent to another. None if they cannot reach each other."""

    sender: str
    receiver: str
    gb_per_s: float | None
    # In its worst half second.
    worst: float | None


@dataclass(frozen=True)
class Switch:
    """A switch, and the result for its uplink."""

    name: str
    parent: str | None
    # Empty above the leaves.
    nodes: list[str]
    verdict: PartVerdict | None
    # Its throughput on its slowest rail, as a fraction of what its nodes could send.
    efficiency: float | None


@dataclass(frozen=True)
class Coverage:
    """How many nodes have been through a stage, in which jobs, and what that has shown."""

    stage: str
    nodes: int
    job_ids: list[str | None]
    # The numbers of its requirements.
    passed: int
    failed: int
    unproven: int


@dataclass(frozen=True, kw_only=True)
class WitnessResult:
    """What a vendor's tool last said about a GPU or a node, and what our own tests say."""

    tool: str
    node: str
    device: str | None
    job_id: str | None
    outcome: WitnessOutcome
    detail: str
    ours: PartVerdict
    # For the all-reduce within the node: the tool's bus bandwidth, and ours.
    gb_per_s: float | None = None
    our_gb_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """The verdict on the evidence."""

    verdict: Outcome
    # Why the verdict claims less than a full test with default limits would, by cause.
    narrowed: dict[Narrowing, str]
    nodes: dict[str, PartVerdict]
    findings: list[AcceptFinding]
    not_judged: list[str]
    # The entries of `not_judged` that prevent a pass.
    obstacles: list[str]
    # The failed and untested nodes, with the reason.
    reasons: dict[str, str]
    checks: list[JudgedCheck]
    coverage: list[Coverage]
    # The stages that failed as a whole. A retest repeats them on all nodes.
    failed_stages: list[str]
    switches: list[Switch]
    # How many rails the nodes have and how NCCL uses them, in words.
    rails: list[str]
    # What each file system is and how fast it is, in words.
    storage: list[str] = field(default_factory=list)
    fabric_rounds: int
    pairs: list[PairRate]
    # The majority's hardware and software, and each GPU's UUID by node.
    inventory: dict[str, str]
    gpus: dict[str, dict[str, str]]
    measurements: list[Measurement]
    witnesses: list[WitnessResult] = field(default_factory=list)

    def nodes_with(self, verdict: PartVerdict) -> list[str]:
        return [node for node, given in self.nodes.items() if given == verdict]


@dataclass(frozen=True)
class EarlierAttempt:
    """The first attempt or a retest, with the verdict that it had when the next one began."""

    id: str
    started_at: str
    verdict: Outcome
    tested: str
    untested: str
    findings: list[AcceptFinding]


@dataclass(frozen=True)
class Revision:
    """One judging of an attempt. An earlier release recorded neither digest nor settings."""

    number: int
    judged_at: str
    verdict: Outcome
    evidence_sha256: str | None
    settings: Rules | None


@dataclass(frozen=True, kw_only=True)
class Acceptance(Judgement):
    """A verdict, with the details of the cluster and the test that its report shows."""

    schema_version: int = SCHEMA_VERSION
    llmb_run: str
    id: str
    # None if it was judged from a bundle.
    revision: int | None
    judged_at: str
    evidence_sha256: str
    settings: Rules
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
    # The nodes that passed, as a host list.
    good_nodes: str
    # The flag that keeps jobs off the failed nodes, and commands that take them out of service.
    exclude: str | None
    drain: list[str]
    history: list[EarlierAttempt]
    # This attempt's earlier verdicts.
    revisions: list[Revision]

    def __bool__(self) -> bool:
        """True only for a pass, so that `assert acceptance` fails on any other verdict."""
        return self.verdict == "pass"
