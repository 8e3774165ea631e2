"""run.json: what the launcher knows of a run when it submits it."""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

from pydantic_core import from_json

from llmb_run.contract.errors import LaterRelease, UserError
from llmb_run.contract.files import Json, read_json, write_atomically
from llmb_run.contract.json_types import fits, required_fields, wrong_fields
from llmb_run.contract.reading import MB, damaged, parse_json
from llmb_run.contract.records.spec import NATIVE
from llmb_run.contract.secrets.masking import masked_overrides, masked_texts, secret_values
from llmb_run.runs.tags import masked_tag

SCHEMA_VERSION = 1
RECORD_FILE = "run.json"
MAX_BYTES = 4 * MB
# The install's place among the parents of INSTALL/workloads/KEY/experiments/NAME/NUMBER.
_DEPTH_IN_INSTALL = 4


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
    # The identity of its job in the batch. None in an older record.
    batch_job: str | None = None
    # The latest submission's time by `runs.clock`. None in an older or an adopted record.
    logical_time: float | None = None

    @property
    def order(self) -> float:
        """Greater for a later submission. Compare runs by this, and not by `submitted_at`."""
        return self.submitted_at if self.logical_time is None else self.logical_time


_FIELDS = frozenset(Record.__dataclass_fields__)
# The last three have defaults, but every release stores them, and a guess could hide the job.
_REQUIRED = frozenset({*required_fields(Record), "job_id", "params", "env"})
_SCALARS = frozenset({str, int, float, bool, NoneType})
_YEAR_9000 = 2.2e11


def read_record(folder: Path, batch_of: Callable[[Path], str | None] | None = None) -> Record:
    """Read a run directory's record. Raises as `read_stored` does.

    `batch_of` gives the batch of a run whose record is older than that field.
    """
    stored = read_stored(folder, RECORD_FILE)
    del stored["schema_version"]
    if wrong := _REQUIRED.difference(stored) or unusable_fields(stored):
        raise damaged(folder / RECORD_FILE, f"{min(wrong)} is missing or has an impossible value")
    if not _FIELDS.issuperset(stored):
        raise LaterRelease(
            f"{folder / RECORD_FILE} has fields of a later llmb-run "
            f"({', '.join(sorted(stored.keys() - _FIELDS))[:100]}). Upgrade to read it."
        )
    if batch_of and stored.get("batch") is None:
        stored["batch"] = batch_of(folder)
    _mask_secrets(stored)
    if stored.get("output_dir"):
        _follow_install(stored, folder.parents[_DEPTH_IN_INSTALL])
    return Record(**stored)


def unusable_fields(stored: Json) -> list[str]:
    """The fields of a stored record that have a value which no release writes."""
    wrong = wrong_fields(stored, Record)
    for name, is_possible in _VALUE_TESTS.items():
        if stored.get(name) is not None and name not in wrong and not is_possible(stored[name]):
            wrong.append(name)
    # Those of an outside recipe may also be lists.
    is_native = stored.get("launcher_type") == NATIVE and "params" not in wrong
    if is_native and not _SCALARS.issuperset(map(type, stored.get("params", {}).values())):
        wrong.append("params")
    return wrong


def _is_name(text: str) -> bool:
    """Whether it can be part of a file's name."""
    return 0 < len(text) < 200 and "/" not in text and text.isprintable()


def _are_settings(settings: Json) -> bool:
    """Of these, only the images are ever read."""
    containers = settings.get("container_info", {})
    return isinstance(containers, dict) and fits(containers.get("images") or [], _TEXTS)


_TEXTS = list[str]
_VALUE_TESTS: dict[str, Callable[[Any], bool]] = {
    "scale": lambda scale: 0 < scale < 2**31,
    "submitted_at": lambda seconds: 0 <= seconds < _YEAR_9000,
    "logical_time": lambda seconds: 0 <= seconds < _YEAR_9000,
    "scheduler": _is_name,
    "job_id": _is_name,
    "earlier_job_ids": lambda job_ids: all(map(_is_name, job_ids)),
    "settings": _are_settings,
    "output_dir": lambda path: "\0" not in path,
}


def secrets_in_clear(folder: Path, listed: Collection[str] = ()) -> set[str]:
    """The secrets that an earlier release left in a run's record, which its logs may repeat."""
    try:
        stored = read_stored(folder, RECORD_FILE)
    except (UserError, OSError):
        return set()
    given = [stored.get(name) for name in ("env", "overrides")]
    return {
        value for part in given if isinstance(part, dict) for value in secret_values(part, listed)
    }


def _mask_secrets(stored: Json) -> None:
    """An older record has some kinds of secrets in clear, which no output may repeat."""
    if stored["env"]:
        stored["env"] = masked_texts(stored["env"])
    if overrides := stored.get("overrides"):
        stored["overrides"] = masked_texts(overrides)
        stored["params"] |= masked_overrides(stored["params"], overrides)
    if tag := stored.get("tag"):
        stored["tag"] = masked_tag(tag)
    # A resume writes these to a new llmb-config file.
    job_config = stored.get("settings", {}).get("job_config")
    for name in ("env_overrides", "model_overrides") if isinstance(job_config, dict) else ():
        if job_config.get(name) and isinstance(job_config[name], dict):
            job_config[name] = masked_texts(job_config[name])


def _follow_install(stored: Json, install: Path) -> None:
    """Point an `output_dir` that lay inside the install at this one, which may be a copy."""
    output_dir = Path(stored["output_dir"])
    settings = stored.setdefault("settings", {})
    cluster_info = settings.get("cluster_info")
    if not isinstance(cluster_info, dict):
        cluster_info = {}
    original = cluster_info.get("llmb_install")
    if original == str(install):
        return
    if isinstance(original, str):
        # A recipe may have reported its directory with the links resolved.
        places = [Path(original), Path(os.path.realpath(original.replace("\0", "")))]
    else:
        # Only an adopted job's record lacks it, and such a job was found under `workloads`.
        places = [
            folder.parents[1]
            for folder in (output_dir, *output_dir.parents)
            if folder.parts[-2:] == ("workloads", stored["workload"])
        ]
    for place in places:
        if output_dir.is_relative_to(place):
            stored["output_dir"] = str(install / output_dir.relative_to(place))
            # If the record is saved, the two must still agree.
            settings["cluster_info"] = cluster_info | {"llmb_install": str(install)}
            return


def write_record(folder: Path, record: Record) -> None:
    """Store a run directory's record."""
    # On one line, since indenting is done in Python and would slow a large batch down.
    stored = json.dumps({"schema_version": SCHEMA_VERSION, **vars(record)})
    write_atomically(folder / RECORD_FILE, stored + "\n")


def read_stored(folder: Path, name: str) -> Json:
    """Read run.json, state.json or exit.json.

    Raises FileNotFoundError if there is none, and UserError for anything that is wrong with it:
    LaterRelease or Unreadable where the file may be sound.
    """
    # `jobs` reads three for each run, where pathlib and json would take most of its time.
    return read_json(f"{folder}/{name}", SCHEMA_VERSION, _parse, MAX_BYTES)


def _parse(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:
        return parse_json(data)  # also takes a byte order mark, and bytes that were not UTF-8
