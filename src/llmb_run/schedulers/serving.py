"""What a serving job needs besides Python modules: AIPerf, and perhaps llama.cpp."""

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

from llmb_run.config.cluster.hub import hf_home
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract import serving_tools as tools
from llmb_run.contract.errors import ProblemWithFix
from llmb_run.contract.params.serving import LLAMA_CPP
from llmb_run.planning.job import NativeJob

_MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}


def aiperf_home(cluster: Cluster) -> Path:
    """Return the folder for the installer's copies of AIPerf. Containers mount its parent."""
    return hf_home(cluster).parent / "aiperf"


def node_machine(cluster: Cluster) -> str:
    """Return the nodes' architecture, as `uname -m` gives it."""
    name = cluster.config.install.node_architecture or platform.machine()
    return _MACHINES.get(name, name)


def installed_aiperf(cluster: Cluster, in_container: bool) -> Path:
    """Return where the installer puts AIPerf for such a job."""
    home = aiperf_home(cluster)
    if in_container:
        return tools.aiperf_packages(home, tools.IMAGE_PYTHON, node_machine(cluster))
    return tools.aiperf_venv(home)


def uses_llama_cpp(job: NativeJob) -> bool:
    return job.is_serving and job.params["engine"] == LLAMA_CPP


def serving_problems(cluster: Cluster, job: NativeJob, python: str) -> Iterator[str]:
    """Yield what is missing, as far as this machine can tell. The user's own image may have it."""
    key = job.recipe.key
    if job.container and job.container == cluster.container(key):
        return
    path = job.environment.get("PATH") or os.environ.get("PATH", os.defpath)
    has_aiperf = installed_aiperf(cluster, job.container is not None).exists()
    if not job.container:
        beside_python = f"{path}{os.pathsep}{Path(python).parent}"
        has_aiperf |= shutil.which("aiperf", path=beside_python) is not None
        # Nodes may have a program that a login node lacks. `doctor` looks for it there.
        is_needed_here = uses_llama_cpp(job) and cluster.config.traits.single_machine
        if is_needed_here and not shutil.which(tools.LLAMA_SERVER, path=path):
            yield ProblemWithFix(f"{tools.LLAMA_SERVER} is not on the PATH", tools.GET_LLAMA_CPP)
    if not has_aiperf:
        yield ProblemWithFix(
            f"{key} needs AIPerf, which is not installed",
            f"Run `llmb-install express --workloads {key}_{job.model_size}`.",
        )
