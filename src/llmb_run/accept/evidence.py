"""The stages of an acceptance, and the evidence that its jobs have reported."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from llmb_run.accept.references import ExpectedValue
from llmb_run.contract.records.measurement import Finding, Measurement, Note, Transfer
from llmb_run.schedulers.base import Unavailable
from llmb_run.topology.tree import Topology

Level = Literal["quick", "standard", "burn-in"]
Stage = Literal["nodes", "fabric", "collectives", "training", "scaling", "burn-in"]

_QUICK: tuple[Stage, ...] = ("nodes", "fabric", "collectives")
STAGES: dict[Level, tuple[Stage, ...]] = {
    "quick": _QUICK,
    "standard": (*_QUICK, "training", "scaling"),
    "burn-in": (*_QUICK, "training", "scaling", "burn-in"),
}
# In these stages, each node is tested alone. In the others, one job spans all nodes.
SOLO_STAGES: tuple[Stage, ...] = ("nodes", "training", "burn-in")


@dataclass(frozen=True)
class Rules:
    """The site's settings for judging measurements."""

    peers_only: bool = False
    # By check. These override the published references, and the tolerances derived from the spread.
    expect: Mapping[str, ExpectedValue] = field(default_factory=dict)
    tolerance: Mapping[str, float] = field(default_factory=dict)
    # What a leaf's nodes can send, divided by what its uplink can carry. None if unknown.
    oversubscription: float | None = None
    on_cpu: bool = False


@dataclass
class JobEvidence:
    """One finished job. A node in none of the four groups was cut off by another node's failure."""

    job_id: str | None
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


@dataclass
class StageRun:
    """One stage's jobs that were sent together. A stage may be run again for some nodes."""

    stage: Stage
    # 0 for the first attempt at the cluster, and then the number of the retest.
    attempt: int
    subjects: list[str]
    # Healthy nodes that run with the subjects, for comparison.
    partners: list[str] = field(default_factory=list)
    jobs: list[JobEvidence] = field(default_factory=list)

    @cached_property
    def finished(self) -> set[str]:
        return {node for job in self.jobs for node in job.finished}

    @cached_property
    def skipped(self) -> dict[str, Unavailable]:
        return {node: reason for job in self.jobs for node, reason in job.skipped.items()}

    @cached_property
    def failed(self) -> set[str]:
        return {node for job in self.jobs for node in (*job.lost, *job.errors)}

    @property
    def problem(self) -> str | None:
        return next((f"job {job.job_id}: {job.problem}" for job in self.jobs if job.problem), None)


@dataclass(frozen=True)
class Evidence:
    """All the evidence of an acceptance so far, including its retests."""

    level: Level
    nodes: Sequence[str]
    topology: Topology
    runs: Sequence[StageRun]
    # False on one machine, or in a partition of one node.
    has_fabric: bool = True

    @property
    def stages(self) -> list[Stage]:
        """The stages that a node must pass."""
        return [stage for stage in STAGES[self.level] if self.has_fabric or stage in SOLO_STAGES]

    def runs_of(self, stage: Stage) -> list[StageRun]:
        return [run for run in self.runs if run.stage == stage]

    def last_attempts(self, stage: Stage) -> dict[str, int]:
        """Return the last attempt in which each node finished or failed this stage.

        If a retest could not reach a node, its earlier result therefore still counts.
        """
        attempts: dict[str, int] = {}
        for run in self.runs_of(stage):
            subjects = set(run.subjects)
            for node in run.finished | run.failed:
                if node in subjects or node not in attempts:
                    attempts[node] = run.attempt
        return attempts

    def current_jobs(self, stage: Stage) -> Iterator[tuple[JobEvidence, set[str]]]:
        """Yield a stage's jobs, each with the nodes whose results no retest has replaced."""
        attempts = self.last_attempts(stage)
        for run in self.runs_of(stage):
            for job in run.jobs:
                nodes = (*job.finished, *job.lost, *job.errors)
                yield job, {node for node in nodes if run.attempt >= attempts[node]}
