"""What a native job runs with: its Python, its caches, its mounts and its default variables."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.hub import NO_TELEMETRY, hf_home
from llmb_run.planning.job import NativeJob

# Every job gets these too, but their values depend on the node, so each scheduler sets them.
NODE_VARIABLES = ("OMP_NUM_THREADS", "HF_HOME")


def default_variables(job: NativeJob) -> dict[str, str]:
    """Return the variables that a job gets on every scheduler, unless the user sets them."""
    return {
        # How long torchrun lets the ranks save a checkpoint after a TERM.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(job.allocation.stop_grace_s),
        "PYTHONUNBUFFERED": "1",
        **NO_TELEMETRY,
    }


def job_python(cluster: Cluster, workload: str) -> str:
    """Return the Python of the workload's container or venv, or else the one that runs us."""
    if container := cluster.container(workload):
        return container.python
    venv = cluster.workload(workload).venv_path
    return str(venv / "bin" / "python3") if venv else sys.executable


def mounts(cluster: Cluster, job: NativeJob, run_dir: Path, code_dir: Path) -> list[str]:
    """Return a container's mounts: the job's paths at the same place inside, then the config's."""
    container = cluster.container(job.recipe.key)
    if container is None:
        return []
    writable = [run_dir, hf_home(cluster).parent]
    # A Megatron data set is a prefix, which only its folder covers.
    inputs = [path if path.exists() else path.parent for path in map(Path, input_paths(job))]
    return [
        *(f"{path}:{path}" for path in writable),
        *(f"{path}:{path}:ro" for path in dict.fromkeys([code_dir, *inputs])),
        *(mount if ":" in mount else f"{mount}:{mount}" for mount in container.mounts),
    ]


def input_paths(job: NativeJob) -> list[str]:
    """Return the models and data sets that the job names by a path."""
    return [path for path in job.recipe.schema.inputs(job.spec).values() if path.startswith("/")]


def needed_programs(cluster: Cluster, jobs: Sequence[NativeJob]) -> dict[str, str]:
    """Return the programs that jobs outside containers need on their nodes, each with its fix."""
    config = cluster.config
    on_host = [job for job in jobs if not cluster.container(job.recipe.key)]
    programs = {}
    if config.hardware.is_gpu and any(job.params.get("compile") for job in on_host):
        compiler = config.environment.get("CC") or os.environ.get("CC") or "gcc"
        programs[compiler] = "Install it with Python's headers, set CC, or use --set compile=false."
    if on_host and config.profiler == "nsys":
        programs["nsys"] = "Load Nsight Systems' module, or set profiler to torch."
    return programs
