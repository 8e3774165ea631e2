"""Checking an outside recipe's files, settings and Slurm plugins, for `submit` and `doctor`."""

import os
import re
from collections.abc import Iterator, Sequence

from llmb_run.config.cluster.layers import merged_environment
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import ProblemWithFix, UserError, Warn
from llmb_run.contract.text import length_problem
from llmb_run.planning.job import Job, OutsideJob, native_jobs, outside_jobs
from llmb_run.recipes.declarations import needs_setup, setup_fingerprint
from llmb_run.recipes.launch.environment import (
    LAUNCHER_TYPES,
    launcher_type,
    recipe_environment,
    submits_itself,
)
from llmb_run.recipes.launch.profiling_tools import IMAGE_VARIABLE, recipe_images
from llmb_run.recipes.setup_record import load_record, record_path, update_marker
from llmb_run.schedulers import preflight
from llmb_run.schedulers.base import Scheduler
from llmb_run.schedulers.doctor.checks import DoctorCheck
from llmb_run.schedulers.slurm.doctor.plugins import pmix_check, pyxis_check


def problems_of(scheduler: Scheduler, jobs: Sequence[Job]) -> list[str]:
    """Return what these jobs lack, native or outside, as far as this machine can tell."""
    problems = preflight.problems(scheduler, native_jobs(jobs))
    for job in outside_jobs(jobs):
        try:
            check_recipe(scheduler.cluster, job, scheduler.warn)
        except UserError as error:
            problems += error.problems
    return list(dict.fromkeys(problems))


def check_recipe(cluster: Cluster, job: OutsideJob, warn: Warn) -> None:
    """Raise UserError for the first problem that would stop the recipe from starting."""
    recipe = job.recipe
    script = recipe.folder / recipe.script
    if launcher_type(job) not in LAUNCHER_TYPES:
        detail = f"{recipe.path}: run.launcher_type '{launcher_type(job)}' is unknown"
        raise UserError(ProblemWithFix(detail, f"Use {', '.join(LAUNCHER_TYPES)}."))
    _check_setup(cluster, job)
    if not script.is_file():
        fix = "Correct run.launch_script."
        if "setup" in recipe.data:
            fix = f"If a set-up task creates it, run {_installer(job)}. Otherwise {fix.lower()}"
        raise UserError(ProblemWithFix(f"{script} is missing", fix))
    _check_images(cluster, job)
    if submits_itself(job):
        if not os.access(script, os.X_OK):
            raise UserError(ProblemWithFix(f"{script} is not executable", "Run chmod +x on it."))
        _check_venv(cluster, job)
    elif job.nodes is None:
        fix = f"Set gpus_per_node in {cluster.path}."
        raise UserError(ProblemWithFix("The number of GPUs per node varies for this GPU type", fix))
    # Building the environment also detects missing tools, and variables that conflict with flags.
    env = recipe_environment(cluster, job, cluster.config.llmb_install, warn)
    for name, value in env.items():
        if problem := length_problem(name, value):
            raise UserError(f"The variable {name} for {recipe.key} {problem}.")


def _installer(job: OutsideJob) -> str:
    return f"`llmb-install express --workloads {job.recipe.key}`"


def _check_setup(cluster: Cluster, job: OutsideJob) -> None:
    config = cluster.config
    recipe = job.recipe
    if update_marker(config.llmb_install, recipe.key).exists():
        fix = f"Wait for llmb-install to finish. If none is running, run {_installer(job)}."
        raise UserError(ProblemWithFix(f"The set-up of {recipe.key} has not finished", fix))
    record = load_record(config.llmb_install, recipe.key)
    # With no record, it was set up by hand or by NVIDIA's installer.
    if record is None:
        return
    if record.finished is None:
        detail = f"The set-up of {recipe.key} has not finished"
    elif record.finished != setup_fingerprint(recipe, config.gpu_type):
        detail = f"The set-up for {config.gpu_type} in {recipe.path} has changed since installation"
    else:
        return
    path = record_path(config.llmb_install, recipe.key)
    fix = f"Run {_installer(job)}. If you have set it up by hand, delete {path}."
    raise UserError(ProblemWithFix(detail, fix))


def _check_images(cluster: Cluster, job: OutsideJob) -> None:
    env = merged_environment(cluster, job.recipe.key, job.env, os.environ)
    env |= {name.upper(): str(value) for name, value in job.overrides.items()}
    # The script may pull its own image, or the user may have chosen another.
    if env.get(IMAGE_VARIABLE) or not re.search(r"LLMB_INSTALL\W*/images/", job.recipe.script_text):
        return
    for image in recipe_images(cluster, job):
        if not image.is_file():
            fix = f"Run {_installer(job)}, or name another image in {IMAGE_VARIABLE}."
            raise UserError(ProblemWithFix(f"The image {image} is missing", fix))


def _check_venv(cluster: Cluster, job: OutsideJob) -> None:
    key = job.recipe.key
    settings = cluster.workload(key)
    if settings.venv_type and settings.venv_path and (settings.venv_path / "bin/python3").exists():
        return
    detail = (
        f"{key} needs workloads.config.{key}.venv_type, and a venv_path that contains bin/python3, "
        f"in {cluster.path}"
    )
    fix = f"Run {_installer(job)}." if needs_setup(job.recipe) else "Add them."
    raise UserError(ProblemWithFix(detail, fix))


def plugin_checks(cluster: Cluster, jobs: Sequence[OutsideJob]) -> Iterator[DoctorCheck]:
    """Check Pyxis and PMIx for the outside recipes that use them."""
    with_pyxis = set()
    with_pmix = set()
    for job in jobs:
        recipe = job.recipe
        scripts = "".join(_text_of_scripts(job))
        has_images = bool(recipe.images(cluster.config.gpu_type))
        if has_images or "--container-image" in scripts:
            with_pyxis.add(recipe.key)
        # A self-submitting recipe goes through NeMo-Run, whose srun asks for PMIx.
        if (has_images and submits_itself(job)) or re.search(r"--mpi[= ]+[\"']?pmix", scripts):
            with_pmix.add(recipe.key)
    if with_pyxis:
        yield pyxis_check(f"Install Pyxis and enroot for {', '.join(sorted(with_pyxis))}.")
    if with_pmix:
        yield pmix_check(f"Build Slurm --with-pmix for {', '.join(sorted(with_pmix))}.")


def _text_of_scripts(job: OutsideJob) -> Iterator[str]:
    """Yield the lines of the recipe's shell scripts, without their comments."""
    folder = job.recipe.folder
    for path in {folder / job.recipe.script, *folder.glob("*.sh")}:
        try:
            lines = path.read_text(errors="replace").splitlines(keepends=True)
        except OSError:
            continue  # the environment check reports a missing script
        yield from (line for line in lines if not line.lstrip().startswith("#"))
