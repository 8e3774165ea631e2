"""How a native job is spread over nodes, what it requests on each, and whether it shares them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.layers import merged_resources
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.slurm import options_of
from llmb_run.config.models import validate
from llmb_run.config.placement import Options, Placement
from llmb_run.config.resources import NO_MEMORY_REQUEST, Resources, is_unlimited, seconds
from llmb_run.config.workload.metadata import Size
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.grouping import grouped
from llmb_run.contract.hardware import CPU
from llmb_run.planning.job import Allocation, Job, NativeJob, native_jobs

_CORES_PER_GPU = 4
_DEFAULT_TIME_LIMIT = "1h"
_DEFAULT_MAX_REQUEUES = 2
_DEFAULT_STOP_GRACE_S = 120
# Slurm starts a job with this dependency once the user's earlier jobs of its name have ended.
_SINGLETON = "singleton"


def ranks_per_node(cluster: Cluster, scale: int) -> int:
    """Return the ranks on each node. A job of several nodes must fill them all."""
    per_node = node_size.for_native_jobs(cluster)
    if per_node is None or scale <= per_node:
        return scale
    if cluster.config.traits.single_machine:
        raise UserError(f"this machine has {per_node} devices (gpus_per_node). Lower --scale.")
    if scale % per_node:
        below = scale - scale % per_node
        raise UserError(
            f"nodes have {per_node} devices each. Use scale {below} or {below + per_node}."
        )
    return per_node


def allocate(
    cluster: Cluster, recipe: Recipe, model_size: str, ranks: int, overrides: Mapping[str, Any]
) -> Allocation:
    """Merge the layers of resources for a node with `ranks` ranks, and fill in the defaults."""
    config = cluster.config
    size = recipe.metadata.sizes.get(model_size) or Size()
    asked = merged_resources(
        cluster, recipe.key, overrides, defaults=[recipe.metadata.run.resources, size.resources]
    )
    on_cpu = config.gpu_type == CPU
    # The allocation is recorded, so it must not include options that are never sent to Slurm.
    omitted = cluster.slurm.omitted if config.traits.takes_sbatch_options else frozenset()

    exclusive = asked.exclusive
    if "exclusive" in omitted:
        exclusive = False
    elif exclusive is None:
        exclusive = not on_cpu and ranks == node_size.for_native_jobs(cluster)

    cpus = asked.cpus_per_node
    if "cpus-per-task" in omitted:
        cpus = None
    elif cpus is None and not exclusive and not config.traits.single_machine:
        cpus = ranks if on_cpu else ranks * _CORES_PER_GPU
    if cpus is not None and cpus < ranks:
        raise UserError(
            f"cpus_per_node={cpus} is fewer than the {ranks} ranks on a node. Raise it."
        )

    memory = asked.memory
    if "mem" in omitted:
        memory = NO_MEMORY_REQUEST
    elif memory is None:
        memory = "0" if exclusive else f"{math.ceil(ranks * size.host_memory_gb_per_rank)}G"

    return Allocation(
        time_limit_s=seconds(asked.time_limit or _DEFAULT_TIME_LIMIT),
        cpus_per_node=cpus,
        memory=memory,
        exclusive=exclusive,
        max_requeues=_DEFAULT_MAX_REQUEUES if asked.max_requeues is None else asked.max_requeues,
        stop_grace_s=asked.stop_grace_s or _DEFAULT_STOP_GRACE_S,
    )


def with_sbatch_time(
    cluster: Cluster,
    overrides: Mapping[str, Any],
    placement: Placement,
    job_env: Mapping[str, str],
    environment: Mapping[str, str],
) -> Mapping[str, Any]:
    """Return the job's overrides, with `time_limit` set if it was given as an sbatch option.

    The allocation is then the only source of the time limit in scripts, warnings and records. In
    order of priority: `--slurm-arg time`, the job's SBATCH_TIMELIMIT, its `time_limit`, and the
    config's SBATCH_TIMELIMIT, which is in `environment`. An unlimited time is passed to sbatch
    unchanged.
    """
    if "time" in (given := placement.options):
        return {**overrides, "time_limit": _time_limit("--slurm-arg time", given["time"])}
    if cluster.config.traits.takes_sbatch_options:
        variables = job_env if "time_limit" in overrides else environment
        time = options_of(variables).get("time")
        if time and not is_unlimited(time):
            return {**overrides, "time_limit": _time_limit("SBATCH_TIMELIMIT", time)}
    return overrides


def _time_limit(source: str, text: str | None) -> str | None:
    try:
        return validate(Resources, {"time_limit": text or ""}, None).time_limit
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


def in_turn(cluster: Cluster, jobs: Sequence[Job], warn: Warn) -> list[Job]:
    """Return the jobs, with same-named ones that could share a node set to run one at a time."""
    sharing = [
        job for job in _on_shared_nodes(cluster, jobs) if not is_asked_to_share(cluster, job)
    ]
    # By id(), since the repeats of a job are one object.
    queued: dict[int, Job] = {}
    at_once: list[NativeJob] = []
    for alike in grouped(sharing, lambda job: job.name):
        dependencies = {id(job): _dependency(cluster, job) for job in alike}
        if not _fit_on_one_node(cluster, alike) or None in dependencies.values():
            at_once += alike
            continue
        at_once.append(min(alike, key=lambda job: job.ranks_per_node))
        for job in alike:
            if id(job) not in queued:
                waiting = Placement.of({"dependency": dependencies[id(job)]})
                queued[id(job)] = replace(job, placement=job.placement | waiting)
    if _fit_on_one_node(cluster, at_once):
        fix = "--set exclusive=true gives each its own nodes."
        if cluster.slurm.omits("exclusive"):
            fix = "Submit them one at a time, with --wait."
        warn(f"Some of these jobs may share a node, and then slow each other down. {fix}")
    return [queued.get(id(job), job) for job in jobs]


def may_share_a_node(cluster: Cluster, jobs: Sequence[Job]) -> bool:
    """Return whether Slurm has room for two of these jobs on one node."""
    return _fit_on_one_node(cluster, _on_shared_nodes(cluster, jobs))


def is_asked_to_share(cluster: Cluster, job: NativeJob) -> bool:
    """Return whether the user or the config has said that the job may run beside others."""
    asked = merged_resources(cluster, job.recipe.key, job.overrides)
    return asked.exclusive is False or "oversubscribe" in _given_options(job)


def _on_shared_nodes(cluster: Cluster, jobs: Sequence[Job]) -> list[NativeJob]:
    if not cluster.config.traits.takes_sbatch_options:
        return []
    return [job for job in native_jobs(jobs) if not _has_nodes_to_itself(job)]


def _has_nodes_to_itself(job: NativeJob) -> bool:
    given = _given_options(job)
    if "exclusive" in given:
        # Both of these allow the same user's other jobs on the node.
        return given["exclusive"] not in ("user", "mcs")
    return job.allocation.exclusive


def _fit_on_one_node(cluster: Cluster, jobs: Sequence[NativeJob]) -> bool:
    """Whether any two of the jobs fit on one node together."""
    if len(jobs) < 2:
        return False
    if cluster.config.gpu_type == CPU or cluster.slurm.gpu_request == "none":
        return True
    two_smallest = sorted(job.ranks_per_node for job in jobs)[:2]
    return sum(two_smallest) <= (node_size.for_native_jobs(cluster) or math.inf)


def _dependency(cluster: Cluster, job: NativeJob) -> str | None:
    """Return the job's dependency with `singleton` added, or None if Slurm would reject it."""
    given = _given_options(job).get("dependency")
    if not given:
        return None if cluster.slurm.omits("dependency") else _SINGLETON
    if "?" in given:  # Slurm cannot combine "any of" with a required dependency
        return None
    return given if _SINGLETON in given.split(",") else f"{given},{_SINGLETON}"


def _given_options(job: NativeJob) -> Options:
    return options_of(job.environment) | job.placement.as_options()
