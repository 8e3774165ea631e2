"""What an acceptance was asked to do, and what its jobs have brought back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from llmb_run.accept.references import ExpectedValue
from llmb_run.contract.records.measurement import Finding, Measurement
from llmb_run.contract.records.observations import Note, Transfer
from llmb_run.schedulers.node_pool import Unavailable
from llmb_run.topology.tree import Topology

Level = Literal["quick", "standard", "burn-in"]
Stage = Literal["nodes", "fabric", "collectives", "training", "scaling", "burn-in"]

_QUICK: tuple[Stage, ...] = ("nodes", "fabric", "collectives")
STAGES: dict[Level, tuple[Stage, ...]] = {
    "quick": _QUICK,
    "standard": (*_QUICK, "training", "scaling"),
    "burn-in": (*_QUICK, "training", "scaling", "burn-in"),
}
# In these, each node works alone. In the others, one job joins them.
SOLO_STAGES: tuple[Stage, ...] = ("nodes", "training", "burn-in")


@dataclass(frozen=True)
class Rules:
    """How the site wants its figures judged."""

    peers_only: bool = False
    # By check. These take the place of published references, and of the spread's tolerances.
    expect: Mapping[str, ExpectedValue] = field(default_factory=dict)
    tolerance: Mapping[str, float] = field(default_factory=dict)
    # How many times more a leaf's nodes can send than its uplink carries. None if unknown.
    oversubscription: float | None = None
    on_cpu: bool = False


@dataclass
class JobEvidence:
    """One ended job. A node in none of the four groups was cut off by another's failure."""

    job_id: str | None
    finished: list[str] = field(default_factory=list)
    # By node, with the reason: it hung or died; it reported an error; it never got its turn.
    lost: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, Unavailable] = field(default_factory=dict)
    # Why the job failed, where that is no one node's doing.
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
    # Healthy nodes that run beside the subjects, for comparison.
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
    """All of an acceptance so far, with its retests."""

    level: Level
    nodes: Sequence[str]
    topology: Topology
    runs: Sequence[StageRun]
    # False on one machine, or in a partition of one node.
    has_fabric: bool = True

    @property
    def stages(self) -> list[Stage]:
        """Those that a node must go through."""
        return [stage for stage in STAGES[self.level] if self.has_fabric or stage in SOLO_STAGES]

    def runs_of(self, stage: Stage) -> list[StageRun]:
        return [run for run in self.runs if run.stage == stage]

    def last_attempts(self, stage: Stage) -> dict[str, int]:
        """By node, the last attempt in which it was put to this test, and finished or failed.

        A retest that could not reach the node thus leaves the earlier result standing.
        """
        attempts: dict[str, int] = {}
        for run in self.runs_of(stage):
            subjects = set(run.subjects)
            for node in run.finished | run.failed:
                if node in subjects or node not in attempts:
                    attempts[node] = run.attempt
        return attempts

    def current_jobs(self, stage: Stage) -> Iterator[tuple[JobEvidence, set[str]]]:
        """A stage's jobs, each with those of its nodes that no retest has done it again for."""
        attempts = self.last_attempts(stage)
        for run in self.runs_of(stage):
            for job in run.jobs:
                nodes = (*job.finished, *job.lost, *job.errors)
                yield job, {node for node in nodes if run.attempt >= attempts[node]}
