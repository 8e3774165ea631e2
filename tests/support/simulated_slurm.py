"""Slurm in memory, on a clock that never waits. Its answers and errors are those of Slurm 22.05.

It takes the place of `launch.commands.run`, so all of our own code runs. tests/jobs holds the same
promises against a real Slurm.
"""

import contextlib
import os
import re
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.summary import write_result
from llmb_run.schedulers.commands import CommandResult
from support.recipes import record_exit

OWNER, COLLEAGUE = 1000, 1001
_DOWN = CommandResult(1, "", "error: Unable to contact slurm controller (connect failure)")
_TIMED_OUT = CommandResult(1, "", "sbatch: error: Socket timed out on send/recv operation")
_LIMIT = CommandResult(1, "", "sbatch: error: AssocMaxSubmitJobLimit")
_REFUSED = CommandResult(1, "", "sbatch: error: Invalid partition name specified")
# The faults that one call of sbatch can have.
FAULTS = (
    "limit",
    "refusal",
    "no_contact",
    "timeout_lost",
    "timeout_taken",
    "timeout_taken_then_down",
    "timeout_lost_then_down",
    "ctrl_c",
    "ctrl_c_with_no_contact",
    "ctrl_c_twice_lost",
    "ctrl_c_twice_taken",
    "kill_lost",
    "kill_taken",
)


class Killed(BaseException):
    """The launcher was killed with SIGKILL."""


@dataclass
class Job:
    id: str
    name: str
    workdir: Path
    # Where its log goes. An outside recipe's jobs all work in the recipe's folder.
    run_dir: Path
    script: str
    env: dict
    uid: int
    submitted_at: int
    state: str = "PENDING"
    is_purged: bool = False

    @property
    def is_native(self):
        return "#SBATCH" in self.script

    @property
    def is_live(self):
        return self.state in ("PENDING", "RUNNING", "COMPLETING")


