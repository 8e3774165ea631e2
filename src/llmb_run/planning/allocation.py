"""How a native job is spread over nodes, and the resources that it requests on each."""

import math
from collections.abc import Mapping
from typing import Any

from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.layers import merged_resources
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.slurm import options_of
from llmb_run.config.models import validate
from llmb_run.config.placement import Placement
from llmb_run.config.resources import NO_MEMORY_REQUEST, Resources, is_unlimited, seconds
from llmb_run.config.workload.metadata import Size
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import CPU
from llmb_run.planning.job import Allocation

_CORES_PER_GPU = 4
_DEFAULT_TIME_LIMIT = "1h"
_DEFAULT_MAX_REQUEUES = 2
_DEFAULT_STOP_GRACE_S = 120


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
