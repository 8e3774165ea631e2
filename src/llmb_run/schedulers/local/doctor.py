"""The doctor's checks of this machine's GPUs, programs and containers."""

import os
import shutil
from collections.abc import Iterator, Sequence

from llmb_run.config.cluster.model import Cluster
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers.doctor.checks import FAIL, DoctorCheck, check
from llmb_run.schedulers.doctor.container_trial import jobs_under, try_containers
from llmb_run.schedulers.gpus import check_against_config, find_gpus
from llmb_run.schedulers.scripts.runtime import needed_programs


def checks(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
    """Check this machine's GPUs, and the programs and containers that the jobs need."""
    yield from _gpus_and_programs(cluster, jobs)
    # Other checks report a runtime that is missing, or that does not work here.
    if shutil.which("apptainer"):
        yield from try_containers(cluster, jobs_under(cluster, jobs, ["apptainer"]), os.environ)


def _gpus_and_programs(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
    config = cluster.config
    if not config.hardware.is_gpu:
        return
    fix = "Install the driver, or correct gpu_type and gpus_per_node."
    if found := find_gpus():
        detail = f"{found.count} {found.gpu_type}"
        is_enough = found.count >= (config.gpus_per_node or 1)
        yield check("gpus", is_enough, good=detail, bad=detail, fix=fix)
        yield check_against_config(config, found)
    else:
        yield DoctorCheck("gpus", FAIL, "neither nvidia-smi nor amd-smi shows one", fix)
    for program, fix in needed_programs(cluster, jobs).items():
        path = shutil.which(program)
        yield check(
            "programs",
            path is not None,
            good=str(path),
            bad=f"{program} is not on the PATH",
            fix=fix,
        )
