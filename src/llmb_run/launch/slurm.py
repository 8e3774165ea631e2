"""The Slurm scheduler."""

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from llmb_run.config.resources import clock, seconds
from llmb_run.config.slurm import option_of
from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.files import Json
from llmb_run.launch import commands, slurm_state
from llmb_run.launch.quoting import directive
from llmb_run.launch.sbatch_options import sbatch_options
from llmb_run.launch.scheduler import Halted, InDoubt, Refused, Scheduler
from llmb_run.planning.job import Job
from llmb_run.runs.run import Run
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.state import RUNNING, Status

_BACKOFF_S = (1, 4, 10)
_LOOKS_AFTER_TIMEOUT = 6
# The request may have arrived although no answer did.
_UNANSWERED = re.compile(
    r"timed out|Zero Bytes|Unexpected (message|missing socket)|(send|receive|shutdown) failure"
    r"|Connection (reset|abort)|Broken pipe|Transport endpoint|Interrupted system call"
    r"|Insane message|Header lengths|No route to host|Network (is|dropped)",
    re.I,
)
_PASSING = re.compile(
    r"Unable to contact|connection (failure|refused)|temporarily un|try again|standby mode", re.I
)
_SUBMIT_LIMIT = re.compile(r"MaxSubmit|GrpSubmit", re.I)
_ADVICE = (
    "Check the account, partition and GPU request in cluster_config.yaml; `llmb-run doctor` tests "
    "them."
)


