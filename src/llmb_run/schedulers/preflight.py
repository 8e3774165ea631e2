"""Checks of a native job's Python and container, so that it fails before it is queued."""

import importlib.util
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmb_run.config.cluster.model import Cluster, Container
from llmb_run.contract import libraries
from llmb_run.contract.errors import ProblemWithFix
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers import commands
from llmb_run.schedulers.base import Scheduler
from llmb_run.schedulers.scripts.runtime import job_python, mounts
from llmb_run.schedulers.serving import serving_problems

# The extra of llmb-run that installs each module.
EXTRA_OF_MODULE = {
    "bitsandbytes": "train",
    "chess": "chess",
    "datasets": "train",
    "mpi4py": "mpi",
    "peft": "train",
    "tensorboard": "train",
    "torch": "train",
    "torchao": "train",
    "transformer_engine": "fp8",
    "transformers": "train",
}
# llmb-install does not offer the stages of `accept`. This workload needs the same libraries, and
# downloads nothing.
WORKLOAD_FOR_ACCEPT = "microbenchmark_nodes"
_PRINT_MISSING_MODULES = (
    "import importlib.util as u, sys; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"
)
_ARCHITECTURE_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}


class MissingLibrary(ProblemWithFix):
    """A library that a workload needs has not been installed yet."""


def problems(scheduler: Scheduler, jobs: Sequence[NativeJob]) -> list[str]:
    """Return a message for each thing that the jobs lack, as far as this machine can tell."""
    cluster = scheduler.cluster
    found = [problem for job in jobs for problem in scheduler.job_problems(job)]
    drills = [job for job in jobs if job.params.get("restart_drill")]
    found += filter(None, map(scheduler.requeue_problem, drills))
    if cluster.config.traits.shared_filesystem:
        modules: dict[str, set[str]] = {}
        for job in jobs:
            key = job.recipe.key
            if job.is_serving:
                found += serving_problems(cluster, job, job_python(cluster, key))
            if container := job.container:
                found += _container_problems(scheduler, job, container)
            else:
                modules.setdefault(key, set()).update(job.recipe.schema.modules(job.spec))
        for key, needed in modules.items():
            found += _python_problems(cluster, key, sorted(needed))
    return list(dict.fromkeys(found))


def missing_modules(python: str, modules: Sequence[str]) -> list[str]:
    """Return the modules that this Python cannot find, without importing any."""
    if python == sys.executable:
        return [module for module in modules if not importlib.util.find_spec(module)]
    result = commands.run([python, "-c", _PRINT_MISSING_MODULES, *modules])
    return result.out.split() if result.ok else list(modules)


def _python_problems(cluster: Cluster, key: str, modules: Sequence[str]) -> Iterator[str]:
    python = job_python(cluster, key)
    here = _architecture(platform.machine())
    on_nodes = cluster.config.install.node_architecture
    is_other_architecture = on_nodes is not None and _architecture(on_nodes) != here
    if python == sys.executable and is_other_architecture:
        yield ProblemWithFix(
            f"The nodes are {on_nodes} and this Python is {here}, so {key} cannot run in it",
            f"Set `container`, or workloads.config.{key}.venv_path to an environment built on a "
            "node.",
        )
    elif not Path(python).parent.is_dir():
        yield ProblemWithFix(
            f"{python} is missing", f"Correct workloads.config.{key}.venv_path in {cluster.path}."
        )
    elif not is_other_architecture:
        for module in missing_modules(python, modules):
            fix = "Install it there."
            if extra := EXTRA_OF_MODULE.get(module):
                workload = WORKLOAD_FOR_ACCEPT if key.startswith("accept_") else key
                fix = (
                    f"Run `llmb-install express --workloads {workload}`, or install llmb-run's "
                    f"`{extra}` extra there."
                )
            yield MissingLibrary(f"{key} needs {module}, which {python} lacks", fix)
        yield from _outdated(python, modules)


def _architecture(name: str) -> str:
    return _ARCHITECTURE_ALIASES.get(name, name)


def _outdated(python: str, modules: Sequence[str]) -> list[str]:
    if python == sys.executable:
        return libraries.outdated(modules)
    script = Path(libraries.__file__).read_text()
    return commands.run([python, "-c", script, *modules]).out.strip().splitlines()


def _container_problems(
    scheduler: Scheduler, job: NativeJob, container: Container
) -> Iterator[str]:
    cluster = scheduler.cluster
    config = cluster.config
    is_pyxis = container.runtime == "pyxis"
    if is_pyxis and not scheduler.supports_pyxis:
        yield ProblemWithFix("Pyxis works only with Slurm", "Set container.runtime to apptainer.")
    if is_pyxis and job.uses_mpi and config.mpi_launcher == "mpirun":
        yield ProblemWithFix(
            "Pyxis starts containers through srun only", "Set mpi_launcher to srun."
        )
    separators = r"[\s,]" if is_pyxis else ","
    for mount in mounts(cluster, job, config.llmb_install, config.llmb_install):
        if re.search(separators, mount) or mount.count(":") > 2:
            yield ProblemWithFix(
                f"{container.runtime} cannot mount '{mount}'",
                "Use paths with no space, comma or colon.",
            )
    if container.is_missing:
        yield ProblemWithFix(
            f"The container image {container.image} is missing", f"Correct it in {cluster.path}."
        )
