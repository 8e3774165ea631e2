"""The doctor's checks on a compute node: its files, its programs, its GPUs and the containers."""

import json
import math
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.slurm import flags, options_of
from llmb_run.config.placement import Options
from llmb_run.config.workload.metadata import Size
from llmb_run.contract.errors import SystemFailure
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers import commands
from llmb_run.schedulers.doctor.checks import FAIL, OK, WARN, DoctorCheck, check
from llmb_run.schedulers.doctor.container_trial import TRIAL_TIMEOUT_S, try_containers
from llmb_run.schedulers.gpus import Runner, check_against_config, find_gpus
from llmb_run.schedulers.scripts.runtime import job_python, needed_programs
from llmb_run.schedulers.slurm.client import cluster_flags, login_environment
from llmb_run.schedulers.slurm.controller import Controller
from llmb_run.schedulers.slurm.nodes import must_boot
from llmb_run.schedulers.slurm.options import gpu_request, sbatch_options

_CHECKS_S = 120
# Prints the node's name, then each argument that is neither a path nor a program there.
_PRINT_MISSING = (
    'hostname; for name; do test -e "$name" || command -v "$name" >/dev/null || echo "$name"; done'
)
_QUEUE_WAIT_S = 15
# Extra time for salloc besides the queue and a node's boot, such as for a slow prolog.
_MARGIN_S = 60
# Enough to unpack an image and import torch.
_MAX_MEMORY_GB = 8
# The job options that decide where it may run, or that a site may require.
_SITE_OPTIONS = """account partition qos reservation clusters constraint exclude comment wckey
    licenses mcs-label mem-per-cpu mem-per-gpu cpus-per-gpu""".split()  # noqa: SIM905
# This program exits, which frees the node, when the doctor closes the pipe or is killed.
_HOLD = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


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
    on_host = {job.recipe.key for job in jobs if not job.container}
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


@contextmanager
def trial_node(
    cluster: Cluster, job: NativeJob, work_s: int, boot_s: int
) -> Iterator[dict[str, str]]:
    """Allocate one device of a node on which the job could run, or raise SystemFailure.

    Yields the variables with which a plain srun starts a step on that node. `boot_s` is how long
    a node that is powered down may take to come up.
    """
    options = _options(cluster, job, work_s)
    if boot_s:
        options["wait-all-nodes"] = "1"  # otherwise salloc returns while the node is still booting
    options = cluster.slurm.without_omitted(options)
    command = ["salloc", *flags(options), sys.executable, "-Ic", _HOLD]
    wait_s = _QUEUE_WAIT_S + boot_s + _MARGIN_S
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:
            salloc = subprocess.Popen(
                command,
                env=login_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                # If it were killed with the doctor, nothing would release the node.
                start_new_session=True,
            )
        except FileNotFoundError:
            raise SystemFailure("salloc is not on the PATH") from None
        with salloc:
            env = None
            try:
                env = _environment_of(salloc, wait_s)
            finally:
                if env is None:
                    salloc.terminate()  # this withdraws the request
            if env is None:
                salloc.wait()
                errors.seek(0)
                raise SystemFailure(errors.read().strip() or f"timed out after {wait_s} s")
            yield env


def _environment_of(salloc: "subprocess.Popen[str]", wait_s: int) -> dict[str, str] | None:
    assert salloc.stdout is not None
    if not select.select([salloc.stdout], [], [], wait_s)[0]:
        return None
    # A site's plugin may print before the command does.
    return next((json.loads(line) for line in salloc.stdout if line.startswith('{"')), None)


def _options(cluster: Cluster, job: NativeJob, work_s: int) -> Options:
    job_options = sbatch_options(cluster, job, Path("/"))
    site_options = options_of(os.environ) | job_options
    options: Options = {
        "immediate": str(_QUEUE_WAIT_S),
        "job-name": "llmb-doctor",
        "nodes": "1",
        "ntasks": "1",
        # The job's own limit is known to fit the partition's.
        "time": str(math.ceil(min(work_s, job.allocation.time_limit_s) / 60)),
        **gpu_request(cluster, 1, 1),
        **{name: site_options[name] for name in _SITE_OPTIONS if name in site_options},
    }
    if "mem" in job_options:
        options.pop("mem-per-cpu", None)
        options.pop("mem-per-gpu", None)
        size = job.recipe.metadata.sizes.get(job.model_size) or Size()
        options["mem"] = f"{min(math.ceil(size.host_memory_gb_per_rank), _MAX_MEMORY_GB)}G"
    return options
