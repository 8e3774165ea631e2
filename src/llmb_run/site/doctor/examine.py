"""Finding what would make a job fail, before it waits in a queue."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.model import Cluster, find_config, read_cluster
from llmb_run.config.request import JobRequest
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.metadata import Size
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, ignore, suggest
from llmb_run.contract.hardware import CPU, HARDWARE
from llmb_run.contract.secrets.masking import holds_secret
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import Job, NativeJob, native_jobs, outside_jobs
from llmb_run.planning.planner import Planner
from llmb_run.recipes.launch.checks import plugin_checks, problems_of
from llmb_run.schedulers.base import Scheduler, configured_scheduler
from llmb_run.schedulers.doctor.checks import FAIL, OK, WARN, DoctorCheck, check, problem_check
from llmb_run.schedulers.preflight import WORKLOAD_FOR_ACCEPT, MissingLibrary
from llmb_run.site.doctor.hub import hub_checks
from llmb_run.site.doctor.sharing import sharing_checks
from llmb_run.site.link import foreign_link

_WARN_BELOW_GB = 50
_FAIL_BELOW_GB = 1
_CONFIG_FIX = "Correct it in the config."


@dataclass
class _TrialPlan:
    """The smallest job of each size, and the warnings and errors from planning them."""

    jobs: list[Job] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    # The keys of the workloads that the user has asked for, and of the other installed ones.
    chosen: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def examine(workloads: Sequence[str]) -> Iterator[DoctorCheck]:
    """Check the install for the named workloads, or for `accept` and those in the config."""
    trial = _TrialPlan()
    try:
        cluster = read_cluster(find_config(), trial.warnings.append)
        _plan_smallest_jobs(cluster, workloads, trial)
    except UserError as error:
        for problem in error.problems:
            yield problem_check("config", problem, _CONFIG_FIX)
        return
    yield DoctorCheck("config", OK, str(cluster.path))
    for warning in dict.fromkeys(trial.warnings):
        yield problem_check("config", warning, _CONFIG_FIX, WARN)
    yield from _settings(cluster)
    for failure in dict.fromkeys(trial.failures):
        yield problem_check("workloads", failure, _CONFIG_FIX)
    yield _workloads(cluster, trial)
    yield from _disk(cluster.config.llmb_install)
    yield from sharing_checks(cluster)
    if link := foreign_link(cluster.config.llmb_install):
        detail = f"{link} points to another llmb-run, {link.readlink()}"
        yield DoctorCheck("link", WARN, detail, "Run `llmb-install` to point it to this one.")

    scheduler = configured_scheduler(cluster, ignore)
    native = native_jobs(trial.jobs)
    yield from scheduler.doctor_checks(native)
    yield from plugin_checks(cluster, outside_jobs(trial.jobs))
    yield from _environments(scheduler, trial)
    yield from _containers(cluster, native)
    yield from hub_checks(cluster, native, are_named=bool(workloads))


def _plan_smallest_jobs(cluster: Cluster, names: Sequence[str], trial: _TrialPlan) -> None:
    catalog = Catalog(cluster, trial.warnings.append)
    planner = Planner(cluster, catalog, Flags(), trial.warnings.append)
    targets = [catalog.resolve(name) for name in names]
    trial.chosen = [recipe.key for recipe, _ in targets]
    if not names:
        installed = catalog.installed()
        trial.chosen = _chosen_in_config(cluster, catalog, installed)
        checked = {*trial.chosen, WORKLOAD_FOR_ACCEPT}
        targets = [(recipe, None) for recipe in installed if recipe.key in checked]
        trial.unchecked = [recipe.key for recipe in installed if recipe.key not in checked]
    for recipe, request in _smallest_requests(catalog, targets, bool(names)):
        try:
            if recipe.native:
                # The planner would report this too, but as a problem of one job.
                node_size.for_native_jobs(cluster)
            trial.jobs += planner.plan([request])
        except node_size.UnknownNodeSize as error:
            trial.failures += error.problems
        except UserError as error:
            # A model that is too large for this cluster is not a set-up problem.
            trial.warnings += error.problems
    trial.jobs.sort(key=_demand)


def _chosen_in_config(cluster: Cluster, catalog: Catalog, installed: Sequence[Recipe]) -> list[str]:
    """Return the workloads that the config singles out.

    A new install lists every bundled workload, which says nothing of what its user wants.
    """
    left_out = [
        recipe
        for key, recipe in catalog.recipes.items()
        if recipe.bundled and key not in catalog.installed_keys
    ]
    is_a_choice = any(map(catalog.supported_scales, left_out))
    return [
        recipe.key
        for recipe in installed
        if is_a_choice or not recipe.bundled or recipe.key in cluster.config.workloads.config
    ]


def _smallest_requests(
    catalog: Catalog, targets: Sequence[tuple[Recipe, str | None]], are_named: bool
) -> Iterator[tuple[Recipe, JobRequest]]:
    """Yield a request for each size, in its first dtype and at its first scale."""
    usual = catalog.when_named if are_named else catalog.discoverable
    for recipe, size in targets:
        listed = catalog.scales_of_size(recipe, size) if size else usual(recipe)
        seen = set()
        for supported in listed:
            if supported.scales and supported.size not in seen:
                seen.add(supported.size)
                target = f"{recipe.key}_{supported.size}"
                yield recipe, JobRequest(target, [supported.dtype], supported.scales[:1])


def _demand(job: Job) -> tuple[int, float]:
    size = job.recipe.metadata.sizes.get(job.model_size) or Size()
    return job.scale, size.host_memory_gb_per_rank


def _settings(cluster: Cluster) -> Iterator[DoctorCheck]:
    config = cluster.config
    if config.gpu_type not in (CPU, *HARDWARE) and not config.peak_tflops:
        fix = f"Set peak_tflops so that MFU can be reported.{suggest(config.gpu_type, HARDWARE)}"
        yield DoctorCheck("config", WARN, f"peak TFLOPS are unknown for {config.gpu_type}", fix)
    variables = list(config.environment.items())
    for key in config.workloads.config:
        variables += cluster.workload(key).environment.items()
    if any(holds_secret(name, value, config.secrets) for name, value in variables):
        yield _secret_in_config(cluster.path)


def _secret_in_config(path: Path) -> DoctorCheck:
    folder_mode = path.parent.stat().st_mode
    if folder_mode & stat.S_ISGID and folder_mode & stat.S_IWGRP:
        # Making it private would lock the other users out.
        fix = "Remove it, list its name under `secrets`, and have each user export their own."
        return DoctorCheck(
            "config mode", FAIL, f"{path} contains a secret, and its folder is shared", fix
        )
    return _private_file("config mode", path)


def _workloads(cluster: Cluster, trial: _TrialPlan) -> DoctorCheck:
    config = cluster.config
    good = f"{len(trial.jobs)} size(s) are listed for {config.gpu_type}"
    if trial.unchecked:
        good = (
            f"checking {', '.join(['accept', *trial.chosen])}; `doctor -w KEY` checks any of the "
            f"other {len(trial.unchecked)}"
        )
    if config.hardware.is_described or config.gpu_type == CPU:
        fix = "Correct gpu_type, or add workloads with `llmb-install`."
    else:
        fix = "Correct gpu_type, or describe the GPU with peak_tflops and device_memory_gb."
    return check(
        "workloads",
        bool(trial.jobs),
        good=good,
        bad=f"no installed workload runs on {config.gpu_type}",
        fix=fix,
    )


def _private_file(name: str, path: Path) -> DoctorCheck:
    mode = path.stat().st_mode & 0o777
    return check(
        name,
        mode & 0o077 == 0,
        good=f"{path} is private",
        bad=f"{path} contains a secret, and its mode is {mode:o}",
        fix=f"Run chmod 600 {path}",
    )


def _disk(install: Path) -> Iterator[DoctorCheck]:
    # The first job creates the folder if it is missing. Path.exists may raise PermissionError.
    nearest = next(path for path in (install, *install.parents) if os.path.exists(path))  # noqa: PTH110
    try:
        with tempfile.NamedTemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"llmb")
    except OSError as error:
        fix = "Set llmb_install to a folder that you can write to and the nodes can see."
        yield DoctorCheck("install", FAIL, f"cannot write to {install}: {error.strerror}", fix)
        return
    yield check(
        "install",
        nearest == install,
        good=f"{install} is writable",
        bad=f"{install} does not exist yet",
        fix="Correct llmb_install, or create the folder.",
        severity=WARN,
    )
    free_gb = shutil.disk_usage(nearest).free / 1e9
    detail = f"{free_gb:,.1f} GB free in {nearest}"
    yield check(
        "disk",
        free_gb >= _WARN_BELOW_GB,
        good=detail,
        bad=detail,
        fix="Free some space: models take tens of GB.",
        severity=FAIL if free_gb < _FAIL_BELOW_GB else WARN,
    )


def _environments(scheduler: Scheduler, trial: _TrialPlan) -> Iterator[DoctorCheck]:
    problems = problems_of(scheduler, trial.jobs)
    of_chosen = problems
    if any(job.recipe.key not in trial.chosen for job in trial.jobs):
        chosen = [job for job in trial.jobs if job.recipe.key in trial.chosen]
        of_chosen = problems_of(scheduler, chosen)
    for problem in problems:
        if isinstance(problem, MissingLibrary) and problem not in of_chosen:
            # An install with no libraries is sound: it can run outside recipes, and read results.
            detail = f"`accept` cannot run yet: {problem.detail}"
            yield DoctorCheck("environment", WARN, detail, problem.fix)
        else:
            yield problem_check("environment", problem, "Correct it in the workload's environment.")
    # Without a shared file system, the nodes' environments could not be checked.
    if not problems and scheduler.cluster.config.traits.shared_filesystem:
        yield DoctorCheck(
            "environment", OK, "each workload has its Python and libraries, or an image"
        )


def _containers(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
    containers = [job.container for job in jobs]
    runtimes = {container.runtime for container in containers if container}
    if "apptainer" in runtimes:
        apptainer = shutil.which("apptainer")
        yield check(
            "container",
            apptainer is not None,
            good=str(apptainer),
            bad="apptainer is not on the PATH",
            fix="Load its module before you submit, or correct container.runtime.",
        )
    credentials = {
        "pyxis": _enroot_config_dir(cluster) / ".credentials",
        "apptainer": Path.home() / ".apptainer/docker-config.json",
    }
    for runtime in sorted(runtimes):
        if credentials[runtime].exists():
            yield _private_file("credentials", credentials[runtime])


def _enroot_config_dir(cluster: Cluster) -> Path:
    variable = "ENROOT_CONFIG_PATH"
    if folder := cluster.config.environment.get(variable) or os.environ.get(variable):
        return Path(folder)
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "enroot")
