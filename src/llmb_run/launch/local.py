"""The embedded scheduler: jobs run on this machine, one at a time, in the order they came."""

import fcntl
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.files import Json
from llmb_run.contract.spec import STOP_FILE
from llmb_run.launch import supervisor
from llmb_run.launch.scheduler import Scheduler
from llmb_run.planning.job import Job
from llmb_run.runs import state
from llmb_run.runs.run import Run
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.state import Status
from llmb_run.runs.store import Store


class Local(Scheduler):
    script_name = "job.sh"

    def render(self, job: Job, run_dir: Path, code: Snapshot) -> str:
        from llmb_run.launch.script import render_script  # jinja2 is slow to import

        return render_script("local.sh.j2", self.cluster, job, run_dir, code.dir)

    def handle(self, job: Job, run_dir: Path) -> Json:
        assert job.native
        allocation = job.native.allocation
        return {"time_limit_s": allocation.time_limit_s, "stop_grace_s": allocation.stop_grace_s}

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        job_id, handle = self._next_id(), run.record.handle
        ticket = _queue_dir() / f"{time.time_ns()}-{os.getpid()}.ticket"
        # The job inherits the lock and holds it for as long as it lives, and no longer.
        with ticket.open("w") as held, run.log_of(job_id).open("ab") as log:
            fcntl.flock(held, fcntl.LOCK_EX)
            run.save(
                job_id=job_id, handle=handle | {"ticket": str(ticket), "host": socket.gethostname()}
            )
            arguments = [
                self.script_name,
                job_id,
                ticket,
                handle["time_limit_s"],
                handle["stop_grace_s"],
            ]
            # The supervisor forks and this parent of it ends at once, so nothing is left to reap.
            subprocess.run(
                [sys.executable, "-IS", supervisor.__file__, *map(str, arguments)],
                cwd=run.dir,
                env={**os.environ, **secrets},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[held.fileno()],
                start_new_session=True,
                check=False,
            )

    def poll(self, runs: Sequence[Run]) -> list[Status]:
        return [_status(run) for run in runs]

    def cancel(self, runs: Sequence[Run]) -> None:
        for run in runs:
            (run.dir / STOP_FILE).write_text("cancelled\n")
            (run.dir / supervisor.cancel_file(str(run.record.job_id))).touch()

    def _next_id(self) -> str:
        counter = Store(self.cluster.config.llmb_install).private / "local_job_ids"
        counter.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(len(list(counter.iterdir())) + 1):
            try:
                (counter / str(number)).touch(exist_ok=False)
            except FileExistsError:
                continue
            break
        return str(number)


SCHEDULER = Local


def _queue_dir() -> Path:
    """On the machine's own disk, where locks work, and common to all of this user's installs."""
    folder = Path(tempfile.gettempdir()) / f"llmb-run-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise SystemFailure(f"{folder} belongs to another user. Set TMPDIR to a folder of yours.")
    return folder


def _status(run: Run) -> Status:
    job_id, handle = run.record.job_id, run.record.handle
    if job_id is None:
        is_young = time.time() - run.record.submitted_at < 5
        return Status(state.SUBMITTING if is_young else state.NOT_SUBMITTED)
    # In this order: a job that ends in between has written its state before letting go.
    alive = supervisor.is_held(Path(handle["ticket"]))
    try:
        said = json.loads((run.dir / supervisor.state_file(job_id)).read_text())
    except (FileNotFoundError, ValueError):
        said = {"state": state.PENDING, "started_at": None, "ended_at": None}
    elapsed = said["started_at"] and round((said["ended_at"] or time.time()) - said["started_at"])
    if alive or said["state"] in state.ENDED:
        return Status(said["state"], job_id, elapsed)
    own = run.own_status()
    if own and own.state != state.RUNNING:
        return replace(own, job_id=job_id)
    if handle["host"] != socket.gethostname():
        return Status(state.UNKNOWN, job_id, reason=f"it was started on {handle['host']}")
    return Status(state.NODE_FAIL, job_id, reason="the machine restarted, or the job was killed")
