"""Turns the flags of `accept` into a new attempt's request, or finds the attempt to continue."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmb_run.accept.evidence import Level
from llmb_run.accept.jobs import devices_to_test, site_checks
from llmb_run.accept.judge import Judge
from llmb_run.accept.node_sizes import of_another_size
from llmb_run.accept.record import AcceptanceAttempt, AcceptanceRequest, now
from llmb_run.accept.schedule import Targets, targets_of_retest
from llmb_run.accept.stages.levels import LEVELS
from llmb_run.config.cluster.model import ClusterConfig
from llmb_run.config.durations import duration_flag
from llmb_run.contract.errors import UserError, Warn, suggest
from llmb_run.contract.paths import node_folder
from llmb_run.report.standing import Standings, acceptance_folders
from llmb_run.schedulers.base import NodePool, Scheduler, Unavailable
from llmb_run.schedulers.commands import login_name
from llmb_run.topology.hostlist import MAX_NODES, compress, expand, in_order, some_nodes
from llmb_run.topology.tree import Topology

_DEFAULT_DURATION = "1h"
_MAX_PATHS = 16
_MAX_DURATION_S = 30 * 86400


@dataclass(frozen=True)
class AcceptFlags:
    """The flags, as given."""

    partition: str | None = None
    nodelist: str | None = None
    # How many nodes to test, if jobs cannot choose their nodes.
    nodes: int | None = None
    reservation: str | None = None
    level: str | None = None
    duration: str | None = None
    queue_time: str | None = None
    paths: Sequence[str] = ()
    peers_only: bool = False
    baseline: str | None = None
    retest: bool = False
    resume: bool = False
    # Whether a bundle is wanted. If no flag describes a test, it is of the last acceptance.
    is_packing: bool = False
    is_triage: bool = False
    overrides: Mapping[str, str] = field(default_factory=dict)


def packs_the_last(options: AcceptFlags) -> bool:
    only_judging = AcceptFlags(
        partition=options.partition,
        peers_only=options.peers_only,
        baseline=options.baseline,
        is_packing=True,
    )
    return options == only_judging


def single_values(params: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return the values of --set. Raises UserError for a sweep."""
    for name, values in params.items():
        if len(values) > 1:
            raise UserError(f"--set {name}: accept takes one value, not a sweep.")
    return {name: values[0] for name, values in params.items()}


def first_request(scheduler: Scheduler, options: AcceptFlags, warn: Warn) -> AcceptanceRequest:
    """Return the request to test the whole partition or allocation, or the nodes of --nodelist."""
    config = scheduler.cluster.config
    level = _level(options)
    pool = scheduler.node_pool(options.partition, options.reservation)
    _refuse_unusable_flags(options, pool, config.traits.takes_placement)
    if pool is None:
        nodes = []
        subjects = [f"pod-{number + 1}" for number in range(options.nodes or 0)]
    else:
        nodes = _listed(options.nodelist, pool)
        subjects = nodes
    duration = options.duration or _DEFAULT_DURATION
    checks = site_checks(scheduler.cluster, config.acceptance.checks, warn)
    topology = Topology.parse(scheduler.topology(pool.name if pool else None))
    devices = devices_to_test(scheduler.cluster, pool, nodes, warn)
    request = AcceptanceRequest(
        started_at=now(),
        user=login_name(),
        scheduler=config.scheduler,
        gpu_type=config.gpu_type,
        level=level,
        partition=pool.name if pool else None,
        nodelist=options.nodelist or (compress(nodes) if scheduler.is_allocation else None),
        reservation=options.reservation,
        duration_s=_seconds("--duration", duration) if level == "burn-in" else 0,
        queue_time_s=0,
        peers_only=options.peers_only,
        overrides=dict(options.overrides),
        nodes=nodes,
        unavailable=pool.unavailable if pool else {},
        # Keep the whole partition, to know how much of each switch a node list leaves out.
        topology=(
            topology if scheduler.is_allocation else topology.of(pool.nodes if pool else [])
        ).as_text(),
        has_fabric=len(pool.nodes if pool else subjects) > 1,
        scope=Targets(0, subjects),
        retest_of=None,
        cluster=scheduler.cluster_name(),
        devices=devices,
        listed_gpus=_listed_gpus(scheduler, pool, nodes, devices),
        other_gpu_types=_other_gpu_types(pool, config.gpu_type),
        is_partial=options.is_triage
        or scheduler.is_allocation
        or (pool is not None and nodes != in_order(pool.nodes)),
        is_triage=options.is_triage,
        in_allocation=scheduler.is_allocation,
        paths=_paths(options, level, config),
        checks={key: not recipe.schema.kind.process_group for key, recipe in checks.items()},
    )
    return with_queue_time(request, options)


