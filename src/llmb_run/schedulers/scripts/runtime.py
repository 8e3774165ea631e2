"""What a native job runs with: its Python, its caches, its mounts and its default variables."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from llmb_run.config.cluster.hub import NO_TELEMETRY, hf_home
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.serving_tools import GET_LLAMA_CPP, LLAMA_SERVER
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers.serving import uses_llama_cpp

# Every job gets these too, but their values depend on the node, so each scheduler sets them.
NODE_VARIABLES = ("OMP_NUM_THREADS", "HF_HOME")
# A login shell's modules set these for the host's software, so a container does not inherit them.
HOST_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "CC", "CXX")
# Each of these names a folder that a job's libraries write to.
_CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_DATASETS_CACHE"),
    *("HF_XET_CACHE", "HF_ASSETS_CACHE", "HF_MODULES_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_HOME", "CUDA_CACHE_PATH"),
    *("XDG_CACHE_HOME", "TMPDIR"),
)


def default_variables(job: NativeJob) -> dict[str, str]:
    """Return the variables that a job gets on every scheduler, unless the user sets them."""
    return {
        # How long torchrun lets the ranks save a checkpoint after a TERM.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(job.allocation.stop_grace_s),
        "PYTHONUNBUFFERED": "1",
        **NO_TELEMETRY,
    }


def job_python(cluster: Cluster, workload: str) -> str:
    """Return the Python of the workload's container or venv, or else the launcher's own."""
    if container := cluster.container(workload):
        return container.python
    venv = cluster.workload(workload).venv_path
    return str(venv / "bin" / "python3") if venv else sys.executable


def mounts(cluster: Cluster, job: NativeJob, run_dir: Path, code_dir: Path) -> list[str]:
    """Return a container's mounts: the install's cache, the job's paths, then the config's."""
    container = job.container
    if container is None:
        return []
    writable = [hf_home(cluster).parent, run_dir, *map(Path, job.recipe.schema.folders(job.spec))]
    # A Megatron data set is named by a prefix and not by a file, so mount its folder.
    inputs = [path if path.exists() else path.parent for path in map(Path, input_paths(job))]
    return [
        *(f"{path}:{path}" for path in dict.fromkeys(writable)),
        *(f"{path}:{path}:ro" for path in dict.fromkeys([code_dir, *inputs])),
        *(mount if ":" in mount else f"{mount}:{mount}" for mount in container.mounts),
    ]


def configured_caches(cluster: Cluster, job: NativeJob) -> list[str]:
    """Return the job's variables that name a cache outside the container's configured mounts."""
    container = job.container
    if container is None:
        return []
    # A mount is SRC[:DST[:FLAGS]].
    mounted = [mount.split(":")[:2][-1] for mount in container.mounts]
    return [
        name
        for name in ("HF_HOME", *_CACHE_VARIABLES)
        if (folder := Path(job.environment.get(name, ""))).is_absolute()
        and not any(map(folder.is_relative_to, mounted))
    ]


def inherited_caches(job: NativeJob) -> list[str]:
    """Return the cache variables that the job does not set, and so inherits from the shell."""
    return [name for name in _CACHE_VARIABLES if name not in job.environment]


def input_paths(job: NativeJob) -> list[str]:
    """Return the models and data sets that the job names by a path."""
    return [path for path in job.recipe.schema.inputs(job.spec).values() if path.startswith("/")]


def needed_programs(cluster: Cluster, jobs: Sequence[NativeJob]) -> dict[str, str]:
    """Return the programs that jobs outside containers need on their nodes, each with its fix."""
    config = cluster.config
    on_host = [job for job in jobs if not job.container]
    programs = {}
    if config.hardware.is_gpu and any(job.params.get("compile") for job in on_host):
        compiler = config.environment.get("CC") or os.environ.get("CC") or "gcc"
        programs[compiler] = "Install it with Python's headers, set CC, or use --set compile=false."
    if any(map(uses_llama_cpp, on_host)):
        programs[LLAMA_SERVER] = GET_LLAMA_CPP
    if on_host and config.profiler == "nsys":
        programs["nsys"] = "Load Nsight Systems' module, or set profiler to torch."
    return programs
