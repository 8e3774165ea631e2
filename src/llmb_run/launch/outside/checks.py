"""Checking an outside recipe's files and settings, for `submit` and `doctor`."""

import os

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.config.problems import ProblemWithFix
from llmb_run.config.recipe import for_gpu
from llmb_run.contract.errors import UserError
from llmb_run.launch.outside import launcher_types
from llmb_run.launch.outside.environment import recipe_environment
from llmb_run.launch.outside.launcher_types import launcher_type, submits_itself
from llmb_run.planning.job import OutsideJob

_PROFILING_TOOLS = ("nsys", "cuda_cupti_lib")


def check_recipe(cluster: Cluster, job: OutsideJob, warn: Warn) -> None:
    """Raise UserError for the first thing that would keep the recipe from starting."""
    recipe = job.recipe
    script = recipe.folder / recipe.script
    if launcher_type(job) not in launcher_types.ALL:
        detail = f"{recipe.path}: run.launcher_type '{launcher_type(job)}' is unknown"
        raise UserError(ProblemWithFix(detail, f"Use {', '.join(launcher_types.ALL)}."))
    if not script.is_file():
        raise UserError(ProblemWithFix(f"{script} is missing", "Correct run.launch_script."))
    if not submits_itself(job):
        if job.nodes is None:
            fix = f"Set gpus_per_node in {cluster.path}."
            raise UserError(ProblemWithFix("Node sizes vary for this GPU", fix))
        return
    if not os.access(script, os.X_OK):
        raise UserError(ProblemWithFix(f"{script} is not executable", "Run chmod +x on it."))
    settings = cluster.workload(recipe.key)
    has_python = settings.venv_path is not None and (settings.venv_path / "bin/python3").exists()
    if not (settings.venv_type and has_python):
        raise UserError(
            f"{recipe.key} needs workloads.config.{recipe.key}.venv_type, and a venv_path that "
            f"holds bin/python3, in {cluster.path}."
        )
    if job.profile:
        _check_profiling_tools(cluster, job, warn)


def _check_profiling_tools(cluster: Cluster, job: OutsideJob, warn: Warn) -> None:
    config = cluster.config
    for tool in _PROFILING_TOOLS:
        version = for_gpu(job.recipe.metadata.tools.get(tool), config.gpu_type)
        if not version:
            continue
        folder = config.llmb_install / "tools" / tool / version
        if not folder.exists():
            raise UserError(f"Profiling {job.recipe.key} needs {folder}. Install it, or drop -p.")
        env = recipe_environment(cluster, job, config.llmb_install, warn)
        if str(folder) not in env.get("RUN_CONF_MOUNTS", ""):
            warn(f"The image's own {tool} is used unless RUN_CONF_MOUNTS mounts {folder} over it.")
