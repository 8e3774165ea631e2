"""Checks of a native job's surroundings, made before it waits a day in the queue to fail."""

import importlib.util
import platform
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.contract import libraries
from llmb_run.launch import commands
from llmb_run.launch.script import job_python, mounts
from llmb_run.planning.job import Job

_EXTRAS = {"mpi4py": "mpi", "transformer_engine": "fp8", "chess": "chess"} | dict.fromkeys(
    ("torch", "transformers", "datasets", "peft", "bitsandbytes", "torchao", "tensorboard"), "train"
)
_FIND_MISSING = (
    "import importlib.util as u, sys; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"
)
_ARCHITECTURES = {"arm64": "aarch64", "amd64": "x86_64"}


def problems(cluster: Cluster, jobs: Sequence[Job]) -> list[str]:
    found, needs = list[str](), dict[str, set[str]]()
    for job in jobs:
        if job.native is None or cluster.config.scheduler == "kubeflow":
            continue
        if cluster.container(job.recipe.key):
            found += _container_problems(cluster, job)
        else:
            needs.setdefault(job.recipe.key, set()).update(
                job.recipe.schema.modules(job.native.spec)
            )
        if (
            job.native.uses_mpi
            and cluster.config.scheduler == "local"
            and not shutil.which("mpirun")
        ):
            found.append("backend=mpi needs mpirun. Install Open MPI, or --set backend=auto.")
        is_here = cluster.config.scheduler == "local" and not cluster.container(job.recipe.key)
        if is_here and job.native.spec.uses_nsys and not shutil.which("nsys"):
            found.append("nsys is not on the PATH. Install it, or set profiler to torch.")
    for key, modules in needs.items():
        found += python_problems(cluster, key, sorted(modules))
    return list(dict.fromkeys(found))


def python_problems(cluster: Cluster, key: str, modules: Sequence[str]) -> Iterator[str]:
    python, nodes = job_python(cluster, key), cluster.config.install.node_architecture
    here = _ARCHITECTURES.get(platform.machine(), platform.machine())
    foreign = nodes is not None and _ARCHITECTURES.get(nodes, nodes) != here
    if python == sys.executable and foreign:
        yield (
            f"The nodes are {nodes} and this Python is {here}, so {key} cannot run in it. Set "
            f"`container`, or workloads.config.{key}.venv_path to an environment built on a node."
        )
    elif not Path(python).parent.is_dir():
        yield f"{python} is missing. Correct workloads.config.{key}.venv_path in {cluster.path}."
    elif not foreign:
        for module in missing_modules(python, modules):
            extra = extra_of(module)
            fix = (
                f"Run `llmb-install`, or install llmb-run's `{extra}` extra"
                if extra
                else "Install it"
            )
            yield f"{key} needs {module}, which {python} lacks. {fix} there."
        yield from _outdated(python, modules)


def _outdated(python: str, modules: Sequence[str]) -> list[str]:
    if python == sys.executable:
        return libraries.outdated(modules)
    script = Path(libraries.__file__).read_text()
    return commands.run([python, "-c", script, *modules]).out.strip().splitlines()


def extra_of(module: str) -> str | None:
    return _EXTRAS.get(module)


def missing_modules(python: str, modules: Sequence[str]) -> list[str]:
    if python == sys.executable:
        return [module for module in modules if not importlib.util.find_spec(module)]
    answer = commands.run([python, "-c", _FIND_MISSING, *modules])
    return answer.out.split() if answer.ok else list(modules)


def _container_problems(cluster: Cluster, job: Job) -> Iterator[str]:
    container, config = cluster.container(job.recipe.key), cluster.config
    assert container and job.native
    pyxis = container.runtime == "pyxis"
    if pyxis and config.scheduler != "slurm":
        yield "Pyxis is part of Slurm. Set container.runtime to apptainer."
    if pyxis and job.native.uses_mpi and config.mpi_launcher == "mpirun":
        yield "Pyxis starts containers through srun only. Set mpi_launcher to srun."
    for mount in mounts(cluster, job, config.llmb_install, config.llmb_install):
        if re.search(r"[\s,]" if pyxis else ",", mount) or mount.count(":") > 2:
            yield (
                f"{container.runtime} cannot mount '{mount}'. Use paths with no space, comma or "
                "colon."
            )
    if container.image.startswith("/") and not Path(container.image).exists():
        yield f"The container image {container.image} is missing. Correct it in {cluster.path}."
