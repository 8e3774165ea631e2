"""The #SBATCH lines of a native job."""

from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.resources import clock
from llmb_run.config.slurm import GRES_VARIABLE, Options, options_of
from llmb_run.contract.hardware import CPU
from llmb_run.launch.quoting import log_pattern
from llmb_run.planning.job import Job

_NVLINK_DOMAIN_NODES = 18


def sbatch_options(cluster: Cluster, job: Job, run_dir: Path) -> Options:
    assert job.native and job.nodes and job.ranks_per_node
    allocation = job.native.allocation
    tasks = job.ranks_per_node if job.native.uses_mpi else 1
    site = {name: value for name, value in cluster.slurm.gpu.items() if name != GRES_VARIABLE}
    chosen = options_of(site) | options_of(job.native.environment) | job.slurm_extras
    options: Options = {
        "job-name": job.name,
        **{name: chosen[name] for name in ("account", "partition") if name in chosen},
        "nodes": str(job.nodes),
        "ntasks-per-node": str(tasks),
        **gpu_request(cluster, job.ranks_per_node, job.scale),
    }
    if allocation.cpus_per_node:
        options["cpus-per-task"] = str(allocation.cpus_per_node // tasks)
    else:
        options["mincpus"] = str(job.ranks_per_node)
    if allocation.exclusive:
        options["exclusive"] = None
    if not chosen.keys() & {"mem-per-cpu", "mem-per-gpu"}:
        options["mem"] = allocation.memory
    options["time"] = clock(allocation.time_limit_s)
    options["signal"] = f"B:USR1@{min(allocation.stop_grace_s, allocation.time_limit_s // 4)}"
    options["requeue" if allocation.max_requeues else "no-requeue"] = None
    if segment := default_segment(cluster, job.nodes):
        options["segment"] = str(segment)
    # A job is found again by its directory, and its log by its name.
    fixed = {"chdir": str(run_dir), "output": log_pattern(run_dir), "open-mode": "append"}
    return options | chosen | fixed | {"export": "ALL"}


def gpu_request(cluster: Cluster, per_node: int, total: int) -> Options:
    config, slurm = cluster.config, cluster.slurm
    kind, count = slurm.gres
    style = slurm.gpu_request or ("gpus-per-node" if count or config.gpus_per_node else "none")
    # Trainium is no GRES by default; its jobs take whole nodes.
    if (
        style == "none"
        or config.gpu_type == CPU
        or (config.gpu_type.startswith("trn") and not count)
    ):
        return {}
    typed = f"{kind}:" if kind else ""
    styles: dict[str, Options] = {
        "gpus-per-node": {"gpus-per-node": f"{typed}{per_node}"},
        "gres": {"gres": f"gpu:{per_node}"},
        "typed-gres": {"gres": f"gpu:{kind or config.gpu_type}:{per_node}"},
        "gpus": {"gpus": f"{typed}{total}"},
    }
    return styles[style]


def default_segment(cluster: Cluster, nodes: int) -> int | None:
    """Equal groups of nodes, each inside one NVLink domain."""
    if cluster.config.gpu_type not in ("gb200", "gb300"):
        return None
    return max(size for size in range(1, _NVLINK_DOMAIN_NODES + 1) if nodes % size == 0)
