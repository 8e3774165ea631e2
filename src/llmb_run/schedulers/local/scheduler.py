"""The local scheduler, which reads its jobs' states from their supervisors' files."""

import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmb_run.config.cluster.model import ClusterConfig
from llmb_run.contract.errors import ProblemWithFix, SystemFailure
from llmb_run.contract.hardware import CPU, hardware_of
from llmb_run.contract.records.host import node_name
from llmb_run.contract.records.spec import STOP_FILE
from llmb_run.planning.job import NativeJob
from llmb_run.runs.logs.reading import could_not_record_end
from llmb_run.runs.run import (
    FAILED,
    NODE_FAIL,
    NOT_SUBMITTED,
    PENDING,
    RUNNING,
    UNKNOWN,
    Run,
    Status,
)
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.store import Store
from llmb_run.schedulers.base import Handle, NodePool, Refused, Scheduler
from llmb_run.schedulers.doctor.checks import FAIL, DoctorCheck, check, program_check
from llmb_run.schedulers.doctor.container_trial import jobs_in_containers, try_containers
from llmb_run.schedulers.gpus import check_against_config, find_gpus
from llmb_run.schedulers.installer import DeviceSettings, SchedulerSetup
from llmb_run.schedulers.local import supervisor
from llmb_run.schedulers.scripts.render import render_script
from llmb_run.schedulers.scripts.runtime import needed_programs

# How long a supervisor may go without touching its state file.
_MAX_SILENCE_S = 15


@dataclass(frozen=True)
class LocalHandle(Handle):
    """The limits that a job's supervisor enforces, and where to check that it is alive."""

    time_limit_s: int | None = None
    stop_grace_s: int | None = None
    # The job's place in the queue: a file on `host` that it keeps locked.
    ticket: str | None = None
    host: str | None = None


def _status_of(run: Run) -> Status:
    """Read a job's state from its supervisor's files and its lock."""
    job_id = run.record.job_id
    if job_id is None:
        return Status(NOT_SUBMITTED)
    handle = LocalHandle.of(run)
    # The lock is tested first: a job that ends in between writes its state before it unlocks.
    is_held, doubt = _check_ticket(handle)
    supervised = _supervisor_status(run, job_id)
    if supervised.ended or is_held or (is_held is None and _has_heartbeat(run, job_id)):
        return supervised
    reported = run.script_status()
    if reported and reported.state != RUNNING:
        return replace(reported, job_id=job_id)
    if not doubt and could_not_record_end(run):
        return Status(FAILED, job_id, reason="its disk was too full to record its end")
    if doubt:
        return Status(UNKNOWN, job_id, reason=doubt, doubt=doubt)
    return Status(NODE_FAIL, job_id, reason="the machine restarted, or the job was killed")


def _check_ticket(handle: LocalHandle) -> tuple[bool | None, str | None]:
    """Return whether the ticket is locked (None if unreadable), and any reason for doubt."""
    if handle.host is None or handle.ticket is None:
        return None, "its record was rebuilt, and does not name the machine"
    if handle.host != socket.gethostname():
        return None, f"it was started on {handle.host}"
    ticket = Path(handle.ticket)
    try:
        ticket.stat()
        return supervisor.is_held(ticket), None
    except FileNotFoundError:
        return None, None  # the machine has restarted, or this login has another /tmp
    except PermissionError:
        return None, "another user started it, and it has no recent heartbeat"


def _has_heartbeat(run: Run, job_id: str) -> bool:
    try:
        last_beat = (run.dir / supervisor.state_file(job_id)).stat().st_mtime
    except FileNotFoundError:
        last_beat = run.record.submitted_at
    return time.time() - last_beat < _MAX_SILENCE_S


def _supervisor_status(run: Run, job_id: str) -> Status:
    try:
        stored = json.loads((run.dir / supervisor.state_file(job_id)).read_text())
        if stored["started_at"] is None:
            return Status(str(stored["state"]), job_id)
        until = stored["ended_at"] or time.time()
        return Status(str(stored["state"]), job_id, round(until - stored["started_at"]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return Status(PENDING, job_id)  # the caller falls back on the lock and exit.json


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
        job_id = self._next_id()
        ticket = _queue_dir() / f"{time.time_ns()}-{os.getpid()}.ticket"
        # The job inherits the lock and holds it until it exits.
        with ticket.open("w") as locked, run.log_of(job_id).open("ab") as log:
            fcntl.flock(locked, fcntl.LOCK_EX)
            handle = replace(handle, ticket=str(ticket), host=socket.gethostname())
            run.save(job_id=job_id, handle=handle.to_json())
            arguments = [self.script_name, job_id, ticket, handle.time_limit_s, handle.stop_grace_s]
            # The supervisor forks and its parent ends at once, so nothing is left to reap.
            subprocess.run(
                [sys.executable, "-IS", supervisor.__file__, *map(str, arguments)],
                cwd=run.dir,
                env={**os.environ, **secrets},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[locked.fileno()],
                start_new_session=True,
                check=False,
            )

    def poll(self, runs: Sequence[Run]) -> list[Status]:
        return [_status_of(run) for run in runs]

    def cancel(self, runs: Sequence[Run]) -> None:
        for run in runs:
            # Write the cancel file first, so that the supervisor knows why the job stopped.
            (run.dir / supervisor.cancel_file(str(run.record.job_id))).touch()
            (run.dir / STOP_FILE).write_text("cancelled\n")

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
        on_host = self.cluster.container(job.recipe.key) is None
        if on_host and job.spec.uses_nsys and not shutil.which("nsys"):
            fix = "Install it, or set profiler to torch."
            problems.append(ProblemWithFix("nsys is not on the PATH", fix))
        return problems

    def node_pool(self, partition: str | None, reservation: str | None) -> NodePool:
        return NodePool(None, [node_name()])

    def _next_id(self) -> str:
        """Claim the next job id, by creating a file that only one launcher can create."""
        claimed = Store(self.cluster.config.llmb_install).private / "local_job_ids"
        claimed.mkdir(parents=True, exist_ok=True)
        number = len(list(claimed.iterdir())) + 1
        while True:
            try:
                (claimed / str(number)).touch(exist_ok=False)
                return str(number)
            except FileExistsError:
                number += 1


def _queue_dir() -> Path:
    """Return the queue folder that all of this user's installs share, on a disk with locks."""
    folder = Path(tempfile.gettempdir()) / f"llmb-run-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise SystemFailure(f"{folder} belongs to another user. Set TMPDIR to a folder of yours.")
    return folder


def _gpu_checks(config: ClusterConfig) -> Iterator[DoctorCheck]:
    fix = "Install the driver, or correct gpu_type and gpus_per_node."
    if found := find_gpus():
        detail = f"{found.count} {found.gpu_type}"
        is_enough = found.count >= (config.gpus_per_node or 1)
        yield check("gpus", is_enough, good=detail, bad=detail, fix=fix)
        yield check_against_config(config, found)
    else:
        yield DoctorCheck("gpus", FAIL, "neither nvidia-smi nor amd-smi shows a GPU", fix)
