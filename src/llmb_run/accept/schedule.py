"""Chooses an acceptance's next jobs from the evidence so far."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from llmb_run.accept.evidence import Evidence
from llmb_run.accept.judge import Judge, needs_all_nodes
from llmb_run.accept.rules.assessment import Assessment
from llmb_run.accept.rules.completion import narrowed_down, nodes_lost_in
from llmb_run.accept.rules.domains import domains_of
from llmb_run.accept.stages.base import Stage
from llmb_run.contract.grouping import grouped
from llmb_run.report.faults import Fault, Subject
from llmb_run.schedulers.base import Unavailable
from llmb_run.topology.hostlist import in_order, some_nodes

# With more nodes than this, nodes share jobs, to stay within a site's limit on queued jobs.
_MAX_JOBS = 64
_PARTNERS = 3
# The most times that one attempt runs a stage for the same nodes. Two runs refute a slow one.
_MAX_RUNS = 5
# Enough to narrow a failure down to one pair among thousands of nodes.
_MAX_SHARED_STEPS = 40
# It takes two other switches to show which of three is slow.
_PARTNER_SWITCHES = 2


@dataclass(frozen=True)
class Targets:
    """What the first attempt, or a retest, is to test."""

    attempt: int
    nodes: list[str]
    switches: list[str] = field(default_factory=list)
    # The stages that must be repeated on all healthy nodes.
    stages: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StageStep:
    """A stage's jobs, to be sent together."""

    stage: str
    # A phrase for the progress display, such as `testing`.
    purpose: str
    subjects: list[str]
    partners: list[str]
    # The nodes of each job.
    groups: list[list[str]]
    # The subjects that are in no group because they are unavailable.
    skipped: dict[str, Unavailable]

    @property
    def title(self) -> str:
        """One line such as `nodes: confirming n5 with n[6-8]`."""
        title = f"{self.stage}: {self.purpose} {some_nodes(self.subjects or self.partners)}"
        if self.subjects and self.partners:
            title += f" with {some_nodes(self.partners)}"
        return title


def targets_of_retest(attempt: int, earlier: Judge, nodes: Sequence[str]) -> Targets:
    """Return what a retest covers: the given nodes, switches and stages that have not passed."""
    known = set(earlier.evidence.nodes)
    subjects = [node for node in nodes if node in earlier.parts["node"] or node not in known]
    return Targets(attempt, subjects, list(earlier.parts["switch"]), earlier.stages_to_repeat())


def next_step(
    judge: Judge, targets: Targets, unavailable: Mapping[str, Unavailable]
) -> StageStep | None:
    """Return the next step, or None when the attempt is over."""
    for stage in judge.stages:
        planners = (
            _StagePlanner(judge, stage, domain, targets, unavailable)
            for domain in _domains_to_plan(judge, stage)
        )
        if stage.is_solo:  # a step's jobs may meet, so each domain has steps of its own
            if step := next(filter(None, (planner.solo_step() for planner in planners)), None):
                return step
        elif steps := list(filter(None, (planner.shared_step() for planner in planners))):
            return _together(grouped(steps, lambda step: (step.stage, step.purpose))[0])
    return None


def _domains_to_plan(judge: Judge, stage: Stage) -> list[Evidence]:
    whole = judge.evidence
    return [
        evidence
        for evidence in (item.evidence for item in domains_of(judge.up_to(stage)[-1]))
        if evidence is whole or (whole.can_pin and len(evidence.nodes) > stage.needs_fabric)
    ]


def _together(steps: Sequence[StageStep]) -> StageStep:
    return StageStep(
        steps[0].stage,
        steps[0].purpose,
        [node for step in steps for node in step.subjects],
        [node for step in steps for node in step.partners],
        [group for step in steps for group in step.groups],
        {node: why for step in steps for node, why in step.skipped.items()},
    )


