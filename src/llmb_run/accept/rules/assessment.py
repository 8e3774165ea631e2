"""One stage's requirements and samples, and what the stages hand on to each other."""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from llmb_run.accept.evidence import Evidence, JobEvidence, Rules, StageRun
from llmb_run.accept.model import JudgedCheck, PairRate
from llmb_run.accept.rules.requirements import Requirement, RequirementStatus, Sample, status
from llmb_run.contract.records.measurement import FaultKind, Measurement, Part, Severity
from llmb_run.report.faults import AcceptFinding, Fault, Scope, Subject

# The check that a part's jobs finish, and report no fault.
COMPLETION = "completion"
ANY_SCOPE = Scope()
Key = tuple[str, Subject]


class LinkRates(NamedTuple):
    """In GB/s: one healthy rail's rate as measured, and what all of a node's rails should carry."""

    rail: float = 0
    node: float = 0
    source: str = ""


@dataclass
class Known:
    """What the stages so far have found out, from which later ones derive their limits."""

    device_names: dict[str, str] = field(default_factory=dict)
    # By check: each part's latest value.
    figures: dict[str, dict[Subject, float]] = field(default_factory=dict)
    # By node.
    links: dict[str, LinkRates] = field(default_factory=dict)
    # For each set of nodes that were tested together: their rails and NCCL's transport, in words.
    rail_summaries: list[str] = field(default_factory=list)
    # The attempts and nodes in which a device's matmul was slow, and no longer test refuted it.
    slow_devices: set[tuple[int, str]] = field(default_factory=set)
    # The attempts and nodes for which a fault of their fabric explains a slow job across it.
    on_faulty_fabric: set[tuple[int, str]] = field(default_factory=set)
    # The majority's hardware and software.
    inventory: dict[str, str] = field(default_factory=dict)
    # By node and device: its ids, and when they were read.
    ids: dict[tuple[str, str | None], list[tuple[float, dict[str, str]]]] = field(
        default_factory=dict
    )
    # By node: the rail of each port that works, the settings, and the NVLink domain if it has one.
    rails: dict[str, dict[str, int]] = field(default_factory=dict)
    settings: dict[str, dict[str, str]] = field(default_factory=dict)
    nvlink_domains: dict[str, str] = field(default_factory=dict)
    # By kind of device: what most of its nodes have, of the facts that limit a link.
    link_facts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # By attempt and node: the ports whose packets have had no answer.
    timed_out: dict[tuple[int, str], set[str]] = field(default_factory=dict)
    # By path: what was found, in words, and on how many nodes.
    storage: dict[str, tuple[int, str]] = field(default_factory=dict)
    efficiencies: dict[str, float] = field(default_factory=dict)
    fabric_rounds: int = 0
    pairs: dict[tuple[str, str], PairRate] = field(default_factory=dict)

    def slowest_link(self, nodes: Iterable[str]) -> LinkRates:
        rates = (self.links[node] for node in nodes if node in self.links)
        return min(rates, key=lambda item: item.node, default=LinkRates())

    def copy(self) -> "Known":
        """Return a copy that later stages can add to."""
        return Known(**{name: copy(value) for name, value in vars(self).items()})