def retest_request(
    scheduler: Scheduler, options: AcceptFlags, earlier: AcceptanceAttempt, judge: Judge
) -> AcceptanceRequest:
    """Return the request to retest what has not passed, and any nodes new to the partition."""
    before = earlier.request
    reservation = options.reservation or before.reservation
    pool = scheduler.node_pool(before.partition, reservation)
    nodes = before.nodes
    wanted = list(judge.evidence.nodes)
    if pool:
        if before.nodelist is None:
            nodes = in_order({*nodes, *pool.nodes})
        wanted = _listed(options.nodelist, NodePool("the last acceptance", nodes))
    known = Topology.parse(scheduler.topology(before.partition)).completed_by(
        Topology.parse(before.topology)
    )
    return replace(
        with_queue_time(before, options),
        started_at=now(),
        user=login_name(),
        reservation=reservation,
        peers_only=options.peers_only or before.peers_only,
        nodes=nodes,
        unavailable=unavailable_of(pool, nodes) if pool else {},
        topology=known.of([*nodes, *(pool.nodes if pool else ())]).as_text(),
        has_fabric=before.has_fabric or len(nodes) > 1,
        scope=targets_of_retest(before.scope.attempt + 1, judge, wanted),
        listed_gpus=_listed_gpus(scheduler, pool, nodes, before.devices),
        retest_of=earlier.id,
        is_triage=False,
    )


def with_queue_time(request: AcceptanceRequest, options: AcceptFlags) -> AcceptanceRequest:
    if options.queue_time is None:
        return request
    return replace(request, queue_time_s=_seconds("--queue-time", options.queue_time))


def unavailable_of(pool: NodePool, nodes: list[str]) -> dict[str, Unavailable]:
    """Return the pool's unavailable nodes, and those of `nodes` that have left the pool."""
    gone = set(nodes).difference(pool.nodes)
    return pool.unavailable | dict.fromkeys(gone, Unavailable("other", "it has left the partition"))


def latest_attempt(
    scheduler: Scheduler, options: AcceptFlags, standings: Standings
) -> AcceptanceAttempt:
    """Return the attempt that --resume or --retest continues. Flags may not change its test."""
    config = scheduler.cluster.config
    flag = "--resume" if options.resume else "--retest"
    folders = acceptance_folders(config.llmb_install)[::-1]

    def attempts(among: Iterable[Path], triage: bool) -> Iterator[AcceptanceAttempt]:
        for item in map(AcceptanceAttempt, among):
            wanted = (triage, scheduler.is_allocation)
            is_here = options.partition in (None, item.request.partition)
            if is_here and (item.request.is_triage, item.request.in_allocation) == wanted:
                yield item

    # A triage may run every night, so it must not displace what the user has yet to finish.
    own = attempts(folders, triage=False)
    found = next(own, None)
    if not found or found.finished_at or options.is_packing:
        faulty = {fault.acceptance for _, fault in standings.open_faults()}
        status = found and standings.statuses.get(found.id)
        is_settled = bool(status and status.verdict == "pass") and not options.resume
        triages = (
            folder
            for folder in folders
            if (options.resume or folder.name in faulty)
            and (not found or is_settled or folder.name > found.id)
        )
        if triage := next(attempts(triages, triage=True), None):
            own = itertools.chain(filter(None, [found]), own)
            found = triage
    if found and found.finished_at and not options.resume:
        found = _widest_open(found, own, standings)
    if found is None:
        place = f" of partition {options.partition}" if options.partition else ""
        place += " in an allocation" if scheduler.is_allocation else ""
        raise UserError(f"There is no acceptance{place} to continue. Leave out {flag}.")
    request = found.request
    if (request.scheduler, request.gpu_type) != (config.scheduler, config.gpu_type):
        raise UserError(
            f"{found.id} tested {request.gpu_type} on {request.scheduler}, and the config has "
            f"changed since. Leave out {flag}."
        )
    differs = {
        "--level": options.level not in (None, request.level),
        "--duration": options.duration
        and _seconds("--duration", options.duration) != request.duration_s,
        "--path": options.paths and not {*map(node_folder, options.paths)} <= {*request.paths},
        "--set": options.overrides and options.overrides != request.overrides,
        "--nodes": options.nodes and options.nodes != len(found.chain()[0].request.scope.nodes),
    }
    if options.resume:
        differs["--nodelist"] = (
            options.nodelist not in (None, request.nodelist) and not options.retest
        )
        differs["--reservation"] = options.reservation not in (None, request.reservation)
    for name, is_different in differs.items():
        if is_different:
            raise UserError(
                f"{name} differs from what {found.id} was started with. Leave it out, or leave "
                f"out {flag} to start a new acceptance."
            )
    return found


