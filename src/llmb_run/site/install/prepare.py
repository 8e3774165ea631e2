"""Getting a workload's libraries, model and data ahead of time, since nodes are often offline."""

import importlib
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Collection

from packaging.requirements import Requirement
from uv import find_uv_bin

from llmb_run.config.cluster.hub import hub_environment
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.recipe import Recipe, SupportedScales
from llmb_run.contract.errors import UserError
from llmb_run.contract.kinds.serving import ServingKind
from llmb_run.contract.sharing import writing_in
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.store import Store
from llmb_run.schedulers.preflight import EXTRA_OF_MODULE, WORKLOAD_FOR_ACCEPT, missing_modules
from llmb_run.schedulers.scripts.runtime import job_python
from llmb_run.site.install.serving import prepare_serving

# The modules that the download needs on this machine, when the workload itself runs in an image.
_DOWNLOAD_MODULES = ("torch", "transformers")


def prepare(cluster: Cluster, recipe: Recipe, supported: SupportedScales) -> None:
    """Install the missing libraries of one size of a native workload, and fetch its model and data.

    uv and the download run as child processes, which draw their progress on our stderr.
    """
    config = cluster.config
    spec = recipe.smallest_spec(supported, config.gpu_type, config.hardware)
    if isinstance(recipe.schema.kind, ServingKind):
        prepare_serving(cluster, recipe, spec)
        return
    if cluster.container(recipe.key):
        python = sys.executable
        missing = missing_modules(python, _DOWNLOAD_MODULES)
    else:
        python = job_python(cluster, recipe.key)
        missing = missing_modules(python, recipe.schema.modules(spec))
    extras = {EXTRA_OF_MODULE[module] for module in missing if module in EXTRA_OF_MODULE}
    if extras:
        _install(python, extras)
    if recipe.schema.downloads(spec):
        with writing_in(config.llmb_install):
            _download(cluster, recipe, supported.size, python)


def lacks_accepts_libraries(cluster: Cluster) -> bool:
    """Whether `accept` would run in a Python of this machine that has no torch."""
    if not cluster.config.traits.shared_filesystem or cluster.container(WORKLOAD_FOR_ACCEPT):
        return False
    return bool(missing_modules(job_python(cluster, WORKLOAD_FOR_ACCEPT), ["torch"]))


def requirements_of(extras: Collection[str]) -> list[str]:
    """Return the requirements that these extras of llmb-run add on this platform."""
    added = []
    for text in importlib.metadata.requires("llmb-run") or ():
        requirement = Requirement(text)
        marker = requirement.marker
        if marker is None or marker.evaluate({"extra": ""}):
            continue  # only the launcher needs it
        if any(marker.evaluate({"extra": extra}) for extra in extras):
            requirement.marker = None
            added.append(str(requirement))
    return added


def _install(python: str, extras: Collection[str]) -> None:
    requirements = requirements_of(extras)
    if not requirements:
        raise UserError(
            f"llmb-run's {', '.join(sorted(extras))} extra has nothing for this platform. Run "
            "llmb-install on a Linux machine."
        )
    # An environment created by uv has no pip, and uv may not be on the PATH.
    uv = os.environ.get("UV") or find_uv_bin()
    installer = [uv, "pip", "install", "--compile-bytecode", "--python", python]
    if subprocess.run([*installer, *requirements], check=False).returncode != 0:
        raise UserError(
            f"Could not install {' '.join(requirements)} for {python}. Install them by hand."
        )
    importlib.invalidate_caches()


def _download(cluster: Cluster, recipe: Recipe, size: str, python: str) -> None:
    code = Snapshot(recipe.folder, Store(cluster.config.llmb_install).private)
    code.install()
    script = code.dir / "workload" / recipe.script
    command = [python, str(script), "--model_size", size, "--download_only"]
    env = hub_environment(cluster, recipe.key, job_env={}) | {"PYTHONPATH": str(code.dir)}
    if subprocess.run(command, env=env, check=False).returncode != 0:
        raise UserError(f"{recipe.key}_{size} is not ready; the message above says why.")
