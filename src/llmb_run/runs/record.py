"""run.json: what the launcher knows of a run when it submits it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from llmb_run.contract.files import Json, read_json, write_atomically

SCHEMA_VERSION = 1
RECORD_FILE = "run.json"


@dataclass(frozen=True)
class Record:
    """What the launcher knows of a run when it submits it: the content of run.json."""

    id: str
    workload: str
    model_size: str
    dtype: str
    scale: int
    gpu_type: str
    profile: bool
    proxy: bool
    scheduler: str
    launcher_type: str
    framework: str | None
    name: str  # as the scheduler knows the job
    # When the latest submission began, in seconds since the epoch.
    submitted_at: float
    params: Json = field(default_factory=dict)
    # The names in `params` that cannot change the speed of a run.
    incidental_params: list[str] = field(default_factory=list)
    overrides: Json = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    # The content of llmb-config_<JOBID>.yaml, but for its job_info.
    settings: Json = field(default_factory=dict)
    job_id: str | None = None
    earlier_job_ids: list[str] = field(default_factory=list)
    # What the scheduler needs, beside the id, to submit, find and watch the job.
    handle: Json = field(default_factory=dict)
    # Where an outside recipe writes, if not here.
    output_dir: str | None = None
    # The `submit` that made the run, who typed it, and its --tag. None in an older record.
    batch: str | None = None
    user: str | None = None
    tag: str | None = None
    # What the job asked of its nodes that can change its speed. None in an older record.
    resources: Json | None = None


def read_record(folder: Path) -> Record:
    """Read a run directory's record."""
    stored = read_stored(folder, RECORD_FILE)
    del stored["schema_version"]
    return Record(**stored)


def write_record(folder: Path, record: Record) -> None:
    """Store a run directory's record."""
    # On one line, since indenting is done in Python and would slow a large batch down.
    stored = json.dumps({"schema_version": SCHEMA_VERSION, **vars(record)})
    write_atomically(folder / RECORD_FILE, stored + "\n")


def read_stored(folder: Path, name: str) -> Json:
    """Read run.json, state.json or exit.json."""
    # `jobs` reads three for each run, where pathlib and json would take most of its time.
    return read_json(f"{folder}/{name}", SCHEMA_VERSION, _parse)


def _parse(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:
        return json.loads(data)  # also takes a byte order mark, and bytes that were not UTF-8