class SimulatedSlurm:
    """`faults` lists the faults of the next calls of sbatch; None lets one pass."""

    def __init__(self, accounting=True, private=False, renames=False):
        self.accounting, self.private, self.renames = accounting, private, renames
        self.jobs, self.faults = [], []
        self.uid, self.is_elsewhere, self.is_down, self.is_blind = OWNER, False, False, False
        self.skew_s = 0
        self._slept_s = 0.0
        self._real_time, self._real_monotonic = time.time, time.monotonic

    @contextlib.contextmanager
    def installed(self):
        with (
            mock.patch("llmb_run.schedulers.commands.run", self.run),
            mock.patch("os.getuid", lambda: self.uid),
            mock.patch("time.sleep", self.sleep),
            mock.patch("time.time", self.now),
            mock.patch("time.monotonic", lambda: self._real_monotonic() + self._slept_s),
        ):
            yield self

    def now(self):
        return self._real_time() + self._slept_s

    def sleep(self, seconds):
        self._slept_s += seconds

    def live(self):
        return [job for job in self.jobs if job.is_live]

    def start(self, job):
        """As the job's script would, which fails at once if its directory is gone."""
        if not job.run_dir.exists():
            job.state = "FAILED"
            return
        job.state = "RUNNING"
        (job.run_dir / f"slurm-{job.id}.out").touch()
        if job.is_native:
            (job.run_dir / "result.json").unlink(missing_ok=True)
            record_exit(job.run_dir, job.id, None, elapsed_s=1)

    def end(self, job, state):
        if job.state == "PENDING" and state != "CANCELLED":
            self.start(job)
        has_run = job.state == "RUNNING" and job.run_dir.exists()
        job.state = state if has_run or state == "CANCELLED" else "FAILED"
        if not has_run or not job.is_native:
            return
        if state == "COMPLETED":
            log = EventWriter(job.run_dir)
            ranks = [{"rank": 0, "host": "n1", "device": "cpu"}]
            log.append("start", ranks=ranks, first_step=1, max_steps=1, planned_world_size=1)
            log.append("step", step=1, loss=1.0, step_time_s=1.0, tokens=10, timed=True)
            log.append("end", status="completed")
            write_result(job.run_dir)
        if state != "NODE_FAIL":
            record_exit(job.run_dir, job.id, int(state != "COMPLETED"), elapsed_s=1)

    def purge(self):
        """As after MinJobAge."""
        for job in self.jobs:
            job.is_purged = not job.is_live

    def run(self, command, env=None, cwd=None, stdin="", timeout_s=None):
        program, *words = command
        flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
        if program == "sbatch":
            return self._sbatch(Path(words[-1]).read_text(), cwd, env, words)
        if program == "sacct":
            if not self.accounting:
                return CommandResult(1, "", "Slurm accounting storage is disabled")
            return self._listed(self._visible(), flags, lambda job: job.state)
        if self.is_down:
            return _DOWN
        if program == "squeue":
            queued = [job for job in self._visible() if not job.is_purged]
            return self._listed(queued, flags, lambda job: f"{job.state} None")
        if program == "scancel":
            for job in self.live():
                if job.id in words:
                    assert not self.is_elsewhere, "it would cancel another cluster's job"
                    self.end(job, "CANCELLED")
            return CommandResult(0, "", "")
        if words == ["show", "config"]:
            config = {
                "ClusterName": "test",
                "PrivateData": "jobs,usage" if self.private else "none",
                "SlurmctldHost[0]": "other" if self.is_elsewhere else "head",
                "SlurmctldPort": 6817,
            }
            return CommandResult(0, "".join(f"{k:23} = {v}\n" for k, v in config.items()), "")
        assert program == "scontrol", command
        return CommandResult(0, "", "")

    def _sbatch(self, script, cwd, env, words):
        fault = (self.faults.pop(0) if self.faults else None) or "taken"
        if self.is_down:
            return _DOWN
        if fault.startswith("ctrl_c"):
            signal.raise_signal(signal.SIGINT)
        if "taken" in fault or fault == "ctrl_c":
            assert not self.is_elsewhere, "it would run on two clusters"
            named = re.search(r"^#SBATCH --job-name=(.*)", script, re.M)
            name = named[1] if named else words[words.index("-J") + 1]
            name = f"site-{name}" if self.renames else name
            submitted_at = int(self.now() + self.skew_s)
            job_id = str(2000 + len(self.jobs))
            outputs = [word.partition("=")[2] for word in words if word.startswith("--output=")]
            run_dir = Path(outputs[0]).parent if outputs else cwd
            self.jobs.append(Job(job_id, name, cwd, run_dir, script, env, self.uid, submitted_at))
        if fault.startswith("ctrl_c_twice"):
            signal.raise_signal(signal.SIGINT)
        if fault.startswith("kill"):
            raise Killed
        self.is_down = fault.endswith("then_down")
        if fault.startswith("timeout"):
            self.sleep(10)
            return _TIMED_OUT
        if fault.endswith("no_contact"):
            return _DOWN
        errors = {"limit": _LIMIT, "refusal": _REFUSED}
        return errors.get(fault) or CommandResult(0, f"{self.jobs[-1].id}\n", "")

    def _visible(self):
        if self.is_elsewhere or self.is_blind:
            return []
        return [job for job in self.jobs if job.uid == self.uid or not self.private]

    def _listed(self, jobs, flags, state_of):
        if "jobs" in flags:
            jobs = [job for job in jobs if job.id in flags["jobs"].split(",")]
        if "user" in flags:
            jobs = [job for job in jobs if str(job.uid) in flags["user"].split(",")]
        if "name" in flags:
            jobs = [job for job in jobs if job.name in flags["name"].split(",")]
        rows = (
            f"{job.id}|{state_of(job)}|0:01|{job.submitted_at}|{job.name}|{job.workdir}\n"
            for job in jobs
        )
        return CommandResult(0, "".join(rows), "")


def files_in(folder):
    """Each file's content and each link's target, to see whether anything has been written."""
    return {
        path: os.readlink(path) if path.is_symlink() else path.read_bytes()  # noqa: PTH115
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }
