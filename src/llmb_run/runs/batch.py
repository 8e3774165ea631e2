"""What one `submit` meant to send, and which runs it has made so far."""

import os
import time
import uuid
from collections.abc import Collection
from pathlib import Path

from llmb_run.contract.files import Json, read_json, write_json
from llmb_run.runs.store import Store

SCHEMA_VERSION = 1
_PLAN_FILE = "batch.json"


class Batch:
    """Each run is a link named IDENTITY.N. Only one launcher can make a link, and so send a job."""

    def __init__(self, folder: Path, tag: str | None = None) -> None:
        self.id = folder.name
        self.tag = tag
        self._dir = folder
        self._links: dict[str, list[Path]] = {}
        for path in folder.glob("*.[0-9]*"):
            self._links.setdefault(path.stem, []).append(path)

    @classmethod
    def create(cls, store: Store) -> "Batch":
        folder = store.private / "batches" / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        folder.mkdir(parents=True)
        return cls(folder)

    @classmethod
    def latest(cls, store: Store, identities: Collection[str] | None = None) -> "Batch | None":
        """The newest batch, or the newest that has one of these jobs."""
        for plan in sorted(store.private.glob(f"batches/*/{_PLAN_FILE}"), reverse=True):
            if identities is None or read_json(plan, SCHEMA_VERSION)["jobs"].keys() & identities:
                return cls(plan.parent)
        return None

    def planned(self) -> dict[str, Json]:
        """Each job's description and count, by its identity."""
        path = self._dir / _PLAN_FILE
        return dict(read_json(path, SCHEMA_VERSION)["jobs"]) if path.exists() else {}

    def plan(self, jobs: dict[str, Json]) -> None:
        stored = {"schema_version": SCHEMA_VERSION, "jobs": self.planned() | jobs}
        write_json(self._dir / _PLAN_FILE, stored)

    def run_dirs(self, identity: str) -> list[Path]:
        return [
            Path(os.path.normpath(self._dir / link.readlink()))
            for link in self._links.get(identity, [])
        ]

    def claim(self, identity: str, run_dir: Path) -> bool:
        links = self._links.setdefault(identity, [])
        links.append(self._dir / f"{identity}.{len(links)}")
        try:
            links[-1].symlink_to(os.path.relpath(run_dir, self._dir))
        except FileExistsError:
            return False
        return True
