"""run.json: what the launcher knows of a run when it submits it."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationError

from llmb_run.contract.errors import LaterRelease
from llmb_run.contract.files import MB, Json, damaged, write_atomically
from llmb_run.contract.json_types import fits
from llmb_run.contract.records.spec import NATIVE
from llmb_run.runs import records

SCHEMA_VERSION = 1
RECORD_FILE = "run.json"
MAX_BYTES = 4 * MB
# The install's place among the parents of INSTALL/workloads/KEY/experiments/NAME/NUMBER.
_DEPTH_IN_INSTALL = 4
_YEAR_9000 = 2.2e11


def _check_name(text: str) -> str:
    if not (0 < len(text) < 200 and "/" not in text and text.isprintable()):
        raise ValueError("it cannot be part of a file name")
    return text


def _check_path(text: str) -> str:
    if "\0" in text:
        raise ValueError("it is not a path")
    return text


def _check_settings(settings: Json) -> Json:
    """Check the images, which are the only settings that are read back."""
    containers = settings.get("container_info", {})
    if not isinstance(containers, dict) or not fits(containers.get("images") or [], list[str]):
        raise ValueError("the images are not a list of names")
    return settings


_Name = Annotated[str, AfterValidator(_check_name)]
_Path = Annotated[str, AfterValidator(_check_path)]
_Time = Annotated[float, Field(ge=0, lt=_YEAR_9000)]


@dataclass(frozen=True)
class Record:
    """What the launcher knows of a run when it submits it: the content of run.json."""

    id: str
    workload: str
    model_size: str
    dtype: str
    scale: Annotated[int, Field(gt=0, lt=2**31)]
    gpu_type: str
    profile: bool
    proxy: bool
    scheduler: _Name
    launcher_type: str
    framework: str | None
    name: str  # as the scheduler knows the job
    # When the latest submission began, in seconds since the epoch.
    submitted_at: _Time
    params: Json = field(default_factory=dict)
    # The names in `params` that cannot change the speed of a run.
    incidental_params: list[str] = field(default_factory=list)
    overrides: Json = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    # The content of llmb-config_<JOBID>.yaml, except for its job_info.
    settings: Annotated[Json, AfterValidator(_check_settings)] = field(default_factory=dict)
    job_id: _Name | None = None
    earlier_job_ids: list[_Name] = field(default_factory=list)
    # What the scheduler needs, besides the id, to submit, find and watch the job.
    handle: Json = field(default_factory=dict)
    # Where an outside recipe writes, if not here.
    output_dir: _Path | None = None
    # The `submit` that made the run, who typed it, and its --tag.
    batch: str | None = None
    user: str | None = None
    tag: str | None = None
    # What the job asked of its nodes that can change its speed. None if unknown.
    resources: Json | None = None
    # The identity of its job in the batch. None for a rebuilt record.
    batch_job: str | None = None
    # The latest submission's time by `runs.clock`. None for a rebuilt record.
    logical_time: _Time | None = None
    # The figure that `jobs` shows and `tune` ranks by: tokens/s, or the name of a measurement.
    main_metric: str = "tokens_per_s"

    @property
    def order(self) -> float:
        """Greater for a later submission. Compare runs by this, and not by `submitted_at`."""
        return self.submitted_at if self.logical_time is None else self.logical_time


_FIELDS = frozenset(Record.__dataclass_fields__)
# These have defaults, but are always stored, and a guess could hide the job.
_ALWAYS_STORED = frozenset({"job_id", "params", "env"})


def read_record(folder: Path, batch_of: Callable[[Path], str | None] | None = None) -> Record:
    """Read a run directory's record. Raises as `records.read_fields` does.

    `batch_of` looks up the batch of a run whose record does not name one.
    """
    path = f"{folder}/{RECORD_FILE}"  # a Path is slow to make, and `jobs` reads thousands
    stored = records.read_fields(path, SCHEMA_VERSION, MAX_BYTES)
    del stored["schema_version"]
    if batch_of and stored.get("batch") is None:
        stored["batch"] = batch_of(folder)
    record = records.validate(stored, Record, path, strict=True)
    if wrong := _ALWAYS_STORED.difference(stored) or _nested_params(stored):
        raise damaged(path, f"{min(wrong)} is missing or invalid")
    if not _FIELDS.issuperset(stored):
        unknown = ", ".join(sorted(stored.keys() - _FIELDS))[:100]
        raise LaterRelease(
            f"{path} has fields from a later llmb-run ({unknown}). Upgrade to read it."
        )
    if record.output_dir:
        return _follow_install(record, Path(record.output_dir), folder.parents[_DEPTH_IN_INSTALL])
    return record


def unusable_fields(stored: Json) -> set[str]:
    """Return the fields of a stored record that are present and invalid."""
    try:
        records.build(stored, Record, strict=True)
    except ValidationError as error:
        names = {str(problem["loc"][0]) for problem in error.errors() if problem["loc"]}
        return (names & stored.keys()) | _nested_params(stored)
    return _nested_params(stored)


def _nested_params(stored: Json) -> set[str]:
    """Return {"params"} if one is a list or a mapping, which only an outside recipe's may be."""
    params = stored.get("params")
    is_native = stored.get("launcher_type") == NATIVE and isinstance(params, dict)
    if is_native and not {list, dict}.isdisjoint(map(type, stored["params"].values())):
        return {"params"}
    return set()


def _follow_install(record: Record, output_dir: Path, install: Path) -> Record:
    """Point an `output_dir` inside the original install at this install, which may be a copy."""
    cluster_info = record.settings.get("cluster_info")
    if not isinstance(cluster_info, dict):
        cluster_info = {}
    original = cluster_info.get("llmb_install")
    if original == str(install):
        return record
    if isinstance(original, str):
        # A recipe may have reported its directory with the links resolved.
        places = [Path(original), Path(os.path.realpath(original.replace("\0", "")))]
    else:
        # Only an adopted job's record lacks it, and such a job was found under `workloads`.
        places = [
            folder.parents[1]
            for folder in (output_dir, *output_dir.parents)
            if folder.parts[-2:] == ("workloads", record.workload)
        ]
    for place in places:
        if output_dir.is_relative_to(place):
            # If the record is saved, the two must still agree.
            settings = record.settings | {
                "cluster_info": cluster_info | {"llmb_install": str(install)}
            }
            moved = install / output_dir.relative_to(place)
            return replace(record, output_dir=str(moved), settings=settings)
    return record


def write_record(folder: Path, record: Record) -> None:
    """Store a run directory's record."""
    # On one line, since indenting is done in Python and would slow a large batch down.
    stored = json.dumps({"schema_version": SCHEMA_VERSION, **vars(record)})
    write_atomically(folder / RECORD_FILE, stored + "\n")
