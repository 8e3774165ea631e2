"""The doctor's checks of this machine's GPUs, programs and containers."""

import os
from collections.abc import Iterator, Sequence

from llmb_run.config.cluster.model import Cluster, ClusterConfig
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers.doctor.checks import FAIL, DoctorCheck, check, program_check
from llmb_run.schedulers.doctor.container_trial import jobs_in_containers, try_containers
from llmb_run.schedulers.gpus import check_against_config, find_gpus
from llmb_run.schedulers.scripts.runtime import needed_programs


def checks(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
    """Check this machine's GPUs, and the programs and containers that the jobs need."""
    if cluster.config.hardware.is_gpu:
        yield from _gpus(cluster.config)
        for program, fix in needed_programs(cluster, jobs).items():
            yield program_check("programs", program, fix)
    yield from try_containers(cluster, jobs_in_containers(cluster, jobs), os.environ)


def _gpus(config: ClusterConfig) -> Iterator[DoctorCheck]:
    fix = "Install the driver, or correct gpu_type and gpus_per_node."
    if found := find_gpus():
        detail = f"{found.count} {found.gpu_type}"
        is_enough = found.count >= (config.gpus_per_node or 1)
        yield check("gpus", is_enough, good=detail, bad=detail, fix=fix)
        yield check_against_config(config, found)
    else:
        yield DoctorCheck("gpus", FAIL, "neither nvidia-smi nor amd-smi shows a GPU", fix)
