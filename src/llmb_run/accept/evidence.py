"""The evidence that an acceptance's jobs have reported, and the settings that it is judged by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from llmb_run.config.cluster.acceptance import ON_GPU
from llmb_run.contract.hardware import is_gpu
from llmb_run.contract.records.measurement import (
    Finding,
    Labels,
    Measurement,
    Note,
    Probes,
    Transfer,
)
from llmb_run.report.faults import Fault
from llmb_run.schedulers.base import Unavailable
from llmb_run.topology.tree import Topology

Level = Literal["smoke", "quick", "standard", "burn-in"]
SITE = "acceptance.expect"


@dataclass(frozen=True)
class ExpectedValue:
    """An expected value in its criterion's unit, and the share by which a part may be slower."""

    value: float
    tolerance: float
    source: str
    method: str
    # It applies only to measurements with these labels.
    labels: Labels = field(default_factory=dict)


@dataclass(frozen=True)
class Contract:
    """What was bought. None means that nothing was said."""

    gpu: str | None = None
    gpus_per_node: int | None = None
    ports: int | None = None
    port_gbit: float | None = None
    driver: str | None = None
    mtu: int | None = None
    vendor: str | None = None
    order: str | None = None
    # By path: the `read` and `write` rates of all nodes at once, in GB/s.
    storage: dict[str, dict[str, float | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class EarlierFigure:
    """What was typical of one check in an earlier acceptance."""

    check: str
    device: str
    labels: Labels
    value: float
    # False if it was itself compared only with peers, and so proves nothing about the whole.
    is_reference: bool


@dataclass(frozen=True)
class EarlierPass:
    """An earlier acceptance that serves as a reference."""

    id: str
    figures: list[EarlierFigure]
    inventory: dict[str, str]


@dataclass(frozen=True)
class Rules:
    """The settings for judging measurements."""

    peers_only: bool = False
    # By check. These override all other references, and the tolerances derived from the spread.
    expect: Mapping[str, ExpectedValue] = field(default_factory=dict)
    tolerance: Mapping[str, float] = field(default_factory=dict)
    # What a leaf's nodes can send, divided by what its uplink can carry. None if unknown.
    oversubscription: float | None = None
    on_cpu: bool = False
    contract: Contract = field(default_factory=Contract)
    baseline: EarlierPass | None = None

    def for_device(self, device_name: str) -> "Rules":
        """Return the rules for one kind of GPU, whose own figures replace those for all."""
        named = ((*key.partition(ON_GPU), value) for key, value in self.expect.items())
        own = {check: value for check, _, gpu, value in named if gpu and is_gpu(device_name, gpu)}
        return replace(self, expect={**self.expect, **own}) if own else self


@dataclass
class JobEvidence:
    """One job. A node in none of the four groups was cut off by another node's failure."""

    job_id: str | None
    # The nodes that it was sent to, if it could be sent to chosen ones, and the devices of each.
    nodes: list[str] = field(default_factory=list)
    devices: int = 0
    # Its numeric parameters.
    sizes: dict[str, float] = field(default_factory=dict)
    # In seconds since the epoch.
    began_at: float = 0
    ended_at: float = 0
    finished: list[str] = field(default_factory=list)
    # The nodes that hung or died, reported an error, or never ran, each with the reason.
    lost: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, Unavailable] = field(default_factory=dict)
    # Why the job failed, if no single node caused it.
    problem: str | None = None
    measurements: list[Measurement] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    probes: list[Probes] = field(default_factory=list)


@dataclass
class StageRun:
    """One stage's jobs that were sent together. A stage may be run again for some nodes."""

    stage: str
    # 0 for the first attempt at the cluster, and then the number of the retest.
    attempt: int
    subjects: list[str]
    # Healthy nodes that run with the subjects, for comparison.
    partners: list[str] = field(default_factory=list)
    jobs: list[JobEvidence] = field(default_factory=list)

    @property
    def finished(self) -> set[str]:
        return {node for job in self.jobs for node in job.finished}

    @property
    def skipped(self) -> dict[str, Unavailable]:
        return {node: reason for job in self.jobs for node, reason in job.skipped.items()}

    @property
    def failed(self) -> set[str]:
        return {node for job in self.jobs for node in (*job.lost, *job.errors)}


@dataclass(frozen=True)
class Evidence:
    """All the evidence of an acceptance so far, including its retests."""

    level: Level
    nodes: Sequence[str]
    topology: Topology
    runs: Sequence[StageRun]
    # The devices to test on each node.
    devices: int
    # False on one machine, or in a partition of one node.
    has_fabric: bool = True
    # False if jobs cannot choose their nodes.
    can_pin: bool = True
    # The site's own checks, each with whether its nodes work alone.
    checks: Mapping[str, bool] = field(default_factory=dict)
    # Each node's GPUs according to the scheduler.
    listed_gpus: Mapping[str, int] = field(default_factory=dict)
    # What earlier verdicts found in these parts, and no test has cleared.
    known_faults: Sequence[Fault] = ()
    # The wrong answers that they have ever given.
    wrong_answers: Sequence[Fault] = ()
    # Whether the nodes are only some of their partition, and the parameters that weaken the tests.
    is_partial: bool = False
    weakened: Mapping[str, str] = field(default_factory=dict)
    # The file systems to test.
    paths: Sequence[str] = ()

    def runs_of(self, stage: str) -> list[StageRun]:
        return [run for run in self.runs if run.stage == stage]

    @cached_property
    def behind(self) -> dict[str, list[str]]:
        """The nodes behind each switch that has an uplink to others of them."""
        return self.topology.of(self.nodes).by_uplink(self.nodes)
