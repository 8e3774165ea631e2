"""Finds the part to blame for a bad night, with a quick acceptance of the nodes that it ran on.

Nobody has repaired anything before this runs, so it can add faults but never clears one.
"""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from llmb_run.accept.memory import standings_of
from llmb_run.accept.request import AcceptFlags
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import Warn
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.events import stream_events
from llmb_run.report.faults import Fault
from llmb_run.report.model import Verdict
from llmb_run.report.selection import RunSelection
from llmb_run.runs.run import Run
from llmb_run.schedulers.base import NodePool, Scheduler, configured_scheduler
from llmb_run.topology.hostlist import compress, expand, in_order, some_nodes
from llmb_run.topology.tree import Topology
from llmb_run.watch.prometheus.watched import Watch

DEFAULT_QUEUE_TIME = "10m"
# Two nodes cannot show which of their links is slow, and a median needs a few more.
_MIN_NODES = 4


@dataclass(frozen=True)
class NodesToTest:
    """The nodes of one acceptance."""

    partition: str | None
    suspects: list[str]
    # Idle nodes to compare them with.
    peers: list[str]

    def flags(self, queue_time: str, overrides: Mapping[str, str]) -> AcceptFlags:
        return AcceptFlags(
            partition=self.partition,
            nodelist=compress([*self.suspects, *self.peers]),
            level="quick",
            queue_time=queue_time,
            # References still apply where there are any, and this pass clears nothing.
            peers_only=True,
            overrides=overrides,
            is_triage=True,
        )


@dataclass
class TriagePlan:
    # One for each partition.
    tests: list[NodesToTest] = field(default_factory=list)
    # What earlier acceptances have found in the suspects or above them, and is still open.
    known_faults: list[Fault] = field(default_factory=list)
    # Why some runs' nodes are not tested.
    omissions: list[str] = field(default_factory=list)


def suspect_runs(
    selection: RunSelection, verdicts: Sequence[Verdict], max_age_s: int | None
) -> list[Run]:
    """Return the latest batch of each configuration that did not pass, and any run that failed."""
    oldest = time.time() - (max_age_s or math.inf)
    return [
        run
        for watched in Watch(selection, verdicts, oldest).configurations
        if watched.verdict
        for run in watched.runs
        if run.record.submitted_at >= oldest and (watched.verdict.verdict != "pass" or run.failed)
    ]


def plan_triage(
    cluster: Cluster, selection: RunSelection, runs: Sequence[Run], warn: Warn
) -> TriagePlan:
    """Choose the nodes to test for these runs, which are among the selection's."""
    scheduler = configured_scheduler(cluster, warn)
    standings = standings_of(cluster.config.llmb_install, warn)
    faults = [fault for _, fault in standings.open_faults() if not fault.is_doubt]
    # A node with an open fault is already named, and would only slow the others down.
    faulty = {node for fault in faults for node in fault.subject.nodes}
    plan = TriagePlan()
    for same in grouped(runs, _partition_of):
        partition = _partition_of(same[0])
        pool = scheduler.node_pool(partition, None)
        if pool is None:
            plan.omissions.append(
                "This scheduler cannot send a job to named nodes. Run `llmb-run accept --nodes N`."
            )
            break
        nodes = _nodes_of_runs(same, scheduler, pool, plan.omissions)
        topology = Topology.parse(scheduler.topology(pool.name)).of(pool.nodes)
        plan.known_faults += _faults_in(faults, nodes, topology)
        if suspects := [node for node in nodes if node not in faulty]:
            # The nodes of earlier nights are sure to meet the config's reservation and constraints.
            familiar = {
                node
                for run in selection.runs
                if run.result and _partition_of(run) == partition
                for node in run.result.nodes
            }
            candidates = sorted(
                (node for node in pool.nodes if node not in faulty),
                key=lambda node: node not in familiar,
            )
            peers = _peers(suspects, candidates, pool, topology)
            plan.tests.append(NodesToTest(partition, suspects, peers))
    # A fault that several nights have found is listed once.
    by_part = {(fault.check, fault.subject): fault for fault in plan.known_faults}
    plan.known_faults = list(by_part.values())
    return plan


def _partition_of(run: Run) -> str | None:
    """Return the partition that a run asked for, or None for the config's."""
    partition = (run.record.resources or {}).get("partition")
    return str(partition) if partition else None


def _nodes_of_runs(
    runs: Sequence[Run], scheduler: Scheduler, pool: NodePool, omissions: list[str]
) -> list[str]:
    """Return the pool's nodes that these runs had. Add a line for whatever is left out."""
    nodes: set[str] = set()
    for run in runs:
        job = f"Job {run.record.job_id}"
        if not run.status.ended:
            omissions.append(f"{job} has not ended, so its nodes cannot be tested.")
            continue
        own = _recorded_nodes(run)
        if run.failed or not own or not own.issubset(pool.nodes):
            # A job may die before all its nodes report, and they may report other names.
            own = set(scheduler.nodes_of(run)) or own
        if not own:
            omissions.append(f"{job} left no record of its nodes.")
        nodes |= own
    if gone := nodes.difference(pool.nodes):
        omissions.append(f"{some_nodes(gone)} cannot be tested: not in {pool.name or 'the pool'}.")
    return in_order(nodes.intersection(pool.nodes))


def _recorded_nodes(run: Run) -> set[str]:
    if run.result and run.result.nodes:
        return set(run.result.nodes)
    starts = (event for event in stream_events(run.dir) if event["event"] == "start")
    return {rank["host"] for event in starts for rank in event["ranks"]}


def _faults_in(
    faults: Sequence[Fault], nodes: Collection[str], topology: Topology
) -> Iterator[Fault]:
    parts = {*nodes, *(switch for node in nodes for switch in topology.above(node))}
    for fault in faults:
        subject = fault.subject
        names = expand(fault.nodes) if subject.kind == "cluster" else subject.nodes
        if parts.intersection(names or [subject.name]):
            yield fault


def _peers(
    suspects: Sequence[str], candidates: Sequence[str], pool: NodePool, topology: Topology
) -> list[str]:
    """Return idle nodes of the suspects' kind, taking the earlier candidates first."""

    def kind_of(node: str) -> object:
        return pool.gpus.get(node), pool.gpu_types.get(node), topology.fabric_of.get(node)

    taken = {*suspects, *pool.unavailable}
    peers: list[str] = []
    for own in grouped(suspects, kind_of):
        idle = [
            node for node in candidates if node not in taken and kind_of(node) == kind_of(own[0])
        ]
        by_leaf = topology.by_leaf(own)
        # It takes a neighbour to tell a node's port from its switch's uplink.
        lonely = {leaf for leaf, nodes in by_leaf.items() if len(nodes) == 1}
        neighbours = (node for node in idle if topology.leaf_of.get(node) in lonely)
        chosen = [same[0] for same in grouped(neighbours, topology.leaf_of.get)]
        if len(by_leaf) == 2:  # it takes a third switch to show which of two uplinks is slow
            elsewhere = (node for node in idle if topology.leaf_of.get(node) not in by_leaf)
            third = max(grouped(elsewhere, topology.leaf_of.get), key=len, default=[])
            chosen += third[: max(2, *map(len, by_leaf.values()))]
        others = [node for node in idle if node not in chosen]
        others.sort(key=lambda node: topology.leaf_of.get(node) not in by_leaf)
        peers += chosen + others[: max(0, _MIN_NODES - len(own) - len(chosen))]
    return in_order(peers)
