"""Finding and reading the files that may name a path: baselines, job files and scripts.

A reader raises FileNotFoundError if there is no such file, and UserError for any other problem.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import zstandard

from llmb_run.contract.errors import UserError, ignore
from llmb_run.contract.files import damaged, open_stored, parse_json, read_stored_bytes
from llmb_run.contract.sections import Section
from llmb_run.contract.text import MAX_BYTES
from llmb_run.runs.archive import archived_records
from llmb_run.runs.record import Record
from llmb_run.yamlfile import MAX_DEPTH, parse_yaml

ADAPTER_CONFIG = "adapter_config.json"
# In the strings read from a baseline, this marks the id of a run that the baseline was made from.
RUN_ID = re.compile(r"run:([\w-]+)")
_SCRIPTS = (".sh", ".bash", ".sbatch", ".env")
_HEAD_BYTES = 65_536
# These folders can hold millions of files, and users do not keep baselines in them.
_NOT_SEARCHED = (".llmb", ".cache", "acceptance", "cache", "datasets", "images", "tools", "venvs")
_VENV_MARKERS = {"pyvenv.cfg", "conda-meta"}


def entries_in_install(install: Path, repo: Path | None) -> Iterator[os.DirEntry[str]]:
    """Yield the files and links that users have put in an install, outside its run directories."""
    skipped = {str(repo), *(str(install / name) for name in _NOT_SEARCHED)}
    waiting = [install]
    while waiting:
        folder = waiting.pop()
        parts = folder.relative_to(install).parts
        in_workloads = parts[:1] == ("workloads",)
        entries = entries_of(folder)
        if parts and _VENV_MARKERS & {entry.name for entry in entries}:
            continue
        for entry in entries:
            if entry.path in skipped or entry.name.startswith((".git", "llmb-config_")):
                continue
            if not entry.is_dir(follow_symlinks=False):
                yield entry
                if entry.is_symlink() and not in_workloads:
                    yield from entries_of(entry.path)
            # Under workloads/KEY, search only experiments/NAME: skip recipe code and the runs.
            elif not in_workloads or len(parts) in (1, 3) or entry.name == "experiments":
                waiting.append(folder / entry.name)


def entries_of(folder: Path | str) -> list[os.DirEntry[str]]:
    """List a folder. Return an empty list if it is not a folder or cannot be read."""
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (OSError, ValueError):
        return []


def texts_if_referrer(path: Path, any_name: bool = False) -> list[str]:
    """Return a file's strings if it is of a type that passes paths to jobs, which logs are not.

    With `any_name`, a baseline or a job file is recognised by its content, whatever its name.
    """
    name = path.name.lower()
    is_json = name.endswith(".json")
    is_named_baseline = re.search(r"baseline|^base(?![a-z])", name) is not None
    if name.endswith((".yaml", ".yml", *_SCRIPTS)):
        return texts_of_job_file(path)
    if name == ADAPTER_CONFIG:
        return list(texts_in(read_any_json(path)))
    if (is_json and is_named_baseline) or (name.endswith(".zst") and _is_our_archive(path)):
        return texts_of_baseline(path)
    if is_json or ((any_name or is_named_baseline) and os.access(path, os.R_OK) and path.is_file()):
        with open_stored(path) as file:
            head = _decoded(file.read(_HEAD_BYTES))
        if re.match(r'(?is)\s*\{.*"configurations"', head):
            return texts_of_baseline(path)
        if len(head) < _HEAD_BYTES and re.search(r'(?m)(^ +tasks|"tasks") *:', head):
            return texts_of_job_file(path)
    return []


def texts_of_baseline(path: Path) -> list[str]:
    """Return the strings in the configurations of a report, hand-written baseline or archive."""
    if path.suffix.lower() == ".zst":
        return _texts_of_archive(path)
    data = read_any_json(path)
    if not isinstance(data, dict) or "runs" in data:  # a history has configurations too
        return []
    parts = {key.strip().lower(): value for key, value in data.items()}
    configurations = parts.get("configurations")
    texts = list(texts_in([configurations, parts.get("comment")]))
    for configuration in configurations if isinstance(configurations, list) else []:
        if isinstance(configuration, dict):
            texts += (f"run:{run_id}" for run_id in texts_in(configuration.get("run_ids")))
    return texts


def texts_of_job_file(path: Path) -> list[str]:
    """Return the values of a YAML file, or the lines of a script or other text file."""
    if path.name.lower().endswith(_SCRIPTS):
        with open_stored(path) as file:  # an installer's script may end in a binary payload
            text = _decoded(file.read(MAX_BYTES)).partition("\0")[0]
    else:
        text = _decoded(read_stored_bytes(path))
        with contextlib.suppress(UserError):  # invalid YAML is searched line by line instead
            return list(texts_in(parse_yaml(text, path, repeats_to_depth=MAX_DEPTH)))
        if "\0" in text:
            raise damaged(path, "it is not text")
    return [line for line in text.splitlines() if "/" in line]


def record_texts(record: Record) -> Iterator[str]:
    """Yield the strings in a run's parameters and variables."""
    return texts_in([record.params, record.overrides, record.env])


def texts_in(data: object) -> Iterator[str]:
    """Yield every string in nested lists and mappings, and the keys that may be paths."""
    waiting = [data]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            yield from (key for key in value if "/" in key)
            if isinstance(value, Section):  # a job file may repeat a header
                waiting += (entry for _, _, entry in value.entries)
            else:
                waiting += value.values()


def read_any_json(path: Path) -> object:
    try:
        return parse_json(read_stored_bytes(path))
    except ValueError as error:
        raise damaged(path, error) from None


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def _is_our_archive(path: Path) -> bool:
    with open_stored(path) as file:
        try:
            head = zstandard.ZstdDecompressor().stream_reader(file).read(_HEAD_BYTES)
        except zstandard.ZstdError as error:
            raise damaged(path, error) from None
    return not head or b"/experiments/" in head or b"llmb-archive" in head


def _texts_of_archive(path: Path) -> list[str]:
    open_stored(path).close()  # rejects a pipe, which would block
    with archived_records(path, ignore) as records:
        # A record that was damaged when it was archived adds no configuration to the baseline.
        runs = [*records.runs, *(damage.run for damage in records.damaged if damage.run)]
    return [text for run in runs for text in (f"run:{run.record.id}", *record_texts(run.record))]