def groups_of(stage: Stage, nodes: Sequence[str], evidence: Evidence) -> list[list[str]]:
    """Return the nodes of each of a stage's jobs in one domain. None spans two fabrics."""
    size = max(len(nodes), 1)
    if not stage.can_share_jobs:
        size = 1
    elif stage.is_solo and evidence.can_pin:
        size = math.ceil(size / _MAX_JOBS)
    topology = evidence.topology
    apart = topology.fabrics(nodes)
    if stage.is_solo:  # Slurm refuses a node that its tree lacks, which must not stop the others
        apart = [own for group in apart for own in grouped(group, topology.leaf_of.__contains__)]
    return [own[start : start + size] for own in apart for start in range(0, len(own), size)]


def can_run(stage: Stage, can_pin: bool) -> bool:
    """False for a stage whose separate jobs must meet, if jobs cannot choose their nodes."""
    return can_pin or not (stage.is_solo and stage.needs_fabric)


class _StagePlanner:
    """Plans a stage in one of its domains, of which `evidence` has the nodes and jobs."""

    def __init__(
        self,
        judge: Judge,
        stage: Stage,
        evidence: Evidence,
        targets: Targets,
        unavailable: Mapping[str, Unavailable],
    ) -> None:
        self._judge = judge
        self._evidence = evidence
        self._stage = stage
        self._targets = targets
        self._unavailable = unavailable
        self._of_attempt = [run for run in self._evidence.runs if run.attempt == targets.attempt]
        # A screening step has no subjects.
        self._runs = [run for run in self._of_attempt if run.stage == stage.name and run.subjects]
        later = {item.name for item in judge.stages[judge.stages.index(stage) + 1 :]}
        self._is_passed_by = any(run.stage in later for run in self._of_attempt)

    def solo_step(self) -> StageStep | None:
        """Test all nodes, then those cut off by a neighbour's failure, then slow ones again."""
        stage, runs = self._stage, self._runs
        if not can_run(stage, self._evidence.can_pin):
            return None
        if not runs and not self._is_passed_by:
            subjects = self._targets.nodes
            if stage is not self._judge.stages[0]:
                usable = self._usable()
                behind = (
                    n
                    for name in self._targets.switches
                    for n in self._evidence.behind.get(name, ())
                )
                subjects = _among(usable, {*subjects, *(behind if stage.needs_fabric else ())})
                if stage.name in self._targets.stages:
                    subjects = usable
                subjects = stage.subjects(self._evidence, self._targets.nodes, subjects)
            return self._solo("testing", subjects)
        reported = {node for run in runs for node in (*run.finished, *run.failed, *run.skipped)}
        cut_off = [node for run in runs[:1] for node in run.subjects if node not in reported]
        if cut_off and self._evidence.can_pin and len(runs) == 1:
            return self._solo("retrying separately", cut_off, alone=True)
        if not stage.repeats or len(runs) >= _MAX_RUNS:
            return None
        wanted: set[str] = set()
        for subject in self._to_repeat():
            wanted.update(subject.nodes or self._usable())
        gone = {node for run in runs for node in (*run.failed, *run.skipped)}
        return self._solo("confirming", in_order(wanted - self._failed_here() - gone))

    def shared_step(self) -> StageStep | None:
        """Run one job on all nodes. If it fails, find the cause, and run it without that."""
        runs = self._runs
        if self._is_passed_by or len(runs) >= _MAX_SHARED_STEPS:
            return None
        subjects, partners = self._members()
        nodes = self._available(in_order([*subjects, *partners]))
        skipped = {node: self._unavailable[node] for node in subjects if node in self._unavailable}
        if len(nodes) < (2 if self._stage.needs_fabric else 1) or len(skipped) == len(subjects):
            return (
                StageStep(self._stage.name, "testing", subjects, [], [], skipped)
                if skipped
                else None
            )
        jobs = [job for run in runs for job in run.jobs]
        members = set(nodes)
        if any(job.problem and members.issuperset(job.nodes) for job in jobs):
            return self._look_for_failure(nodes)
        done = sum(
            bool(job.finished) for job in jobs if members <= {*job.finished} or not job.nodes
        )
        if done and not (self._stage.repeats and done < _MAX_RUNS and self._to_repeat()):
            return None
        purpose = "confirming" if done else "testing"
        return StageStep(self._stage.name, purpose, subjects, partners, [nodes], skipped)

    def _look_for_failure(self, nodes: list[str]) -> StageStep | None:
        """Test each node alone, and then smaller and smaller groups."""
        first_stage = self._judge.stages[0]
        began = next(i for i, run in enumerate(self._of_attempt) if run is self._runs[0])
        if all(run.subjects for run in self._of_attempt[began:]):
            groups = groups_of(first_stage, nodes, self._evidence)
            return StageStep(
                first_stage.name, "looking for the failure among", [], nodes, groups, {}
            )
        faulty = nodes_lost_in(self._of_attempt, self._targets.attempt)
        members = set(nodes)
        groups = [
            group for group in narrowed_down(self._runs, faulty).groups if members.issuperset(group)
        ]
        subjects = in_order(node for group in groups for node in group)
        return (
            StageStep(
                self._stage.name, "narrowing down the failure among", subjects, [], groups, {}
            )
            if groups
            else None
        )

    def _members(self) -> tuple[list[str], list[str]]:
        """Return the subjects of a job over several nodes, and their partners."""
        evidence, targets = self._evidence, self._targets
        gone = {node for run in self._runs for node in run.skipped}
        if any(job.problem for run in self._runs for job in run.jobs):
            gone |= nodes_lost_in(self._runs, targets.attempt)
            narrowed = narrowed_down(self._runs, nodes_lost_in(self._of_attempt, targets.attempt))
            gone.update(narrowed.culprits, (pair[-1] for pair in narrowed.pairs))
        usable = [node for node in self._usable() if node not in gone]
        is_for_all = self._repeats_on_all() or set(targets.nodes).issuperset(usable)
        if is_for_all or not evidence.can_pin:
            return usable, []
        behind = evidence.topology.by_uplink(usable)
        under_switches = {node for name in targets.switches for node in behind.get(name, [])}
        subjects = _among(usable, {*targets.nodes, *under_switches})
        if not subjects:
            return [], []
        # Keep the partners of the first job, so that a repeat is as strong as what it repeats.
        if self._runs and (kept := _among(self._runs[0].partners, usable)):
            return subjects, kept
        partners = {*self._partners(subjects, _among(usable, self._healthy()))}
        switches = [name for name in targets.switches if name in evidence.behind]
        for parent in {evidence.topology.parent_of.get(name) for name in switches}:
            # It takes healthy siblings to load an uplink, and to tell which one is slow.
            siblings = [
                name
                for name in behind
                if name not in targets.switches and evidence.topology.parent_of.get(name) == parent
            ]
            partners.update(*(behind[name] for name in siblings[:_PARTNER_SWITCHES]))
        return subjects, in_order(partners.difference(subjects))

    def _repeats_on_all(self) -> bool:
        """A stage that has failed as a whole in one domain is not repeated in the others."""
        if self._stage.name not in self._targets.stages:
            return False
        if self._evidence is self._judge.evidence:
            return True
        if self._runs:
            return not self._runs[0].partners
        return needs_all_nodes(self._assessment())

    def _assessment(self) -> Assessment:
        domains = domains_of(self._judge.up_to(self._stage)[-1])
        return next(item for item in domains if item.evidence is self._evidence)

    def _before(self) -> list[Assessment]:
        place = self._judge.stages.index(self._stage)
        return self._judge.up_to(self._judge.stages[place - 1]) if place else []

    def _usable(self) -> list[str]:
        """Return the nodes that work, as far as the earlier stages show."""
        before = self._before()
        unusable = {
            subject.name
            for assessment in before
            for (_, subject), status in assessment.unmet.items()
            if subject.kind == "node"
            for fault in status.faults
            if self._rules_out(fault) and not assessment.is_common(fault)
        }
        unusable.update(*(assessment.set_aside for assessment in before))
        started = {node for run in before[0].runs for node in run.finished}
        return [node for node in self._evidence.nodes if node in started and node not in unusable]

    def _rules_out(self, fault: Fault) -> bool:
        finding = fault.finding
        if self._stage.takes_slow_nodes:
            still_works = (
                finding.kind == "slow"
                or finding.check == "mtu"
                or (finding.kind, finding.part) == ("unsteady", "device")
            )
            return not (fault.is_doubt or still_works)
        # A port that may be slow would slow a job over many nodes, with the fabric to blame.
        return not fault.is_doubt or (finding.part, finding.kind) == ("link", "slow")

    def _healthy(self) -> set[str]:
        """Return the nodes with no fault or doubt so far."""
        assessments = self._judge.up_to(self._stage)
        started = {node for run in assessments[0].runs for node in run.finished}
        return started.intersection(self._evidence.nodes).difference(
            *(
                subject.nodes
                for assessment in assessments
                for (_, subject), status in assessment.unmet.items()
                if status.faults
            )
        )

    def _to_repeat(self) -> list[Subject]:
        """Return the parts whose status another run could change."""
        assessment = self._assessment()
        return [
            subject
            for (check, subject), status in assessment.unmet.items()
            if status.wants_repeat
            and assessment.samples[check, subject][-1].attempt == self._targets.attempt
        ]

    def _failed_here(self) -> set[str]:
        """Return the nodes that this attempt has already found faulty in this stage."""
        began = min(
            (job.began_at for run in self._runs for job in run.jobs if job.job_id), default=0
        )
        return {
            subject.name
            for (_, subject), status in self._assessment().unmet.items()
            if not status.wants_repeat
            and any(
                not item.is_doubt and item.time >= began and not item.acceptance
                for item in status.faults
            )
        }

    def _solo(self, purpose: str, subjects: Sequence[str], alone: bool = False) -> StageStep | None:
        stage = self._stage
        if not subjects:
            return None
        partners = []
        if stage.needs_all_partners and not alone:
            partners = self._available(in_order(set(self._usable()).difference(subjects)))
        elif self._evidence.runs_of(stage.name) and (stage.repeats or stage.needs_fabric):
            partners = self._partners(subjects, in_order(self._healthy()))
        nodes = self._available(subjects) and self._available([*subjects, *partners])
        if stage.needs_fabric and len(nodes) < 2:
            return None
        if not self._evidence.can_pin:
            nodes = list(self._evidence.nodes or nodes)
        groups = [[node] for node in nodes] if alone else groups_of(stage, nodes, self._evidence)
        skipped = {node: self._unavailable[node] for node in subjects if node in self._unavailable}
        return StageStep(
            stage.name, purpose, list(subjects), partners if nodes else [], groups, skipped
        )

    def _available(self, nodes: Sequence[str]) -> list[str]:
        return [node for node in nodes if node not in self._unavailable]

    def _partners(self, subjects: Sequence[str], healthy: Sequence[str]) -> list[str]:
        """Return a few healthy nodes, preferring those under the subjects' own switches."""
        leaf_of = self._evidence.topology.leaf_of
        leaves = {leaf_of.get(node) for node in subjects}
        taken = set(subjects)
        others = [node for node in self._available(healthy) if node not in taken]
        count = max(_PARTNERS, self._stage.partners_for_each * len(subjects))
        return sorted(others, key=lambda node: leaf_of.get(node) not in leaves)[:count]


def _among(nodes: Sequence[str], allowed: Collection[str]) -> list[str]:
    kept = set(allowed)
    return [node for node in nodes if node in kept]
