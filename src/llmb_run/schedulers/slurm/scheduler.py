"""The Slurm scheduler."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.schedulers import SLURM_STEP
from llmb_run.config.placement import Options, Placement
from llmb_run.contract.errors import ProblemWithFix, SystemFailure, UserError
from llmb_run.contract.files import Json
from llmb_run.planning.job import Job, NativeJob, native_jobs
from llmb_run.runs.run import RUNNING, Run, Status
from llmb_run.runs.snapshot import Snapshot
from llmb_run.schedulers.base import NodePool, Refused, Scheduler
from llmb_run.schedulers.doctor.checks import DoctorCheck
from llmb_run.schedulers.scripts.quoting import quote
from llmb_run.schedulers.scripts.render import render_script
from llmb_run.schedulers.slurm import blocks, sbatch, state
from llmb_run.schedulers.slurm.allocation import current_allocation
from llmb_run.schedulers.slurm.client import SlurmFailure, ask_slurm, classify
from llmb_run.schedulers.slurm.controller import Controller, SlurmHandle
from llmb_run.schedulers.slurm.doctor import cluster as doctor
from llmb_run.schedulers.slurm.installer import SlurmInstaller
from llmb_run.schedulers.slurm.nodes import node_pool, nodes_of, topology
from llmb_run.schedulers.slurm.options import (
    default_segment,
    directives,
    exceeded_limits,
    omission_problems,
    sbatch_options,
    srun_options,
    unused_resources,
)
from llmb_run.topology.hostlist import compress


class Slurm(Scheduler):
    """Submits each job as a batch script stored in its run directory."""

    script_name = "job.sbatch"
    installer = SlurmInstaller
    supports_pyxis = True

    def render(self, job: NativeJob, run_dir: Path, code: Snapshot) -> str:
        options = self._options(job, run_dir)
        return render_script(
            "slurm/job.sh.j2",
            self.cluster,
            job,
            run_dir,
            code.dir,
            scheduler_variables=["MASTER_ADDR", "MASTER_PORT"],
            step="srun" if job.nodes > 1 else "",
            directives=directives(options),
            srun_options=srun_options(self.cluster, job, options),
            asks_for_cpus="cpus-per-task" in options,
        )

    def handle(self, job: NativeJob, run_dir: Path) -> SlurmHandle:
        options = sbatch_options(self.cluster, job, run_dir)
        if blocks.pinned_in_segments(options):  # SBATCH_EXCLUDE must not override the script's
            options.setdefault("exclude", None)
        return SlurmHandle(
            name=options.get("job-name", self.script_name),
            # Without --chdir, Slurm records sbatch's working directory with its links resolved.
            workdir=str(run_dir if "chdir" in options else run_dir.resolve()),
            options=list(options),
            stop_grace_s=job.allocation.stop_grace_s,
            uid=os.getuid(),
            controller=self._controller.address,
        ).sent_with(options, self.cluster.slurm.gpu)

    def resumed_handle(self, run: Run) -> Json:
        handle = SlurmHandle.of(run)
        return replace(handle, uid=os.getuid(), controller=self._controller.address).to_json()

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        env = sbatch.environment(self.cluster, SlurmHandle.of(run).options) | dict(secrets)
        sbatch.submit(run, [str(run.dir / self.script_name)], env, run.dir, self.warn)

    def poll(self, runs: Sequence[Run]) -> list[Status]:
        return state.poll(runs, self.cluster.config.cluster_name)

    def cancel(self, runs: Sequence[Run]) -> None:
        for run in runs:
            # On this cluster, the id may belong to another job.
            if run.status.doubt:
                raise SystemFailure(
                    f"Nothing was cancelled, as Slurm does not show job {run.record.job_id}: "
                    f"{run.status.doubt}"
                )
        # scancel leaves only KillWait for a checkpoint, so first signal the jobs that save one.
        saving = [
            run for run in runs if run.record.params.get("checkpoint_interval") and _is_running(run)
        ]
        _scancel([run for run in runs if run not in saving])
        _scancel(saving, "--batch", "--signal=USR2")
        grace_s = max((SlurmHandle.of(run).stop_grace_s for run in saving), default=0)
        deadline = time.monotonic() + grace_s
        while saving and time.monotonic() < deadline:
            time.sleep(0.2)
            saving = [run for run in saving if _is_running(run)]
        _scancel(saving)

    def doctor_checks(self, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
        return doctor.checks(self.cluster, jobs)

    def job_problems(self, job: NativeJob) -> list[str]:
        return list(omission_problems(self.cluster, job))

    def requeue_problem(self, job: NativeJob) -> str | None:
        detail = "restart_drill needs the job to be requeued"
        if not job.allocation.max_requeues:
            return ProblemWithFix(detail, "Set max_requeues to 1 or more.")
        if "no-requeue" in self._options(job, Path("/")):
            return ProblemWithFix(detail, "Remove sbatch's --no-requeue, or SBATCH_NO_REQUEUE.")
        return None

    def preflight(self, jobs: Sequence[Job]) -> None:
        for job in native_jobs(jobs):
            for message in unused_resources(self.cluster, job):
                self.warn(message)
        for message in exceeded_limits(self.cluster, jobs):
            self.warn(f"{message}.")

    def test_only(self, jobs: Sequence[NativeJob]) -> Iterator[str]:
        for job in jobs:
            result = sbatch.test_only(self.cluster, job, self._options(job, Path("/")))
            if not result.ok:
                raise Refused(result.error)
            yield result.error

    def submit_postprocessing(self, runs: Sequence[Run]) -> str | None:
        return sbatch.submit_postprocessing(runs, self.cluster, self.warn)

    def in_allocation(self) -> Cluster | None:
        if current_allocation() is None:
            return None
        cluster = self.cluster
        # The allocation is on the default cluster, wherever the config sends batch jobs.
        gpu = {name: text for name, text in cluster.slurm.gpu.items() if name != "SBATCH_CLUSTERS"}
        return replace(
            cluster,
            config=cluster.config.model_copy(update={"scheduler": SLURM_STEP}),
            slurm=replace(cluster.slurm, gpu=gpu),
        )

    def node_pool(self, partition: str | None, reservation: str | None) -> NodePool:
        return node_pool(self.cluster, partition, reservation)

    def nodes_of(self, run: Run) -> list[str]:
        return nodes_of(run)

    def topology(self, partition: str | None) -> str:
        return topology(self.cluster, partition)

    def placement(
        self, nodes: Sequence[str], partition: str | None, reservation: str | None
    ) -> Placement:
        options = super().placement(nodes, partition, reservation).as_options()
        if default_segment(self.cluster, len(nodes)) or self._block_size(partition):
            options["segment"] = "1"  # the healthy nodes need not fill their blocks evenly
        return Placement.of(self.cluster.slurm.without_omitted(options))

    def drain_command(self, nodes: Sequence[str], reason: str) -> str:
        return (
            f"scontrol update NodeName={quote(compress(nodes))} State=DRAIN Reason={quote(reason)}"
        )

    def cluster_name(self) -> str | None:
        return self.cluster.config.cluster_name or self._controller.cluster_name

    def _options(self, job: NativeJob, run_dir: Path) -> Options:
        """Return the job's options, fitted to the partition's blocks if it has segments."""
        options = sbatch_options(self.cluster, job, run_dir)
        partition = options.get("partition")
        if job.nodes == 1 or "segment" not in options or not (size := self._block_size(partition)):
            return options
        options = sbatch_options(self.cluster, job, run_dir, size)
        if pinned := blocks.pinned_in_segments(options):
            nodes = self.node_pool(partition, None).nodes
            if pinned.issubset(nodes):  # otherwise sbatch says which node is wrong
                return blocks.pinned_by_exclusion(options, nodes)
        return options

    def _block_size(self, partition: str | None) -> int | None:
        """If Slurm cannot be asked, the options stay as they are, for sbatch to refuse or take."""
        if partition not in self._block_sizes:
            try:
                self._block_sizes[partition] = blocks.base_block_size(self.topology(partition))
            except (SystemFailure, UserError):
                return None
        return self._block_sizes[partition]

    @cached_property
    def _block_sizes(self) -> dict[str | None, int | None]:
        return {}

    @cached_property
    def _controller(self) -> Controller:
        return Controller.ask()


def _is_running(run: Run) -> bool:
    """Whether both Slurm and the job's script report that it is running."""
    reported = run.script_status()
    return run.status.state == RUNNING and reported is not None and reported.state == RUNNING


def _scancel(runs: Sequence[Run], *flags: str) -> None:
    for cluster_flags, group in state.by_cluster(runs):
        job_ids = [str(run.record.job_id) for run in group]
        result = ask_slurm("scancel", *cluster_flags, *flags, *job_ids)
        if not result.ok and classify(result) is not SlurmFailure.JOB_ALREADY_ENDED:
            raise SystemFailure(result.error)
