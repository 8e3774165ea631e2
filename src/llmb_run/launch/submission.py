"""Sending a batch: record the intent, then submit, one job after the other."""

import contextlib
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import write_atomically
from llmb_run.contract.spec import SPEC_FILE
from llmb_run.launch import commands, llmb_config, preflight
from llmb_run.launch.outside import CONFIGURED, OutsideJob
from llmb_run.launch.scheduler import Refused, scheduler_named
from llmb_run.launch.script import hf_home
from llmb_run.launch.slurm import Slurm
from llmb_run.planning.job import Job
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Record, Run
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.state import PENDING, Status
from llmb_run.runs.store import Store


class Submitter:
    def __init__(self, cluster: Cluster, warn: Warn, dump_env: bool = False) -> None:
        self.scheduler = scheduler_named(cluster.config.scheduler, cluster, warn)
        self._cluster = cluster
        self._warn = warn
        self._dump_env = dump_env
        self._store = Store(cluster.config.llmb_install)
        self._snapshots: dict[str, Snapshot] = {}
        self._last_job_id = 0

    def scripts(self, jobs: Sequence[Job]) -> Iterator[str]:
        """What `submit` would send now. Nothing is written."""
        for job in jobs:
            run_dir = next(
                self._store.free_dirs(
                    job.recipe.key, f"{job.name}_gpus{job.scale}", _first_number(job)
                )
            )
            if job.native:
                yield self.scheduler.render(job, run_dir, self._snapshot(job))
            else:
                yield self._outside(job, self._cluster.config.cluster_name).show(run_dir)

    def check(self, jobs: Sequence[Job]) -> None:
        """Anything that would stop one job stops the batch, before the first is sent."""
        distinct = list({id(job): job for job in jobs}.values())
        problems = preflight.problems(self._cluster, distinct)
        for job in distinct:
            try:
                if job.native is None:
                    self._outside(job, None).check()
                    self._outside(job, None).environment(self._store.install)
            except UserError as error:
                problems += error.problems
        if problems:
            raise UserError(*dict.fromkeys(problems))
        self.scheduler.preflight(distinct)

    def open_batch(self, jobs: Sequence[Job], batch: Batch | None = None) -> Batch:
        batch = batch or Batch.create(self._store)
        counts = Counter(job.identity() for job in jobs)
        batch.plan(
            {(key := job.identity()): job.describe() | {"count": counts[key]} for job in jobs}
        )
        return batch

    def submit(self, job: Job, batch: Batch) -> Run | None:
        """None if another launcher, resuming the same batch, has taken the job."""
        run = self._store.create(self._record(job), _first_number(job))
        try:
            self._write_intent(job, run)
            if not batch.claim(job.identity(), run.dir):
                run.discard()
                return None
        except BaseException:
            run.discard()
            raise
        try:
            if job.native:
                secrets = {name: job.native.environment[name] for name in job.native.spec.secrets}
                self.scheduler.submit(run, secrets)
            else:
                assert isinstance(self.scheduler, Slurm)
                self._outside(job, self._cluster_name).submit(run, self.scheduler)
        except Refused:
            run.discard()
            raise
        with contextlib.suppress(ValueError):
            self._last_job_id = int(str(run.record.job_id))
        run.status = Status(PENDING, run.record.job_id)
        llmb_config.write_llmb_config(run)
        return run

    def _write_intent(self, job: Job, run: Run) -> None:
        if job.native is None:
            outside = self._outside(job, None)
            output_dir = str(outside.workload_dir) if outside.kind == "sbatch" else None
            run.save(handle=outside.handle(self._last_job_id), output_dir=output_dir)
            return
        code = self._snapshot(job)
        code.install()
        hf_home(self._cluster).mkdir(parents=True, exist_ok=True)  # a container mounts it
        job.native.spec.save(run.dir / SPEC_FILE)
        script = self.scheduler.render(job, run.dir, code)
        write_atomically(run.dir / self.scheduler.script_name, script)
        run.save(handle=self.scheduler.handle(job, run.dir))

    def _record(self, job: Job) -> Record:
        config, described = self._cluster.config, job.describe()
        declared = job.recipe.schema.params.values() if job.native else ()
        settings = llmb_config.describe(self._cluster, job, self._cluster_name)
        return Record(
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
            params=job.params,
            incidental_params=[param.name for param in declared if not param.changes_work],
            overrides=described["overrides"],
            env=described["env"],
            secrets=job.native.spec.secrets if job.native else [],
            settings=settings,
        )

    def _snapshot(self, job: Job) -> Snapshot:
        if job.recipe.key not in self._snapshots:
            if not (job.recipe.folder / job.recipe.script).is_file():
                raise UserError(
                    f"{job.recipe.folder / job.recipe.script} is missing. Add it, or set "
                    "run.launcher_type."
                )
            self._snapshots[job.recipe.key] = Snapshot(job.recipe.folder, self._store.private)
        return self._snapshots[job.recipe.key]

    def _outside(self, job: Job, cluster_name: str | None) -> OutsideJob:
        return OutsideJob(self._cluster, job, cluster_name, self._dump_env, self._warn)

    @cached_property
    def _cluster_name(self) -> str | None:
        config = self._cluster.config
        if config.cluster_name or config.scheduler != "slurm":
            return config.cluster_name
        named = re.search(
            r"^ClusterName\s*=\s*(\S+)", commands.ask_slurm("scontrol", "show", "config").out, re.M
        )
        return named[1] if named else None


def _first_number(job: Job) -> int:
    # These recipes are promised a directory named by the time.
    return int(time.time()) if job.recipe.metadata.run.launcher_type == CONFIGURED else 1
