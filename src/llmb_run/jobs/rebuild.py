"""Finds jobs without a readable record: those of another launcher, and our own damaged ones."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.catalog import Catalog
from llmb_run.contract.errors import SystemFailure, UserError, Warn, ignore
from llmb_run.contract.records.spec import NATIVE
from llmb_run.jobs.submission import with_workload_facts
from llmb_run.jobs.tracking import refresh
from llmb_run.recipes.adoption import (
    DescribedJob,
    job_id_in,
    read_description,
    record_of,
    replace_record,
)
from llmb_run.runs.batch import Batch
from llmb_run.runs.record import Record
from llmb_run.runs.run import Run
from llmb_run.runs.store import Damage, Records, Store, with_results


def rebuild(cluster: Cluster, warn: Warn) -> tuple[list[Run], list[Run]]:
    """Recompute every state and result. Return all runs, and the runs that were adopted."""
    store = Store(cluster.config.llmb_install)
    # Damage is reported below, if it is still there.
    adopter = _Adopter(store, store.load(ignore), cluster, warn)
    adopted = []
    for jobs in adopter.runs_without_record():
        try:
            adopted.append(adopter.adopt(jobs))
        except UserError as error:
            warn(f"Skipped {jobs[-1].path}: {error}")
        except OSError as error:
            warn(f"Skipped {jobs[-1].path}: {SystemFailure.of(error)}")
    runs = store.load(warn).runs
    left_alone = set()
    for damage in with_results(Records(runs), ignore).damaged:
        if damage.may_be_sound:
            warn(damage.message)
            left_alone.add(damage.path)
    refresh([run for run in runs if run.dir not in left_alone], cluster, warn, again=True)
    return runs, adopted


class _Adopter:
    """Creates records for jobs that have none. It never replaces a record that may be intact."""

    def __init__(self, store: Store, records: Records, cluster: Cluster, warn: Warn) -> None:
        self._store = store
        self._catalog = Catalog(cluster, warn)
        self._secret_names = cluster.config.secrets
        self._warn = warn
        self._known = {
            (run.output_dir, job_id)
            for run in records.runs
            for job_id in (run.record.job_id, *run.record.earlier_job_ids)
        }
        self._unread = [damage for damage in records.damaged if damage.may_be_sound]
        # The run directories that need a record, and the job id that their files mention.
        self._vacant = {
            damage.path: job_id_in(damage.path)
            for damage in records.damaged
            if not damage.may_be_sound and damage.path.is_dir()
        }

    def runs_without_record(self) -> Iterator[list[DescribedJob]]:
        """Yield the jobs of each run that has no record. A resumed native run has several."""
        for paths in _llmb_config_files(self._store.install / "workloads"):
            jobs = list(self._descriptions(paths))
            if native := [job for job in jobs if job.record.launcher_type == NATIVE]:
                yield native
            yield from ([job] for job in jobs if job.record.launcher_type != NATIVE)

    def adopt(self, jobs: Sequence[DescribedJob]) -> Run:
        """Record these jobs as one run. Raises UserError if it could duplicate or replace a run."""
        record = record_of(jobs)
        folder = jobs[0].path.parent
        if folder not in self._vacant:
            if record.launcher_type == NATIVE:
                raise UserError("it is not in the run directory of its job. Move it or remove it.")
            folder = self._folder_of_outside_job(record)
        self._vacant.pop(folder, None)
        return replace_record(folder, self._completed(record, folder))

    def _descriptions(self, paths: dict[str, Path]) -> Iterator[DescribedJob]:
        for job_id, path in paths.items():
            is_unread = any(path.is_relative_to(damage.path) for damage in self._unread)
            if (path.parent, job_id) not in self._known and not is_unread:
                try:
                    yield read_description(self._store, path, self._secret_names)
                except UserError as error:
                    self._warn(f"Skipped {path}: {error}")

    def _folder_of_outside_job(self, record: Record) -> Path:
        """Find or create the run directory of an outside job, whose output may be elsewhere."""
        workload_dir = self._store.workload_dir(record.workload)
        for folder, job_id in self._vacant.items():
            if job_id == record.job_id and folder.is_relative_to(workload_dir):
                return folder
        for damage in self._unread:
            if _may_hold(damage, workload_dir, record):
                raise UserError(f"its record may be in {damage.path}, which cannot be read.")
        return self._store.create(record).dir

    def _completed(self, record: Record, folder: Path) -> Record:
        """Add what the install knows about the run, so it is grouped and selected as before."""
        recipe = self._catalog.recipes.get(record.workload)
        if recipe and record.launcher_type == NATIVE:
            # Other commands report a recipe or a batch that cannot be read.
            with contextlib.suppress(UserError):
                record = with_workload_facts(record, recipe)
        if batch := self._store.batch_of(folder):
            record = replace(record, batch=batch)
            with contextlib.suppress(UserError):
                record = replace(record, tag=Batch.named(self._store, batch).tag)
        return record


def _may_hold(damage: Damage, workload_dir: Path, record: Record) -> bool:
    """Whether an unreadable folder may be, or may contain, this job's run directory."""
    if not damage.path.is_relative_to(workload_dir):
        return False
    return job_id_in(damage.path) in (None, record.job_id)


def _llmb_config_files(root: Path) -> Iterator[dict[str, Path]]:
    """Yield the llmb-config_JOBID.yaml files of each folder, by job id."""
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name not in ("code", "checkpoints"))
        matches = (re.fullmatch(r"llmb-config_(.*)\.yaml", name) for name in sorted(names))
        yield {match[1]: Path(folder, match[0]) for match in matches if match}
