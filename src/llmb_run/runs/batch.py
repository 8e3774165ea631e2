"""Batches: what one `submit` meant to send, and which runs it has made so far."""

import os
import time
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypedDict

from llmb_run.contract.files import read_json, write_json
from llmb_run.runs.store import Store

SCHEMA_VERSION = 1
_PLAN_FILE = "batch.json"


class BatchJob(TypedDict):
    """Enough to plan the same job again, but for the values of secrets."""

    workload: str
    model_size: str
    dtype: str
    scale: int
    profile: bool
    proxy: bool
    env: dict[str, str]
    overrides: dict[str, object]
    slurm_extras: dict[str, str | None]
    count: int


class Batch:
    """One batch's folder.

    Each run is a link named IDENTITY.N. Only one launcher can make a link, and so send a job.
    """

    def __init__(self, folder: Path) -> None:
        self.id = folder.name
        self._dir = folder
        path = folder / _PLAN_FILE
        stored = read_json(path, SCHEMA_VERSION) if path.exists() else {}
        self.tag: str | None = stored.get("tag")
        # By their identity.
        self.jobs: dict[str, BatchJob] = stored.get("jobs", {})
        self._links: dict[str, list[Path]] = {}
        for link in folder.glob("*.[0-9]*"):
            self._links.setdefault(link.stem, []).append(link)

    @classmethod
    def create(cls, store: Store) -> "Batch":
        """A new batch. Its id starts with the time, so that ids sort by age."""
        folder = store.private / "batches" / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        folder.mkdir(parents=True)
        return cls(folder)

    @classmethod
    def latest(cls, store: Store, identities: Collection[str] | None = None) -> "Batch | None":
        """The newest batch, or the newest that has one of these jobs."""
        for plan in sorted(store.private.glob(f"batches/*/{_PLAN_FILE}"), reverse=True):
            batch = cls(plan.parent)
            if identities is None or batch.jobs.keys() & identities:
                return batch
        return None

    def plan(self, jobs: Mapping[str, BatchJob], tag: str | None) -> None:
        """Add these jobs to the stored plan. A tag replaces the batch's, for runs to come."""
        self.jobs = {**Batch(self._dir).jobs, **jobs}  # another launcher may have added some
        self.tag = tag or self.tag
        stored = {"schema_version": SCHEMA_VERSION, "tag": self.tag, "jobs": self.jobs}
        write_json(self._dir / _PLAN_FILE, stored)

    def run_dirs(self, identity: str) -> list[Path]:
        """The directories of the runs that have been made of a job."""
        return [
            Path(os.path.normpath(self._dir / link.readlink()))
            for link in self._links.get(identity, [])
        ]

    def claim(self, identity: str, run_dir: Path) -> bool:
        """Enter a run as the job's next. False if another launcher has taken that place."""
        links = self._links.setdefault(identity, [])
        links.append(self._dir / f"{identity}.{len(links)}")
        try:
            links[-1].symlink_to(os.path.relpath(run_dir, self._dir))
        except FileExistsError:
            return False
        return True
