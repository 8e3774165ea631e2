"""Batches: what one `submit` meant to send, and which runs it has made so far."""

import os
import uuid
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import cast

from pydantic import PositiveInt
from typing_extensions import NotRequired, TypedDict

from llmb_run.contract.files import folders_in
from llmb_run.contract.secrets.masking import masked_texts
from llmb_run.runs import records
from llmb_run.runs.record import Record
from llmb_run.runs.store import Store, next_logical_time

_PLAN_FILE = "batch.json"


class JobDescription(TypedDict):
    """Enough to plan the same job again, except for the values of secrets."""

    workload: str
    model_size: str
    dtype: str
    scale: int
    profile: bool
    proxy: bool
    env: dict[str, str]
    overrides: dict[str, object]
    slurm_extras: dict[str, str | None]


class BatchJob(JobDescription):
    """A job as it was first planned, and how many runs of it are wanted."""

    count: PositiveInt
    # The job with the flags of the latest resume, which the next resume starts from.
    resumed_as: NotRequired[JobDescription]


class _BatchPlan(TypedDict):
    jobs: dict[str, BatchJob]
    tag: NotRequired[str | None]
    uid: NotRequired[int | None]


class Batch:
    """One batch's folder.

    Each submission is a link named IDENTITY.N to its run's directory. Only one launcher can make
    a link, and so send a job. Links are never removed, so N only grows.
    """

    def __init__(self, folder: Path) -> None:
        self.id = folder.name
        self._dir = folder
        plan = self._read_plan()
        self.tag = plan.get("tag")
        # The user who made it, if that is known.
        self.uid = plan.get("uid")
        # By their identity.
        self.jobs = plan["jobs"]

    @classmethod
    def create(cls, store: Store) -> "Batch":
        """A new batch. Its id starts with the logical time, so that ids sort by age."""
        nanoseconds = round(next_logical_time(store) * 1e6) * 1000
        folder = _batches_dir(store) / f"{nanoseconds}-{uuid.uuid4().hex[:8]}"
        folder.mkdir(parents=True)
        batch = cls(folder)
        batch.uid = os.getuid()
        return batch

    @classmethod
    def named(cls, store: Store, batch_id: str) -> "Batch":
        """The batch with this id. One that has been deleted has no jobs."""
        return cls(_batches_dir(store) / batch_id)

    @staticmethod
    def folders(store: Store) -> list[Path]:
        """The folder of every batch, the newest first."""
        return folders_in(_batches_dir(store))[::-1]

    @property
    def is_mine(self) -> bool:
        return self.uid in (None, os.getuid())

    def plan(self, jobs: Mapping[str, tuple[JobDescription, int]], tag: str | None) -> None:
        """Add jobs and their counts to the stored plan. A tag applies to future runs."""
        self.jobs = self._read_plan()["jobs"]  # another launcher may have added some
        for identity, (description, count) in jobs.items():
            if planned := self.jobs.get(identity):
                planned["count"] = max(planned["count"], count)
                planned["resumed_as"] = description
            else:
                self.jobs[identity] = cast(BatchJob, {**description, "count": count})
        self.tag = tag or self.tag
        stored = {"tag": self.tag, "uid": self.uid, "jobs": self.jobs}
        records.save(self._dir / _PLAN_FILE, stored)

    def run_dirs(self, identity: str) -> list[Path]:
        """The directories that a job's runs were given. `holds` says whether one is still its."""
        targets = (self._dir / link.readlink() for link in self._links.get(identity, []))
        return list(dict.fromkeys(Path(os.path.normpath(target)) for target in targets))

    def holds(self, identity: str, record: Record) -> bool:
        """Whether a run was made for this job. Its directory may have been another run's before."""
        if record.batch_job is not None:
            return (record.batch, record.batch_job) == (self.id, identity)
        job = self.jobs[identity]
        return (
            record.batch in (None, self.id)
            and (record.profile, record.proxy) == (job["profile"], job["proxy"])
            and masked_texts(record.env) == masked_texts(job["env"])
            and masked_texts(record.overrides) == masked_texts(job["overrides"])
        )

    def claim(self, identity: str, run_dir: Path) -> bool:
        """Claim the job's next submission. Return False if another launcher has claimed it."""
        links = self._links.setdefault(identity, [])
        number = _number_of(links[-1]) + 1 if links else 0
        links.append(self._dir / f"{identity}.{number}")
        try:
            links[-1].symlink_to(os.path.relpath(run_dir, self._dir))
        except FileExistsError:
            return False
        return True

    @cached_property
    def _links(self) -> dict[str, list[Path]]:
        """As they were when first asked for, so that `claim` fails if a launcher has added one."""
        links: dict[str, list[Path]] = {}
        numbered = [path for path in self._dir.glob("*.*") if path.suffix[1:].isdecimal()]
        for link in sorted(numbered, key=_number_of):
            links.setdefault(link.stem, []).append(link)
        return links

    def _read_plan(self) -> _BatchPlan:
        return records.load_if_present(self._dir / _PLAN_FILE, _BatchPlan) or {"jobs": {}}


def _batches_dir(store: Store) -> Path:
    return store.private / "batches"


def _number_of(link: Path) -> int:
    return int(link.suffix[1:])
