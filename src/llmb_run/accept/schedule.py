"""Chooses an acceptance's next jobs from the evidence so far."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmb_run.accept.evidence import SOLO_STAGES, Evidence, Rules, Stage, StageRun
from llmb_run.accept.model import Judgement
from llmb_run.accept.rules.judge import judge
from llmb_run.schedulers.base import Unavailable
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.hostlist import in_order, some_nodes

# With more nodes than this, nodes share jobs, to stay within a site's limit on queued jobs.
_MAX_JOBS = 64
_PARTNERS = 3
_MAX_SHARED_JOB_TRIES = 3
# It takes two other switches to show which of three is slow.
_PARTNER_SWITCHES = 2


@dataclass(frozen=True)
class Scope:
    """What the first attempt, or a retest, is to test."""

    attempt: int
    nodes: list[str]
    switches: list[str] = field(default_factory=list)
    # The stages that failed as a whole, and must be repeated on all healthy nodes.
    stages: list[Stage] = field(default_factory=list)


@dataclass(frozen=True)
class StageStep:
    """A stage's jobs, to be sent together."""

    stage: Stage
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


def scope_of_retest(attempt: int, earlier: Judgement, nodes: Sequence[str]) -> Scope:
    """Return what a retest covers: the given nodes, switches and stages that have not passed."""
    subjects = list(nodes)
    if "nodes" not in earlier.failed_stages:
        subjects = [node for node in nodes if earlier.nodes.get(node) != "pass"]
    # A switch that had too few nodes to test is tested again when one of them is retested.
    retested = set(subjects)
    switches = [
        switch.name
        for switch in earlier.switches
        if switch.verdict == "fail"
        or (switch.verdict == "untested" and retested.intersection(switch.nodes))
    ]
    return Scope(attempt, subjects, switches, earlier.failed_stages)


def next_step(
    evidence: Evidence, scope: Scope, rules: Rules, unavailable: Mapping[str, Unavailable] | None
) -> StageStep | None:
    """Return the next step, or None when the attempt is over.

    `unavailable` has the nodes that cannot run a job now. It is None if jobs cannot choose nodes.
    """
    planner = _StagePlanner(evidence, scope, rules, unavailable or {}, unavailable is not None)
    runs = [run for run in evidence.runs if run.attempt == scope.attempt]
    # Never go back to an earlier stage. A screening step, which has no subjects, does not count.
    begun = [evidence.stages.index(run.stage) for run in runs if run.subjects]
    for stage in evidence.stages[max(begun, default=0) :]:
        of_stage = [run for run in runs if run.stage == stage and run.subjects]
        if stage in SOLO_STAGES:
            step = planner.solo_step(stage, of_stage)
        else:
            step = planner.shared_step(stage, of_stage)
        if step:
            return step
    return None


def groups_of(stage: Stage, nodes: Sequence[str], can_pin: bool) -> list[list[str]]:
    """Return the nodes of each of a stage's jobs."""
    size = max(len(nodes), 1)
    if stage == "training":
        size = 1
    elif stage in SOLO_STAGES and can_pin:
        size = math.ceil(size / _MAX_JOBS)
    return [list(nodes[start : start + size]) for start in range(0, len(nodes), size)]


