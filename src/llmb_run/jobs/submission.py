"""Submits one job at a time. Each job is recorded before it goes to the scheduler."""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from llmb_run.config.cluster.hub import hf_home
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import write_atomically
from llmb_run.contract.records.spec import SPEC_FILE
from llmb_run.contract.text import parse_boolean
from llmb_run.planning.job import Job, NativeJob, OutsideJob, native_jobs, outside_jobs
from llmb_run.planning.storable import job_problems, setting_problems
from llmb_run.recipes import llmb_config
from llmb_run.recipes.launch.checks import problems_of
from llmb_run.recipes.launch.launch import RecipeLaunch
from llmb_run.runs import ledger
from llmb_run.runs.attempts import sending
from llmb_run.runs.batch import Batch
from llmb_run.runs.record import Record
from llmb_run.runs.run import PENDING, Run, Status
from llmb_run.runs.secrets.fingerprints import add_fingerprints
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.store import Store, next_logical_time
from llmb_run.schedulers.base import TEST_ONLY_UNSUPPORTED, Refused, Scheduler, configured_scheduler
from llmb_run.schedulers.commands import login_name


@dataclass(frozen=True)
class NativeLaunch:
    """The steps that submit a native job. `RecipeLaunch` has the same for an outside recipe."""

    scheduler: Scheduler
    job: NativeJob
    code: Snapshot

    def first_run_number(self) -> int:
        """Return the lowest number that the run directory may get."""
        return 1

    def script(self, run_dir: Path) -> str:
        return self.scheduler.render(self.job, run_dir, self.code)

    def write_intent(self, run: Run) -> None:
        """Store the job's record and everything that it needs, before it is submitted."""
        self.code.install()
        hf_home(self.scheduler.cluster).mkdir(parents=True, exist_ok=True)  # a container mounts it
        self.job.spec.save(run.dir / SPEC_FILE)
        write_atomically(run.dir / self.scheduler.script_name, self.script(run.dir))
        run.save(handle=self.scheduler.handle(self.job, run.dir).to_json())

    def submit(self, run: Run) -> None:
        secrets = {name: self.job.environment[name] for name in self.job.spec.secrets}
        self.scheduler.submit(run, secrets)


