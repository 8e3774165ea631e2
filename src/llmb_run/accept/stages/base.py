"""What every stage describes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmb_run.accept.evidence import Evidence, Level
from llmb_run.accept.rules.assessment import COMPLETION, Assessment, Known
from llmb_run.accept.rules.completion import add_completion
from llmb_run.config.cluster.model import ClusterConfig
from llmb_run.report.faults import Subject
from llmb_run.topology.tree import Topology

Params = dict[str, object]
# The time that a job takes to be scheduled, load torch and connect.
START_UP_S = 15


@dataclass(frozen=True)
class Earlier:
    """What the tests so far mean for the next job on the fabric."""

    # The rate that healthy ports have reached, for a job with too few to compare.
    rail_rate: float = 0
    # How long its rounds must be to clear the open faults.
    pair_seconds: float = 0


NOTHING_EARLIER = Earlier()


@dataclass(frozen=True)
class JobSetting:
    """What a stage's job is planned from."""

    config: ClusterConfig
    level: Level
    duration_s: int
    # The workload's numeric defaults.
    usual: Mapping[str, float]
    # The nodes of all the jobs that are sent together, and a folder that those jobs share.
    nodes: Sequence[str]
    meeting_dir: Path
    topology: Topology
    earlier: Earlier
    paths: Sequence[str]


class Stage(ABC):
    name: str
    workload: str
    # Whether each node works alone. Otherwise one job spans all the nodes of a domain.
    is_solo = False
    # Whether it needs several nodes.
    needs_fabric = False
    # Whether a solo stage's job may have several nodes.
    can_share_jobs = True
    # Whether a slow result is measured again. A long stage is not, nor one that does so itself.
    repeats = True
    # Whether it takes nodes that have failed an earlier stage but still work, such as slow ones.
    takes_slow_nodes = False
    # Whether a retest always needs all the healthy nodes as partners.
    needs_all_partners = False
    # Whether a solo stage also measures a total, which only all its nodes at once can repeat.
    has_total = False
    # A job that compares its nodes itself needs this many healthy partners for each suspect.
    partners_for_each = 0
    # The parameters that make it stronger as they grow.
    sizes: tuple[str, ...] = ()
    # The check by which a pass of this stage can clear a fault that an ordinary job has found.
    proves: str | None = None
    # What messages call one of its domains.
    domain_name = "fabric"

    def domains(self, evidence: Evidence, known: Known) -> list[list[str]]:
        """Return the disjoint groups of nodes that are tested and judged apart from each other.

        `require` and `add_samples` are called for each, and see only its nodes and jobs. Nothing
        is required of a node that is in none. `known` has what the earlier stages have found.
        """
        if self.is_solo and not self.needs_fabric:
            return [list(evidence.nodes)]
        return evidence.topology.fabrics(evidence.nodes)

    def subjects(self, evidence: Evidence, wanted: Sequence[str], working: list[str]) -> list[str]:
        """Return the nodes that a solo stage tests: usually those of `wanted` that still work."""
        return working

    def params(self, setting: JobSetting) -> Params:
        """Return the parameters that this level changes. `--set` overrides them."""
        return {}

    def own_params(self, setting: JobSetting) -> Params:
        """Return the parameters that only `accept` can set."""
        return {}

    @abstractmethod
    def expected_s(self, params: Mapping[str, float], devices: int) -> float:
        """Return about how long a job takes on healthy nodes. `params` also has `paths`."""

    def require(self, assessment: Assessment) -> None:
        """List what must be shown. This depends on no job of the stage."""
        for node in assessment.evidence.nodes:
            assessment.require(COMPLETION, Subject("node", node))

    def add_samples(self, assessment: Assessment) -> None:
        add_completion(assessment, self.sizes, self.is_solo)