@dataclass(frozen=True)
class _StagePlanner:
    evidence: Evidence
    scope: Scope
    rules: Rules
    unavailable: Mapping[str, Unavailable]
    can_pin: bool

    def solo_step(self, stage: Stage, runs: Sequence[StageRun]) -> StageStep | None:
        """Test all nodes, then those cut off by a neighbour's failure, then slow ones again."""
        if not runs:
            subjects = self.scope.nodes
            if stage != "nodes":
                subjects = _among(subjects, self._judge_before(stage).nodes_with("pass"))
            return self._solo(stage, "testing", subjects)
        reported = {node for run in runs for node in (*run.finished, *run.failed, *run.skipped)}
        cut_off = [node for node in runs[0].subjects if node not in reported]
        if cut_off and self.can_pin and len(runs) == 1:
            return self._solo(stage, "retrying separately", cut_off, alone=True)
        tested_twice = any(runs[0].finished.intersection(run.subjects) for run in runs[1:])
        if stage == "burn-in" or tested_twice or len(runs) > 2:
            return None
        finished = {node for run in runs for node in run.finished}
        suspects = [
            finding.nodes[0]
            for finding in self._judge_before(stage, inclusive=True).findings
            if finding.severity == "fail" and finding.check in CRITERIA and len(finding.nodes) == 1
        ]
        return self._solo(stage, "confirming", _among(in_order(set(suspects)), finished))

    def shared_step(self, stage: Stage, runs: Sequence[StageRun]) -> StageStep | None:
        """Run one job on all nodes. If it fails, screen the nodes, and retry without bad ones."""
        last = self.evidence.runs[-1] if self.evidence.runs else None
        if runs and (runs[-1].finished or len(runs) == _MAX_SHARED_JOB_TRIES):
            return None
        if runs and runs[-1] is last and last.problem and not last.failed:
            if len(runs) > 1:
                return None
            nodes = [*last.subjects, *last.partners]
            groups = groups_of("nodes", self._available(nodes), self.can_pin)
            return StageStep(
                "nodes", "looking for the failure among", [], nodes, groups, self._skipped(nodes)
            )
        before = self._judge_before(stage)
        gone = {node for run in runs for node in (*run.failed, *run.skipped)}
        usable = [node for node in self._usable(stage, before) if node not in gone]
        subjects = _among(self.scope.nodes, usable)
        if stage in self.scope.stages or not self.can_pin:
            subjects = usable
        elif stage == "fabric":
            behind = self.evidence.topology.by_uplink(usable)
            under_switches = (node for name in self.scope.switches for node in behind.get(name, []))
            subjects = in_order({*subjects, *under_switches})
        elif self.scope.switches:
            tested = self.evidence.runs_of("fabric")[-1].finished
            subjects = _among(usable, {*subjects, *tested})
        partners = self._partners(subjects, _among(usable, before.nodes_with("pass")))
        if stage == "fabric" and self.scope.switches:
            partners = in_order({*partners, *self._under_other_switches(usable)} - {*subjects})
        nodes = self._available(in_order([*subjects, *partners]))
        skipped = self._skipped(subjects)
        if len(nodes) > 1 and len(skipped) < len(subjects):
            return StageStep(stage, "testing", subjects, partners, [nodes], skipped)
        return StageStep(stage, "testing", subjects, [], [], skipped) if skipped else None

    def _usable(self, stage: Stage, before: Judgement) -> list[str]:
        """Return the healthy nodes. The fabric stage also uses nodes that are only slow."""
        if stage != "fabric":
            return before.nodes_with("pass")
        broken = {
            node
            for finding in before.findings
            if finding.severity == "fail" and finding.check not in CRITERIA
            for node in finding.nodes
        }
        return [
            node
            for node, verdict in before.nodes.items()
            if verdict != "untested" and node not in broken
        ]

    def _solo(
        self, stage: Stage, purpose: str, subjects: Sequence[str], alone: bool = False
    ) -> StageStep | None:
        if not subjects:
            return None
        partners = []
        if self.evidence.runs_of(stage) and stage != "burn-in" and self._available(subjects):
            healthy = self._judge_before(stage, inclusive=True).nodes_with("pass")
            partners = self._partners(subjects, healthy)
        nodes = self._available([*subjects, *partners])
        if not self.can_pin:
            nodes = list(self.evidence.nodes or nodes)
        groups = [[node] for node in nodes] if alone else groups_of(stage, nodes, self.can_pin)
        return StageStep(stage, purpose, list(subjects), partners, groups, self._skipped(subjects))

    def _available(self, nodes: Sequence[str]) -> list[str]:
        return [node for node in nodes if node not in self.unavailable]

    def _skipped(self, nodes: Sequence[str]) -> dict[str, Unavailable]:
        return {node: self.unavailable[node] for node in nodes if node in self.unavailable}

    def _partners(self, subjects: Sequence[str], healthy: Sequence[str]) -> list[str]:
        """Return a few healthy nodes, preferring those under the subjects' own switches."""
        leaf_of = self.evidence.topology.leaf_of
        leaves = {leaf_of.get(node) for node in subjects}
        taken = set(subjects)
        others = [node for node in self._available(healthy) if node not in taken]
        return sorted(others, key=lambda node: leaf_of.get(node) not in leaves)[:_PARTNERS]

    def _under_other_switches(self, usable: Sequence[str]) -> list[str]:
        """Return the nodes of enough healthy sibling switches to identify each slow uplink."""
        topology = self.evidence.topology
        behind = topology.by_uplink(usable)
        nodes = []
        for parent in {topology.parent_of.get(name) for name in self.scope.switches}:
            siblings = [
                name
                for name in behind
                if name not in self.scope.switches and topology.parent_of.get(name) == parent
            ]
            nodes += [node for name in siblings[:_PARTNER_SWITCHES] for node in behind[name]]
        return nodes

    def _judge_before(self, stage: Stage, inclusive: bool = False) -> Judgement:
        stages = self.evidence.stages
        end = stages.index(stage) + 1 if inclusive else stages.index(stage)
        return judge(self.evidence, self.rules, stages[:end])


def _among(nodes: Sequence[str], allowed: Sequence[str] | set[str]) -> list[str]:
    kept = set(allowed)
    return [node for node in nodes if node in kept]
