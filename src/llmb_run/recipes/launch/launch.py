"""Launching an outside recipe: through sbatch, or by running a script that submits by itself."""

import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

from llmb_run.config.cluster.layers import merged_environment
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import Warn
from llmb_run.contract.secrets.masking import scrubbed
from llmb_run.planning.job import OutsideJob
from llmb_run.recipes.launch.environment import (
    CONFIGURED_SBATCH,
    SBATCH,
    SEGMENT_VARIABLE,
    launcher_type,
    option_words,
    recipe_environment,
    submits_itself,
)
from llmb_run.runs.logs.reading import without_colours
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store
from llmb_run.schedulers import commands
from llmb_run.schedulers.base import InDoubt, Refused
from llmb_run.schedulers.scripts.quoting import quote
from llmb_run.schedulers.slurm import sbatch
from llmb_run.schedulers.slurm.controller import Controller, SlurmHandle
from llmb_run.schedulers.slurm.options import default_segment, log_pattern

_OUTPUT_LINES_SHOWN = 30


@dataclass(frozen=True)
class _ReportedJob:
    job_id: str
    directory: str


@dataclass(frozen=True)
class RecipeLaunch:
    """Submits one job of an outside recipe, as `NativeLaunch` does for a native workload."""

    cluster: Cluster
    job: OutsideJob
    warn: Warn
    cluster_name: str | None
    dump_env: bool
    # The id of the job that this launcher submitted last, or 0.
    previous_job_id: int

    def first_run_number(self) -> int:
        """Return the lowest number that the run directory may get."""
        # These recipes expect a directory that is named after the timestamp.
        return int(time.time()) if launcher_type(self.job) == CONFIGURED_SBATCH else 1

    def script(self, run_dir: Path) -> str:
        """Return the same launch as a shell script, with the secrets masked."""
        changed = {
            name: value
            for name, value in self._environment(run_dir).items()
            if os.environ.get(name) != value
        }
        exports = [
            f"export {name}={quote(value)}" for name, value in self.job.masked(changed).items()
        ]
        if submits_itself(self.job):
            command = [self._recipe_script]
        else:
            command = ["sbatch", "--parsable", *self._sbatch_arguments(run_dir)]
        lines = [
            "#!/bin/bash",
            f"cd {quote(self.job.recipe.folder)} || exit 1",
            *exports,
            " ".join(map(quote, command)),
        ]
        return "\n".join(lines) + "\n"

    def write_intent(self, run: Run) -> None:
        """Save the record, with enough detail to find the job if sbatch prints no id."""
        job = self.job
        handle = SlurmHandle(
            after_job_id=self.previous_job_id,
            uid=os.getuid(),
            controller=Controller.ask().address,
        ).sent_with(job.placement.as_options(), self.cluster.slurm.gpu)
        if not submits_itself(job):
            handle = replace(
                handle,
                name=job.placement.options.get("job-name") or job.name,
                workdir=job.placement.options.get("chdir") or str(job.recipe.folder.resolve()),
            )
        output_dir = str(self._workload_dir) if launcher_type(job) == SBATCH else None
        run.save(handle=handle.to_json(), output_dir=output_dir)

    def submit(self, run: Run) -> None:
        env = self._environment(run.dir)
        folder = self.job.recipe.folder
        if not submits_itself(self.job):
            sbatch.submit(run, self._sbatch_arguments(run.dir), env, folder, self.warn)
            return
        result = commands.run([self._recipe_script], env, folder, timeout_s=None)
        reported = _reported_jobs(result.out)
        if reported:
            run.save(job_id=reported[0].job_id, output_dir=str(folder / reported[0].directory))
        if not result.ok or len(reported) != 1:
            output = f"{result.out}\n{result.error}".strip().splitlines()[-_OUTPUT_LINES_SHOWN:]
            job_ids = ", ".join(job.job_id for job in reported) or "none"
            message = (
                f"{self._recipe_script} exited with {result.code}; it must exit with 0 and "
                f"report one job (reported: {job_ids}).\n"
                + scrubbed("\n".join(output), self.job.known_secrets, self.job.secrets)
            )
            # A reported job is already in the queue, so its run directory must be kept.
            if reported:
                raise InDoubt(message)
            raise Refused(message)

    @property
    def _recipe_script(self) -> str:
        return str(self.job.recipe.folder / self.job.recipe.script)

    @property
    def _workload_dir(self) -> Path:
        return Store(self.cluster.config.llmb_install).workload_dir(self.job.recipe.key)

    def _environment(self, run_dir: Path) -> dict[str, str]:
        return recipe_environment(
            self.cluster, self.job, run_dir, self.warn, self.cluster_name, self.dump_env
        )

    def _sbatch_arguments(self, run_dir: Path) -> list[str]:
        job = self.job
        extras = job.placement.as_options()
        log_dir = self._workload_dir
        if launcher_type(job) == CONFIGURED_SBATCH:
            log_dir = run_dir
            if job.nodes and (segment := self._segment(job.nodes)):
                extras.setdefault("segment", str(segment))
        return [
            f"--output={log_pattern(log_dir)}",
            *("-J", job.name),
            *("-N", str(job.nodes)),
            f"--ntasks-per-node={job.ranks_per_node}",
            *(f"--{word}" for word in option_words(extras)),
            self._recipe_script,
        ]

    def _segment(self, nodes: int) -> str | int | None:
        base = {**os.environ, **self.cluster.slurm.gpu}
        env = merged_environment(self.cluster, self.job.recipe.key, self.job.env, base)
        return env.get(SEGMENT_VARIABLE) or default_segment(self.cluster, nodes)


def _reported_jobs(output: str) -> list[_ReportedJob]:
    """Read the jobs from what a self-submitting recipe has printed."""
    jobs = []
    for block in re.findall(r"^Task 0:.*(?:\n[ \t]*\S.*)*", without_colours(output), re.MULTILINE):
        job_id = re.search(r"^\s*- Job id: *(\d+)", block, re.MULTILINE)
        directory = re.search(r"^\s*- Local Directory: *(.*\S)", block, re.MULTILINE)
        if job_id and directory:
            jobs.append(_ReportedJob(job_id[1], directory[1]))
    return jobs
