"""The doctor's container test: start each one as a job would, and import its libraries."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from llmb_run.config.cluster.hub import hf_home
from llmb_run.config.cluster.layers import known_secrets
from llmb_run.config.cluster.model import Cluster, Container
from llmb_run.contract import libraries
from llmb_run.contract.secrets.masking import scrubbed
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers import commands
from llmb_run.schedulers.doctor import container_probe
from llmb_run.schedulers.doctor.checks import FAIL, OK, WARN, DoctorCheck
from llmb_run.schedulers.scripts.render import render_script

# An image of tens of GB may have to be fetched and unpacked first.
TRIAL_TIMEOUT_S = 1200
_NAME = "image"
_MIN_PYTHON = [3, 10]
_ERROR_LINES_SHOWN = 6
# The script puts this before each warning about a cache that it cannot mount.
_MOUNT_MARK = "llmb-mount "
# srun, Pyxis and enroot print these lines on any failure, and they do not give the cause.
_BOILERPLATE = re.compile(
    r"spank|Exited with exit code|enroot log file|with error code|by another task|\[INFO\]"
    r"|importing docker image|Parallel unsquashfs|\d+ inodes|created \d+ "
)


def jobs_in_containers(
    cluster: Cluster, jobs: Sequence[NativeJob], has_pyxis: bool = False
) -> list[NativeJob]:
    """Return the jobs whose container runtime is installed. Other checks report a missing one."""
    is_installed = {"pyxis": has_pyxis, "apptainer": shutil.which("apptainer")}
    return [job for job in jobs if (container := job.container) and is_installed[container.runtime]]


def try_containers(
    cluster: Cluster, jobs: Sequence[NativeJob], env: Mapping[str, str], step: str = ""
) -> Iterator[DoctorCheck]:
    """Start each of the jobs' containers once. `step` is the command that reaches a node."""
    groups: dict[str, tuple[Container, list[NativeJob]]] = {}
    for job in jobs:
        container = job.container
        # A missing image file is reported by the environment check.
        if container and not container.is_missing:
            settings = repr((container, cluster.workload(job.recipe.key).environment))
            groups.setdefault(settings, (container, []))[1].append(job)
    for container, group in groups.values():
        try:
            result = _start(cluster, group, env, step)
        except OSError as error:
            detail = f"no container was started: {error.strerror} in {cluster.config.llmb_install}"
            yield DoctorCheck(_NAME, WARN, detail, "Create that folder, and make it writable.")
            return
        secrets = known_secrets(cluster)
        for found in _checks(cluster, container, group, result):
            yield replace(found, detail=scrubbed(found.detail, secrets))


def _start(
    cluster: Cluster, jobs: Sequence[NativeJob], env: Mapping[str, str], step: str
) -> commands.CommandResult:
    job = jobs[0]
    with tempfile.TemporaryDirectory(dir=cluster.config.llmb_install, prefix=".doctor-") as folder:
        hf_home(cluster).mkdir(parents=True, exist_ok=True)
        code_dir = Path(folder, "code")
        code_dir.mkdir()
        shutil.copy(libraries.__file__, code_dir)
        probe = shutil.copy(container_probe.__file__, code_dir)
        script = render_script(
            "scripts/container_trial.sh.j2",
            cluster,
            job,
            Path(folder),
            code_dir,
            step=step,
            mount_mark=_MOUNT_MARK,
            probe=[probe, *_workloads_by_module(jobs)],
        )
        secrets = {name: job.environment[name] for name in job.spec.secrets}
        return commands.run(
            ["bash", "-c", script], {**env, **secrets}, Path(folder), timeout_s=TRIAL_TIMEOUT_S
        )


def _workloads_by_module(jobs: Sequence[NativeJob]) -> dict[str, list[str]]:
    needs: dict[str, list[str]] = {}
    for job in jobs:
        # Every train.py reads its metadata with PyYAML.
        for module in [*job.recipe.schema.modules(job.spec), *([] if job.is_check else ["yaml"])]:
            if job.recipe.key not in needs.setdefault(module, []):
                needs[module].append(job.recipe.key)
    return needs


def _checks(
    cluster: Cluster,
    container: Container,
    jobs: Sequence[NativeJob],
    result: commands.CommandResult,
) -> Iterator[DoctorCheck]:
    image = container.image
    for line in result.out.splitlines():
        if line.startswith(_MOUNT_MARK):
            fix = "Name a folder that every node can create, with no space, comma or colon."
            yield DoctorCheck(_NAME, WARN, line.removeprefix(_MOUNT_MARK), fix)
    _, mark, answer = result.out.rpartition(container_probe.MARK)
    if not mark:
        yield _failure_to_start(image, result)
        return
    found = json.loads(answer.partition("\n")[0])
    needs = _workloads_by_module(jobs)
    problems = {}
    if found["python"] < _MIN_PYTHON:
        version = ".".join(map(str, found["python"]))
        problems[f"{container.python} of {image} is {version}, and jobs need 3.10"] = (
            "Set container.python, or use a newer image."
        )
    for module, error in found["errors"].items():
        workloads = ", ".join(needs[module])
        detail = f"{image} cannot import {module} for {workloads}: {' '.join(error.split())}"
        problems[detail] = "Install it in the image, or set container.python to one that has it."
    for sentence in found["outdated"]:
        problems[f"in {image}, {sentence.partition('. ')[0]}"] = "Use a newer image."
    if cluster.config.hardware.is_gpu and found["gpus"] == 0:
        problems[f"torch sees no GPU in {image}"] = (
            "Check the GPU request, that the image's torch is built for these GPUs, and that the "
            "runtime passes them in."
        )
    for detail, fix in problems.items():
        yield DoctorCheck(_NAME, FAIL, detail, fix)
    if not problems:
        yield DoctorCheck(_NAME, OK, f"{image} starts, and imports {', '.join(needs) or 'Python'}")


def _failure_to_start(image: str, result: commands.CommandResult) -> DoctorCheck:
    if result.code == commands.TIMED_OUT or "TIME LIMIT" in result.error:
        fix = "Fetch the image into a file once, and give its path as container.image."
        return DoctorCheck(
            _NAME, WARN, f"{image} timed out while starting, so it was not checked", fix
        )
    lines = [
        " ".join(line.rpartition("error: pyxis:")[2].split())
        for line in result.error.splitlines()
        if not _BOILERPLATE.search(line)
    ]
    errors = "; ".join([line for line in lines if line][-_ERROR_LINES_SHOWN:])
    return DoctorCheck(
        _NAME,
        FAIL,
        f"{image} could not run Python (exit status {result.code}): {errors}",
        "Check container.image, its registry's credentials, container.mounts and container.python.",
    )
