"""Getting AIPerf and the model for the serving benchmark ahead of time."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

from llmb_run.config.cluster.hub import hub_environment
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract import serving_tools as tools
from llmb_run.contract.errors import UserError, ignore
from llmb_run.contract.files import atomic_folder
from llmb_run.contract.records.spec import SPEC_FILE, JobSpec
from llmb_run.contract.sharing import writing_in
from llmb_run.planning.containers import container_for
from llmb_run.schedulers.serving import installed_aiperf, node_machine


def prepare_serving(cluster: Cluster, recipe: Recipe, spec: JobSpec) -> None:
    """Install AIPerf for where the job will run, and fetch the model in its engine's format."""
    in_container = container_for(cluster, recipe, spec, ignore) is not None
    with writing_in(cluster.config.llmb_install), tempfile.TemporaryDirectory() as scratch:
        if not (folder := installed_aiperf(cluster, in_container)).exists():
            with atomic_folder(folder) as draft:
                _install_aiperf(draft, node_machine(cluster) if in_container else None)
        spec.save(spec_file := Path(scratch, SPEC_FILE))
        command = [sys.executable, "-m", "llmb_run.checks.serving.model", str(spec_file)]
        env = hub_environment(cluster, recipe.key, {}, in_container)
        if subprocess.run(command, env=env, check=False).returncode != 0:
            raise UserError(
                f"{recipe.key}_{spec.model_size} is not ready; the message above says why."
            )


def _install_aiperf(folder: Path, image_machine: str | None) -> None:
    """Make an environment, or else a folder of packages for the Python of an image."""
    uv = os.environ.get("UV") or find_uv_bin()
    install = [uv, "pip", "install", tools.AIPERF_REQUIREMENT]
    if image_machine:
        # The oldest of the images has Ubuntu 22.04's C library.
        target = ["--python-version", tools.IMAGE_PYTHON, "--target", str(folder)]
        target += ["--python-platform", f"{image_machine}-manylinux_2_35"]
        commands = [[*install, "--python", sys.executable, *target]]
    else:
        is_usable = (3, 11) <= sys.version_info < (3, 14)
        python = sys.executable if is_usable else tools.AIPERF_PYTHONS
        commands = [
            [uv, "venv", "--quiet", "--no-project", "--python", python, str(folder)],
            [*install, "--compile-bytecode", "--python", str(folder)],
        ]
    if any(subprocess.run(command, check=False).returncode for command in commands):
        raise UserError(
            f"Could not install {tools.AIPERF_REQUIREMENT}. Install it by hand for Python "
            f"{tools.AIPERF_PYTHONS}, and put `aiperf` on the job's PATH."
        )
