"""Finding what would make a job fail, before it waits in a queue."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import Cluster, find_config, read_cluster
from llmb_run.config.recipe import Size
from llmb_run.config.request import JobRequest
from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.hardware import CPU, HARDWARE
from llmb_run.contract.secrets import is_secret
from llmb_run.launch import preflight
from llmb_run.launch.kubeflow import TRAIN_JOBS, Kubeflow, kubectl
from llmb_run.launch.outside import OutsideJob
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import Job
from llmb_run.planning.planner import Planner
from llmb_run.site.checks import FAIL, OK, WARN, Check, check
from llmb_run.site.doctor_hub import hub_checks
from llmb_run.site.doctor_slurm import needed_programs, slurm_checks
from llmb_run.site.gpus import agreement, find_gpus

_ENOUGH_GB, _LEAST_GB = 50, 1


def examine(workloads: Sequence[str]) -> Iterator[Check]:
    warnings = list[str]()
    try:
        cluster = read_cluster(find_config(), warnings.append)
        catalog = Catalog(cluster, warnings.append)
        jobs, refusals = _smallest_jobs(cluster, catalog, workloads, warnings)
    except UserError as error:
        yield from (_failure("config", problem) for problem in error.problems)
        return
    yield Check("config", OK, str(cluster.path))
    yield from (_failure("config", text, WARN) for text in dict.fromkeys(warnings))
    yield from _settings(cluster)
    yield from (_failure("workloads", text) for text in dict.fromkeys(refusals))
    yield check(
        "workloads",
        jobs,
        f"{len(jobs)} size(s) are listed for {cluster.config.gpu_type}",
        f"none that is installed runs on {cluster.config.gpu_type}",
        "Correct gpu_type, or add some with `llmb-install`."
        if cluster.config.hardware.is_described or cluster.config.gpu_type == CPU
        else "Correct gpu_type, or describe the GPU with peak_tflops and device_memory_gb.",
    )
    yield from _disk(cluster.config.llmb_install)
    native = [job for job in jobs if job.native]
    by_scheduler = {"slurm": slurm_checks, "local": _local, "kubeflow": _kubeflow}
    yield from by_scheduler[cluster.config.scheduler](cluster, native)
    yield from _environments(cluster, jobs)
    yield from _containers(cluster, native)
    yield from hub_checks(cluster, native)


def _failure(name: str, message: str, status: str = FAIL) -> Check:
    """Our messages say what is wrong, and then what to do."""
    detail, _, fix = message.partition(". ")
    return Check(name, status, detail, fix or f"Correct it in the {name}.")


def _smallest_jobs(
    cluster: Cluster, catalog: Catalog, names: Sequence[str], warnings: list[str]
) -> tuple[list[Job], list[str]]:
    jobs, refusals = list[Job](), list[str]()
    targets = [catalog.resolve(name) for name in names] or [(r, None) for r in catalog.installed()]
    for recipe, size in targets:
        supported_scales = (
            catalog.scales_of_size(recipe, size) if size else catalog.discoverable(recipe)
        )
        for supported in {
            supported.size: supported
            for supported in reversed(supported_scales)
            if supported.scales
        }.values():
            entry = JobRequest(
                f"{recipe.key}_{supported.size}", [supported.dtype], supported.scales[:1]
            )
            try:
                jobs += Planner(cluster, catalog, Flags(), warnings.append).plan([entry])
            except UserError as error:
                # A size that is too large for this cluster is no fault of its set-up.
                (refusals if "Set gpus_per_node" in str(error) else warnings).extend(error.problems)
    return sorted(jobs, key=_demands), refusals


def _demands(job: Job) -> tuple[int, float]:
    size = job.recipe.metadata.sizes.get(job.model_size) or Size()
    return job.scale, size.host_memory_gb_per_rank


def _settings(cluster: Cluster) -> Iterator[Check]:
    config = cluster.config
    if config.gpu_type not in (CPU, *HARDWARE) and not config.peak_tflops:
        hint = suggest(config.gpu_type, HARDWARE)
        yield Check(
            "config",
            WARN,
            f"no peak is on record for {config.gpu_type}",
            f"Set peak_tflops to get an MFU.{hint}",
        )
    names = [
        *config.environment,
        *(n for key in config.workloads.config for n in cluster.workload(key).environment),
    ]
    if any(is_secret(name, config.secrets) for name in names):
        yield _private("config mode", cluster.path)


def _private(name: str, path: Path) -> Check:
    mode = path.stat().st_mode & 0o777
    bad = f"{path} holds a secret, and its mode is {mode:o}"
    return check(name, not mode & 0o077, f"{path} is private", bad, f"Run chmod 600 {path}")


def _disk(install: Path) -> Iterator[Check]:
    # The first job makes the folder if it is not there.
    nearest = next(path for path in (install, *install.parents) if os.path.exists(path))  # noqa: PTH110
    try:
        with tempfile.NamedTemporaryFile(dir=nearest, buffering=0) as trial:
            trial.write(b"llmb")
    except OSError as error:
        fix = "Set llmb_install to a folder that you can write to and that the nodes see."
        yield Check("install", FAIL, f"cannot write to {install}: {error.strerror}", fix)
        return
    good, bad = f"{install} is writable", f"{install} does not exist yet"
    yield check("install", nearest == install, good, bad, "Correct llmb_install, or make it.", WARN)
    free = shutil.disk_usage(nearest).free / 1e9
    text, fix = f"{free:,.1f} GB free in {nearest}", "Free some space: models take tens of GB."
    yield check("disk", free >= _ENOUGH_GB, text, text, fix, FAIL if free < _LEAST_GB else WARN)


def _local(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[Check]:
    config = cluster.config
    if not config.hardware.is_gpu:
        return
    found = find_gpus()
    seen = (
        f"{found.count} {found.gpu_type}" if found else "neither nvidia-smi nor amd-smi shows one"
    )
    is_enough = found and found.count >= (config.gpus_per_node or 1)
    fix = "Install the driver, or correct gpu_type and gpus_per_node."
    yield check("gpus", is_enough, seen, seen, fix)
    if found:
        yield agreement(config, found)
    for program, fix in needed_programs(cluster, jobs).items():
        path = shutil.which(program)
        yield check("programs", path, f"{path}", f"{program} is not on the PATH", fix)


def _kubeflow(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[Check]:
    settings = cluster.config.kubeflow
    try:
        Kubeflow(cluster, lambda message: None).preflight(jobs)
    except UserError as error:
        yield _failure("scheduler", str(error))
        return
    answer = kubectl(settings, {}, "get", TRAIN_JOBS)
    if not answer.ok:
        is_absent = "resource type" in answer.error
        fix = "Install Kubeflow Trainer v2." if is_absent else "Log in, and check kubeflow.context."
        yield Check("scheduler", FAIL, answer.error.splitlines()[-1], fix, system=not is_absent)
        return
    yield Check("scheduler", OK, "the API server answers, and knows TrainJobs")
    kinds = (TRAIN_JOBS, "trainingruntimes.trainer.kubeflow.org", "configmaps")
    denied = [
        kind for kind in kinds if not kubectl(settings, {}, "auth", "can-i", "create", kind).ok
    ]
    fix = "Ask for a role that may create and delete them in the namespace."
    yield check(
        "permissions",
        not denied,
        "you may create jobs",
        f"you may not create {', '.join(denied)}",
        fix,
    )
    named = {
        "namespace": settings.namespace,
        "secret": settings.secret,
        "pvc": settings.volume_claim,
    }
    for kind, name in named.items():
        if name:
            is_missing = (
                "NotFound" in kubectl(settings, {}, "get", kind, name, "--output=name").error
            )
            yield check(
                kind,
                not is_missing,
                name,
                f"there is no {kind} {name}",
                "Create it, or correct its name.",
            )


def _environments(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[Check]:
    problems = preflight.problems(cluster, jobs)
    for job in jobs:
        try:
            if job.native is None:
                OutsideJob(cluster, job, None, False, lambda message: None).check()
        except UserError as error:
            problems += error.problems
    yield from (_failure("environment", problem) for problem in dict.fromkeys(problems))
    if not problems and cluster.config.scheduler != "kubeflow":
        yield Check("environment", OK, "each workload has its Python and libraries, or an image")


def _containers(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[Check]:
    runtimes = {own.runtime for job in jobs if (own := cluster.container(job.recipe.key))}
    if "apptainer" in runtimes:
        fix = "Load its module before you submit, or correct container.runtime."
        found = shutil.which("apptainer")
        yield check("container", found, f"{found}", "apptainer is not on the PATH", fix)
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "enroot")
    folder = cluster.config.environment.get("ENROOT_CONFIG_PATH") or os.environ.get(
        "ENROOT_CONFIG_PATH"
    )
    files = {
        "pyxis": Path(folder or usual, ".credentials"),
        "apptainer": Path.home() / ".apptainer/docker-config.json",
    }
    yield from (
        _private("credentials", files[name]) for name in sorted(runtimes) if files[name].exists()
    )