class Submitter:
    """Shows, checks and submits planned jobs of either type, on the configured scheduler."""

    def __init__(self, cluster: Cluster, warn: Warn, dump_env: bool = False) -> None:
        self._scheduler = configured_scheduler(cluster, warn)
        self._cluster = cluster
        self._warn = warn
        self._dump_env = dump_env
        self._store = Store(cluster.config.llmb_install)
        self._snapshots: dict[str, Snapshot] = {}
        self._last_numbers: dict[Path, int] = {}
        self._last_job_id = 0

    def scripts(self, jobs: Sequence[Job]) -> Iterator[str]:
        """Yield the scripts that `submit` would send. Nothing is written or submitted."""
        for job in jobs:
            launch = self._launch(job, self._cluster.config.cluster_name)
            first = self._first_number(launch)
            free_dirs = self._store.free_dirs(job.recipe.key, _experiment(job), first)
            yield launch.script(next(free_dirs))

    def check(self, jobs: Sequence[Job]) -> None:
        """Raise UserError for anything that would stop one of the jobs, before any is sent."""
        # The repeats of a job are the same object.
        distinct = list({id(job): job for job in jobs}.values())
        problems = [problem for job in distinct for problem in self._storage_problems(job)]
        if problems := problems or problems_of(self._scheduler, distinct):
            raise UserError(*dict.fromkeys(problems))
        self._scheduler.preflight(distinct)

    def test_only(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, str]]:
        """Check the jobs, then yield each distinct one with the scheduler's start estimate.

        Nothing is queued. Raises Refused for a job that the scheduler would not accept.
        """
        if outside_jobs(jobs):
            raise UserError(TEST_ONLY_UNSUPPORTED)
        distinct = list({job.identity(): job for job in native_jobs(jobs)}.values())
        answers = self._scheduler.test_only(distinct)
        self.check(jobs)
        return zip(distinct, answers, strict=True)

    def submit(self, job: Job, batch: Batch, identity: str) -> Run | None:
        """Record the job as a run of `identity` in the batch, and submit it.

        Returns None if another launcher that is resuming the same batch claimed the job first.
        Raises Refused or Halted after deleting the run, or InDoubt with the run kept.
        """
        launch = self._launch(job, self._cluster_name)
        run = self._store.create(self._record(job, batch, identity), self._first_number(launch))
        try:
            add_fingerprints(run.dir, job.known_secrets)
            launch.write_intent(run)
            ledger.enter(run)
            if not batch.claim(identity, run.dir):
                _discard(run)
                return None
        except BaseException:
            _discard(run)
            raise
        try:
            with sending(run):
                launch.submit(run)
        except Refused:
            _discard(run)
            raise
        ledger.enter(run)
        job_id = run.record.job_id
        if job_id and job_id.isdecimal():
            self._last_job_id = int(job_id)
        run.status = Status(PENDING, job_id)
        llmb_config.write_llmb_config(run)
        return run

    def submit_postprocessing(self, runs: Sequence[Run]) -> str | None:
        """Queue a job that finalises the runs' results, if the scheduler can, and return its id."""
        if parse_boolean(os.environ.get("LLMB_SKIP_PP", ""), digits=True) or not runs:
            return None
        return self._scheduler.submit_postprocessing(runs)

    def _storage_problems(self, job: Job) -> list[str]:
        """Return the values that cannot be stored, among the job's and the site's settings."""
        settings = llmb_config.describe(self._cluster, job, self._cluster.config.cluster_name)
        return list(job_problems(job)) or list(setting_problems(settings))

    def _launch(self, job: Job, cluster_name: str | None) -> NativeLaunch | RecipeLaunch:
        if isinstance(job, NativeJob):
            return NativeLaunch(self._scheduler, job, self._snapshot(job))
        if isinstance(job, OutsideJob):
            return RecipeLaunch(
                self._cluster, job, self._warn, cluster_name, self._dump_env, self._last_job_id
            )
        raise TypeError(f"A {type(job).__name__} cannot be launched.")

    def _first_number(self, launch: NativeLaunch | RecipeLaunch) -> int:
        """Return the lowest number that the run may get. Deleted runs' numbers are not reused."""
        job = launch.job
        experiments = self._store.workload_dir(job.recipe.key) / "experiments"
        folder = experiments / _experiment(job)
        if folder not in self._last_numbers:
            self._last_numbers[folder] = ledger.last_number(folder)
        return max(launch.first_run_number(), self._last_numbers[folder] + 1)

    def _record(self, job: Job, batch: Batch, identity: str) -> Record:
        config = self._cluster.config
        described = job.describe()
        record = Record(
            id=uuid.uuid4().hex,
            workload=job.recipe.key,
            model_size=job.model_size,
            dtype=job.dtype,
            scale=job.scale,
            gpu_type=config.gpu_type,
            profile=job.profile,
            proxy=job.proxy,
            scheduler=config.scheduler,
            launcher_type=job.recipe.metadata.run.launcher_type,
            framework=job.recipe.metadata.general.framework,
            name=job.name,
            submitted_at=time.time(),
            logical_time=next_logical_time(self._store),
            params=job.params,
            overrides=described["overrides"],
            env=described["env"],
            settings=llmb_config.describe(self._cluster, job, self._cluster_name),
            batch=batch.id,
            batch_job=identity,
            user=login_name(),
            tag=batch.tag,
            resources=job.resources,
        )
        if isinstance(job, NativeJob):
            return with_workload_facts(replace(record, secrets=job.spec.secrets), job.recipe)
        return record

    def _snapshot(self, job: NativeJob) -> Snapshot:
        recipe = job.recipe
        if recipe.key not in self._snapshots:
            script = recipe.folder / recipe.script
            if not script.is_file():
                raise UserError(f"{script} is missing. Add it, or set run.launcher_type.")
            snapshot = Snapshot(recipe.folder, self._store.private)
            for warning in snapshot.warnings:
                self._warn(warning)
            self._snapshots[recipe.key] = snapshot
        return self._snapshots[recipe.key]

    @cached_property
    def _cluster_name(self) -> str | None:
        return self._scheduler.cluster_name()


def with_workload_facts(record: Record, recipe: Recipe) -> Record:
    """Add what a native workload declares: its main metric, and the parameters to ignore."""
    names = [param.name for param in recipe.schema.params.values() if not param.changes_work]
    return replace(record, incidental_params=names, main_metric=recipe.schema.kind.main_metric)


def _experiment(job: Job) -> str:
    return f"{job.name}_gpus{job.scale}"


def _discard(run: Run) -> None:
    ledger.withdraw(run)
    run.discard()