def _widest_open(
    newest: AcceptanceAttempt, older: Iterable[AcceptanceAttempt], standings: Standings
) -> AcceptanceAttempt:
    """A check of a few nodes, or a smoke test, does not stand in for an acceptance that is open."""
    if newest.request.in_allocation:
        return newest
    for attempt in itertools.chain([newest], older):
        request = attempt.request
        is_full = not request.is_partial and request.level != "smoke"
        if is_full and attempt.finished_at and request.partition == newest.request.partition:
            status = standings.statuses.get(attempt.id)
            return newest if status and status.verdict == "pass" else attempt
    return newest


def unlike_nodes(
    scheduler: Scheduler, pool: NodePool | None, devices: int
) -> dict[str, Unavailable]:
    """Return the nodes that are built with another number of GPUs than those under test."""
    config = scheduler.cluster.config
    if pool is None or pool.allocated_gpus or not config.hardware.is_gpu:
        return {}
    return of_another_size(pool.gpus, devices, config.acceptance.contract.gpus_per_node)


def _other_gpu_types(pool: NodePool | None, gpu_type: str) -> list[str]:
    """If no node has the config's GPU, the partition is not mixed: it has the wrong one."""
    listed = set(pool.gpu_types.values()) if pool else set()
    return sorted(listed - {gpu_type}) if gpu_type in listed else []


def _listed_gpus(
    scheduler: Scheduler, pool: NodePool | None, nodes: list[str], devices: int
) -> dict[str, int]:
    if pool is None or not scheduler.cluster.config.hardware.is_gpu:
        return {}
    unlike = unlike_nodes(scheduler, pool, devices)
    return {node: pool.gpus[node] for node in nodes if node in pool.gpus and node not in unlike}


def _level(options: AcceptFlags) -> Level:
    name = options.level or ("burn-in" if options.duration else "standard")
    for level in LEVELS:
        if level == name:
            if options.duration and level != "burn-in":
                raise UserError("--duration is the length of a burn-in. Use --level burn-in.")
            return level
    raise UserError(
        f"--level must be one of {', '.join(LEVELS)}, not '{name}'.{suggest(name, LEVELS)}"
    )


def _paths(options: AcceptFlags, level: Level, config: ClusterConfig) -> list[str]:
    """Return the file systems to test. From `standard` up, the contract's are always among them."""
    if options.paths and not config.has_storage:
        raise UserError("--path needs a volume through which the pods meet: kubeflow.volume_claim.")
    paths = list(map(node_folder, options.paths))
    if level in ("standard", "burn-in") and config.storage_root:
        paths = [
            *(paths or [node_folder(config.storage_root)]),
            *config.acceptance.contract.storage,
        ]
    paths = list(dict.fromkeys(paths))
    if len(paths) > _MAX_PATHS:
        raise UserError(f"accept tests at most {_MAX_PATHS} paths at a time, not {len(paths)}.")
    return paths


def _refuse_unusable_flags(
    options: AcceptFlags, pool: NodePool | None, takes_placement: bool
) -> None:
    if not takes_placement and (options.partition or options.reservation):
        raise UserError(
            "--partition and --reservation have no effect with this scheduler. Leave them out."
        )
    if pool is None and (options.nodelist or not options.nodes):
        raise UserError(
            "This scheduler cannot send a job to named nodes. Give the number of nodes with "
            "--nodes, and leave out --nodelist."
        )
    if pool is not None and options.nodes:
        raise UserError(
            "--nodes is only for a scheduler that cannot send a job to named nodes. Choose the "
            "nodes with --nodelist."
        )
    if (options.nodes or 0) > MAX_NODES:
        raise UserError(f"--nodes must be at most {MAX_NODES:,}.")


def _listed(nodelist: str | None, pool: NodePool) -> list[str]:
    if nodelist is None:
        return pool.nodes
    nodes = expand(nodelist)
    if not nodes:
        raise UserError("--nodelist is empty. Name some nodes, or leave it out to test all.")
    if unknown := set(nodes).difference(pool.nodes):
        raise UserError(
            f"--nodelist: {pool.name or 'this machine'} has no {some_nodes(unknown)}. Its nodes "
            f"are {some_nodes(pool.nodes)}."
        )
    return in_order(nodes)


def _seconds(flag: str, text: str) -> int:
    duration_s = duration_flag(flag, text)
    if duration_s > _MAX_DURATION_S:
        raise UserError(f"{flag} must be at most 30d.")
    return duration_s
