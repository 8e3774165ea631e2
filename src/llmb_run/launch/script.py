"""Rendering the bash script of a native job."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from llmb_run import __version__
from llmb_run.config.cluster import Cluster
from llmb_run.contract.spec import SPEC_FILE
from llmb_run.launch.quoting import quote
from llmb_run.planning.job import Job

# Sampling the CPU and tracing the OS would slow every node, not only those that capture.
_NSYS_OPTIONS = "-t cuda,nvtx -s none --capture-range=cudaProfilerApi --capture-range-end=stop"
_REQUIRE_NSYS = (
    'hash nsys || { echo "ERROR: $HOSTNAME has no nsys. Install it, or set profiler to torch."; '
    "exit 1; }"
)


def job_python(cluster: Cluster, workload: str) -> str:
    if container := cluster.container(workload):
        return container.python
    venv = cluster.workload(workload).venv_path
    return str(venv / "bin" / "python3") if venv else sys.executable


def hf_home(cluster: Cluster) -> Path:
    return cluster.config.llmb_install / "cache" / "huggingface"


def render_script(
    template: str, cluster: Cluster, job: Job, run_dir: Path, code_dir: Path, **extra: Any
) -> str:
    assert job.native
    spec = job.native.spec
    return (
        templates()
        .get_template(template)
        .render(
            version=__version__,
            config=cluster.config,
            job=job,
            spec=spec,
            allocation=job.native.allocation,
            uses_mpi=job.native.uses_mpi,
            environment={k: v for k, v in job.native.environment.items() if k not in spec.secrets},
            run_dir=run_dir,
            code_dir=code_dir,
            hf_home=hf_home(cluster),
            python=job_python(cluster, job.recipe.key),
            trainer=code_dir / "workload" / job.recipe.script,
            spec_file=run_dir / SPEC_FILE,
            container=cluster.container(job.recipe.key),
            mounts=mounts(cluster, job, run_dir, code_dir),
            **extra,
        )
    )


def mounts(cluster: Cluster, job: Job, run_dir: Path, code_dir: Path) -> list[str]:
    """All that the job's own paths name, at the same place inside, then the configured mounts."""
    container = cluster.container(job.recipe.key)
    if container is None:
        return []
    inputs = [
        Path(value)
        for name, value in job.params.items()
        if job.recipe.schema.params[name].path and value.startswith("/")
    ]
    # A Megatron data set is a prefix, which only its folder covers.
    read_only = dict.fromkeys([code_dir, *(p if p.exists() else p.parent for p in inputs)])
    cache_dir = hf_home(cluster).parent
    own = [f"{run_dir}:{run_dir}", f"{cache_dir}:{cache_dir}", *(f"{p}:{p}:ro" for p in read_only)]
    return own + [mount if ":" in mount else f"{mount}:{mount}" for mount in container.mounts]


@cache
def templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals |= {"nsys_options": _NSYS_OPTIONS, "require_nsys": _REQUIRE_NSYS}
    environment.filters["q"] = quote
    return environment
