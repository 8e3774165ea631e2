"""The local scheduler, which runs each job under a supervisor on this machine."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from llmb_run.config.cluster.model import ClusterConfig
from llmb_run.contract.errors import ProblemWithFix
from llmb_run.contract.hardware import CPU, hardware_of
from llmb_run.contract.records.host import node_name
from llmb_run.planning.job import NativeJob
from llmb_run.runs.run import (
    Run,
    Status,
)
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.store import Store
from llmb_run.schedulers.base import NodePool, Refused, Scheduler
from llmb_run.schedulers.doctor.checks import FAIL, DoctorCheck, check, program_check
from llmb_run.schedulers.doctor.container_trial import jobs_in_containers, try_containers
from llmb_run.schedulers.gpus import check_against_config, find_gpus
from llmb_run.schedulers.installer import DeviceSettings, SchedulerSetup
from llmb_run.schedulers.local import supervised
from llmb_run.schedulers.local.supervised import LocalHandle
from llmb_run.schedulers.scripts.render import render_script
from llmb_run.schedulers.scripts.runtime import needed_programs


class LocalInstaller(SchedulerSetup):
    """Sets the vendor and the memory only if they differ from the hardware table."""

    def is_detected(self) -> bool:
        return True

    def propose_device(self, gpu_type: str | None) -> DeviceSettings:
        found = None if gpu_type == CPU else find_gpus()
        if found is None:
            return DeviceSettings(gpu_type or CPU)
        gpu_type = gpu_type or found.gpu_type
        listed = hardware_of(gpu_type)
        return DeviceSettings(
            gpu_type,
            gpus_per_node=found.count,
            gpu_vendor=None if found.vendor == listed.vendor else found.vendor,
            device_memory_gb=None if found.memory_gb == listed.memory_gb else found.memory_gb,
        )


class Local(Scheduler):
    """Starts a supervisor process for each job, which queues it and outlives the launcher."""

    script_name = "job.sh"
    installer = LocalInstaller
    # A poll only reads files.
    max_poll_interval_s = 0.5

    def render(self, job: NativeJob, run_dir: Path, code: Snapshot) -> str:
        return render_script("local/job.sh.j2", self.cluster, job, run_dir, code.dir)

    def handle(self, job: NativeJob, run_dir: Path) -> LocalHandle:
        return LocalHandle(job.allocation.time_limit_s, job.allocation.stop_grace_s)

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        handle = LocalHandle.of(run)
        if handle.time_limit_s is None:
            raise Refused("Its record was rebuilt, and lacks the time limit. Submit it again.")
        claimed = Store(self.cluster.config.llmb_install).private / "local_job_ids"
        job_id = str(supervised.claim_number(claimed))
        env = {**os.environ, **secrets}
        supervised.start(run, job_id, handle, self.script_name, env, supervised.queue_dir())

    def poll(self, runs: Sequence[Run]) -> list[Status]:
        return [supervised.status_of(run) for run in runs]

    def cancel(self, runs: Sequence[Run]) -> None:
        for run in runs:
            supervised.cancel(run)

    def doctor_checks(self, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
        cluster = self.cluster
        if cluster.config.hardware.is_gpu:
            yield from _gpu_checks(cluster.config)
            for program, fix in needed_programs(cluster, jobs).items():
                yield program_check("programs", program, fix)
        yield from try_containers(cluster, jobs_in_containers(cluster, jobs), os.environ)

    def job_problems(self, job: NativeJob) -> list[str]:
        problems: list[str] = []
        if job.uses_mpi and not shutil.which("mpirun"):
            fix = "Install Open MPI, or --set backend=auto."
            problems.append(ProblemWithFix("backend=mpi needs mpirun", fix))
        on_host = job.container is None
        if on_host and job.spec.uses_nsys and not shutil.which("nsys"):
            fix = "Install it, or set profiler to torch."
            problems.append(ProblemWithFix("nsys is not on the PATH", fix))
        return problems

    def node_pool(self, partition: str | None, reservation: str | None) -> NodePool:
        return NodePool(None, [node_name()])


def _gpu_checks(config: ClusterConfig) -> Iterator[DoctorCheck]:
    fix = "Install the driver, or correct gpu_type and gpus_per_node."
    if found := find_gpus():
        detail = f"{found.count} {found.gpu_type}"
        is_enough = found.count >= (config.gpus_per_node or 1)
        yield check("gpus", is_enough, good=detail, bad=detail, fix=fix)
        yield check_against_config(config, found)
    else:
        yield DoctorCheck("gpus", FAIL, "neither nvidia-smi nor amd-smi shows a GPU", fix)