class Assessment:
    """Collects a stage's requirements and samples. Once all are in, it gives their statuses."""

    def __init__(
        self,
        stage: str,
        evidence: Evidence,
        rules: Rules,
        known: Known,
        whole: Evidence | None = None,
    ) -> None:
        self.stage = stage
        self.evidence = evidence
        # For one domain of a stage, this has the other domains too.
        self.whole = whole or evidence
        self.rules = rules
        self.known = known
        self.runs = evidence.runs_of(stage)
        self.scopes: dict[Key, Scope] = {}
        self.samples: dict[Key, list[Sample]] = {}
        # Why a requirement has no sample, if the stage knows.
        self.excuses: dict[Key, str] = {}
        self.warnings: list[AcceptFinding] = []
        # What could not be judged. Obstacles prevent a pass, and remarks do not.
        self.obstacles: list[str] = []
        self.remarks: list[str] = []
        # The checks that only --peers-only lets pass.
        self.peers_only: list[str] = []
        # By check, how the site's figure is below the usual one.
        self.lowered: dict[str, str] = {}
        self.checks: list[JudgedCheck] = []
        # The nodes on which every rail is down.
        self.without_rails: list[str] = []
        self.measurements: list[Measurement] = []
        self._known_faults: dict[Key, list[Fault]] = {}
        for fault in evidence.known_faults:
            if fault.stage == stage:
                self._known_faults.setdefault((fault.check, fault.subject), []).append(fault)
                self.require(fault.check, fault.subject)

    def require(self, check: str, subject: Subject, scope: Scope = ANY_SCOPE) -> None:
        self.scopes[check, subject] = scope

    def waive(self, check: str, subject: Subject) -> None:
        """Drop a requirement that nothing can be held to, unless it has failed before."""
        if (check, subject) not in self._known_faults and (check, subject) not in self.samples:
            self.scopes.pop((check, subject), None)

    def add(self, check: str, subject: Subject, sample: Sample) -> None:
        """Add a sample. It counts even if nothing asked for it."""
        key = (check, subject)
        if key in self.samples:
            self.samples[key].append(sample)
        else:
            self.samples[key] = [sample]
            self.scopes.setdefault(key, ANY_SCOPE)

    def clear(
        self, check: str, subject: Subject, attempt: int, job: JobEvidence, scope: Scope = ANY_SCOPE
    ) -> None:
        """Add a good sample for a check that is required only of the parts that have failed it."""
        if (check, subject) in self.scopes:
            self.add(check, subject, Sample("good", attempt, job, scope))

    def excuse(self, check: str, subject: Subject, reason: str) -> None:
        self.scopes.setdefault((check, subject), ANY_SCOPE)
        self.excuses[check, subject] = reason

    def subjects(self, check: str, kind: str) -> list[Subject]:
        """Return the parts of this kind that have this requirement so far."""
        return [subject for name, subject in self.scopes if name == check and subject.kind == kind]

    def jobs(self) -> Iterator[tuple[StageRun, JobEvidence]]:
        return ((run, job) for run in self.runs for job in run.jobs)

    @cached_property
    def statuses(self) -> dict[Key, RequirementStatus]:
        return {
            key: status(
                Requirement(self.stage, *key, scope),
                self.samples.get(key, ()),
                self._known_faults.get(key, ()),
            )
            for key, scope in self.scopes.items()
        }

    @cached_property
    def unmet(self) -> dict[Key, RequirementStatus]:
        return {key: item for key, item in self.statuses.items() if item.state != "passed"}

    @cached_property
    def common(self) -> set[str]:
        """The checks whose reference most parts miss. The cause is then not in any one node."""
        counts = Counter(check for check, _ in self.scopes)
        missed = Counter(
            check
            for (check, subject), status in self.unmet.items()
            if subject.nodes and any(map(misses_reference, status.faults))
        )
        return {check for check, count in missed.items() if count > max(counts[check] / 2, 1)}

    def is_common(self, fault: Fault) -> bool:
        return misses_reference(fault) and fault.check in self.common

    @cached_property
    def set_aside(self) -> set[str]:
        """The nodes to leave out of later jobs, so that none depends on a broken path."""
        nodes = set(self.without_rails)
        for (_, subject), item in self.unmet.items():
            if not any(fault.finding.kind == "unreachable" for fault in item.faults):
                continue
            if subject.kind == "switch":
                nodes.update(self.evidence.behind.get(subject.name, ()))
            elif subject.kind == "pair" and nodes.isdisjoint(subject.nodes):
                nodes.add(subject.nodes[-1])
        return nodes


def misses_reference(fault: Fault) -> bool:
    finding = fault.finding
    is_by_reference = finding.limit_source is not None and not fault.is_from_peers
    return finding.kind == "slow" and is_by_reference and not fault.is_doubt


def scope_of(job: JobEvidence, sizes: Iterable[str], nodes: Iterable[str] = ()) -> Scope:
    """Return a test's scope, from those of its job's parameters that make it stronger."""
    return Scope(frozenset(nodes), {name: job.sizes[name] for name in sizes if name in job.sizes})


def found(
    kind: FaultKind,
    part: Part,
    subject: Subject,
    check: str,
    message: str,
    action: str | None,
    severity: Severity = "fail",
) -> AcceptFinding:
    """Return a finding about this part, with no figures."""
    return AcceptFinding(
        severity=severity,
        part=part,
        nodes=subject.nodes,
        switch=subject.name if subject.kind == "switch" else None,
        check=check,
        measured=None,
        expected=None,
        unit=None,
        message=message,
        action=action,
        kind=kind,
        path=subject.path,
    )