class Slurm(Scheduler):
    script_name = "job.sbatch"

    def render(self, job: Job, run_dir: Path, code: Snapshot) -> str:
        from llmb_run.launch.script import render_script  # jinja2 is slow to import

        options = sbatch_options(self.cluster, job, run_dir)
        directives = [directive(name, value) for name, value in options.items()]
        return render_script(
            "slurm.sh.j2", self.cluster, job, run_dir, code.dir, directives=directives
        )

    def handle(self, job: Job, run_dir: Path) -> Json:
        assert job.native
        options = sbatch_options(self.cluster, job, run_dir)
        return {
            "workdir": str(run_dir),
            "name": options["job-name"],
            "options": list(options),
            "stop_grace_s": job.native.allocation.stop_grace_s,
        }

    def preflight(self, jobs: Sequence[Job]) -> None:
        """Slurm accepts a job that exceeds its partition's limits, and lets it pend for ever."""
        answer = commands.ask_slurm("scontrol", "--oneliner", "show", "partition")
        partitions = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in answer.out.splitlines()]
        for job in jobs:
            options = sbatch_options(self.cluster, job, Path()) if job.native else job.slurm_extras
            names = options.get("partition") or self.cluster.slurm.gpu.get("SBATCH_PARTITION")
            for limits in partitions:
                if limits.get("PartitionName") == names or (
                    not names and limits.get("Default") == "YES"
                ):
                    for reason in _never_starts(job, limits):
                        self.warn(f"{job.name} at scale {job.scale} can never start: {reason}.")

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        env = self._environment(run.record.handle["options"]) | dict(secrets)
        self.sbatch(run, [str(run.dir / self.script_name)], env, run.dir)

    def test_only(self, job: Job) -> str:
        """Slurm's own word on whether and when the job would start. Nothing is queued."""
        options = sbatch_options(self.cluster, job, Path("/"))
        script = "\n".join(
            ["#!/bin/bash", *(directive(*option) for option in options.items()), ":\n"]
        )
        answer = commands.run(
            ["sbatch", "--test-only"], self._environment(list(options)), stdin=script
        )
        if not answer.ok:
            raise Refused(answer.error)
        return answer.error

    def sbatch(self, run: Run, arguments: Sequence[str], env: Mapping[str, str], cwd: Path) -> None:
        """Submit exactly once, through passing failures and a controller that does not answer."""
        for pause in (*_BACKOFF_S, None):
            answer = commands.run(["sbatch", "--parsable", *arguments], env, cwd)
            if answer.ok:
                if answer.error:
                    self.warn(answer.error)
                if accepted := re.search(
                    r"^(?:Submitted batch job )?(\d+)(?:;(\S+))?", answer.out, re.M
                ):
                    run.save(
                        job_id=accepted[1], handle=run.record.handle | {"cluster": accepted[2]}
                    )
                    return
            # A signal or a garbled answer also leaves it open whether the job exists.
            if answer.code <= 0 or _UNANSWERED.search(answer.error):
                if job_id := self._look_for(run, answer.error or "sbatch gave no job id."):
                    run.save(job_id=job_id)
                    return
            elif answer.code == commands.NOT_FOUND:
                raise Halted(f"{answer.error} Submit from a login node, or set `scheduler: local`.")
            elif _SUBMIT_LIMIT.search(answer.error):
                raise Halted(answer.error)
            elif not _PASSING.search(answer.error):
                raise Refused(f"{answer.error}\n{_ADVICE}")
            if pause is not None:
                self.warn(f"{answer.error} Trying again in {pause} s.")
                time.sleep(pause)
        raise Halted(answer.error)

    def poll(self, runs: Sequence[Run]) -> list[Status]:
        return slurm_state.poll(runs, self.warn)

    def cancel(self, runs: Sequence[Run]) -> None:
        # scancel leaves only KillWait for a checkpoint, so a job that keeps them is asked first.
        saving = [
            run for run in runs if run.record.params.get("checkpoint_interval") and _is_running(run)
        ]
        _scancel([run for run in runs if run not in saving])
        _scancel(saving, "--batch", "--signal=USR2")
        deadline = time.monotonic() + max(
            (run.record.handle["stop_grace_s"] for run in saving), default=0
        )
        while (
            saving := [run for run in saving if _is_running(run)]
        ) and time.monotonic() < deadline:
            time.sleep(0.2)
        _scancel(saving)

    def _environment(self, options: Sequence[str]) -> dict[str, str]:
        """SBATCH_* variables beat #SBATCH lines, so those that would are left out."""
        decided = {
            *options,
            "requeue",
            "no-requeue",
            "gres",
            "gpus",
            "gpus-per-node",
            "error",
            "mem-per-cpu",
            "mem-per-gpu",
            "exclusive",
            "wait",
        }
        env = {**commands.outside_any_job(), **self.cluster.slurm.gpu}
        return {
            k: v
            for k, v in env.items()
            if not (k.startswith("SBATCH_") and option_of(k) in decided)
        }

    def _look_for(self, run: Run, error: str) -> str | None:
        """None only after the controller has twice answered that it has no such job."""
        self.warn(f"{error} Looking for the job before any retry.")
        denials = 0
        for _ in range(_LOOKS_AFTER_TIMEOUT):
            time.sleep(2)
            [job_id], answered = slurm_state.look_for([run])
            denials += answered
            if job_id or denials == 2:
                return job_id
        raise InDoubt(f"{error} Slurm may yet create the job; `llmb-run jobs` will then find it.")


SCHEDULER = Slurm


def _never_starts(job: Job, limits: Mapping[str, str]) -> list[str]:
    partition, reasons = f"partition {limits['PartitionName']}", []
    sizes = [
        int(limits[key]) for key in ("MaxNodes", "TotalNodes") if limits.get(key, "").isdecimal()
    ]
    if sizes and job.nodes and job.nodes > min(sizes):
        reasons.append(f"it needs {job.nodes} nodes, and {partition} gives a job {min(sizes)}")
    longest = limits.get("MaxTime", "")
    if (
        job.native
        and longest[:1].isdecimal()
        and job.native.allocation.time_limit_s > seconds(longest)
    ):
        asked = clock(job.native.allocation.time_limit_s)
        reasons.append(f"its time_limit is {asked}, and {partition} allows {longest}")
    if limits.get("State", "UP") != "UP":
        reasons.append(f"{partition} is {limits['State']}")
    return reasons


def _is_running(run: Run) -> bool:
    own = run.own_status()
    return run.status.state == RUNNING and own is not None and own.state == RUNNING


def _scancel(runs: Sequence[Run], *flags: str) -> None:
    for cluster_flags, group in slurm_state.by_cluster(runs):
        answer = commands.ask_slurm(
            "scancel", *cluster_flags, *flags, *(str(r.record.job_id) for r in group)
        )
        if not answer.ok and "already complet" not in answer.error:
            raise SystemFailure(answer.error)
