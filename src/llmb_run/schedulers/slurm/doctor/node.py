"""The doctor's checks on a compute node: its files, its programs, its GPUs and the containers."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import SystemFailure
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers import commands
from llmb_run.schedulers.doctor.checks import FAIL, OK, WARN, DoctorCheck, check
from llmb_run.schedulers.doctor.container_trial import TRIAL_TIMEOUT_S, try_containers
from llmb_run.schedulers.gpus import Runner, check_against_config, find_gpus
from llmb_run.schedulers.scripts.runtime import job_python, needed_programs
from llmb_run.schedulers.slurm.client import cluster_flags
from llmb_run.schedulers.slurm.controller import Controller
from llmb_run.schedulers.slurm.doctor.trial_node import trial_node
from llmb_run.schedulers.slurm.nodes import must_boot

_CHECKS_S = 120
# Prints the node's name, then each argument that is neither a path nor a program there.
_PRINT_MISSING = (
    'hostname; for name; do test -e "$name" || command -v "$name" >/dev/null || echo "$name"; done'
)


def node_checks(
    cluster: Cluster, jobs: Sequence[NativeJob], in_containers: Sequence[NativeJob]
) -> Iterator[DoctorCheck]:
    """Check one node for the jobs, and start the containers of the jobs in `in_containers`."""
    try:
        # A new file distinguishes the shared install from a node-local folder with the same path.
        marker = tempfile.NamedTemporaryFile(dir=cluster.config.llmb_install, prefix=".doctor-")  # noqa: SIM115
    except OSError:
        return  # the install check has already reported this
    boot_s = 0
    if must_boot(cluster):
        boot_s = Controller.ask(cluster_flags(cluster)[0]).resume_timeout_s
        yield DoctorCheck(
            "nodes", OK, f"some are powered down; one may take {boot_s} s to boot now"
        )
    work_s = _CHECKS_S + (TRIAL_TIMEOUT_S if in_containers else 0)
    try:
        with marker, trial_node(cluster, jobs[0], work_s, boot_s) as env:

            def on_node(command: Sequence[str]) -> commands.CommandResult:
                return commands.run(["srun", *command], env, Path("/"))

            files = list(_files(cluster, jobs, on_node, marker.name))
            yield from files
            if cluster.config.hardware.is_gpu:
                yield _gpus(cluster, on_node)
            if files[0].status != FAIL:
                yield from try_containers(cluster, in_containers, env, step="srun")
    except SystemFailure as error:
        unchecked = "files and containers" if in_containers else "files"
        detail = f"could not check the {unchecked} on a node: {' '.join(str(error).split())}"
        fix = "Try again when a node is free. List any option that your site bans under slurm.omit."
        yield DoctorCheck("nodes", WARN, detail, fix)


def _files(
    cluster: Cluster, jobs: Sequence[NativeJob], on_node: Runner, marker: str
) -> Iterator[DoctorCheck]:
    on_host = {job.recipe.key for job in jobs if not cluster.container(job.recipe.key)}
    pythons = {job_python(cluster, key) for key in on_host}
    programs = needed_programs(cluster, jobs)
    paths = [marker, *sorted(python for python in pythons if Path(python).exists())]
    result = on_node(["bash", "-c", _PRINT_MISSING, "-", *paths, *programs])
    if not result.ok:
        raise SystemFailure(result.error)
    name, *missing = result.out.replace(marker, str(cluster.config.llmb_install)).splitlines()
    missing_paths = [path for path in missing if path not in programs]
    yield check(
        "nodes",
        not missing_paths,
        good=f"{name} sees the install",
        bad=f"{name} does not see {' or '.join(missing_paths)}",
        fix="Move it to a file system that the compute nodes share.",
    )
    for program, fix in programs.items():
        yield check(
            "programs",
            program not in missing,
            good=f"{name} has {program}",
            bad=f"{name} has no {program}",
            fix=fix,
        )


def _gpus(cluster: Cluster, on_node: Runner) -> DoctorCheck:
    found = find_gpus(on_node, [cluster.config.hardware.vendor])
    if found is None:
        detail = "the node's SMI tool showed no GPU, so the memory was not checked"
        return DoctorCheck("gpu memory", WARN, detail, "Check the driver and the GPU request.")
    return check_against_config(cluster.config, found)
