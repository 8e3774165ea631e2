"""The run directories of an install, and the logical clock that orders them."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

from llmb_run.contract.errors import LaterRelease, UserError, suggest
from llmb_run.contract.files import Unreadable
from llmb_run.runs.record import RECORD_FILE, Record, read_record
from llmb_run.runs.run import Run

_JOB_FILE = re.compile(
    r"(state|exit|result)\.json|events(-\d+)?\.jsonl|llmb-config_.+\.yaml|.+\.out|run\.json\..+"
)
# The names that the launcher gives to folders at each level.
_WORKLOAD_NAME = re.compile(r"[a-z]+_[^.]+(\.\d[^.]*)*")
_EXPERIMENT_NAME = re.compile(r".+_gpus\d+")
_RUN_NAME = re.compile(r"\d+")
# KEY/experiments/NAME/NUMBER
_LINK_PARTS = 4


@dataclass(frozen=True)
class Damage:
    """A run directory, or a folder of them, that cannot be read."""

    path: Path
    # Names the file, what is wrong with it, and the fix.
    message: str
    # Set if run.json could be read. Do not access its `result`.
    run: Run | None = None
    # A later release wrote it, or we are not allowed to read it. It must not be replaced.
    may_be_sound: bool = False
    # The folder has no run.json at all.
    is_lost: bool = False


@dataclass(frozen=True)
class Records:
    """What an install or an archive holds: its runs, the oldest first, and what cannot be read."""

    runs: list[Run] = field(default_factory=list)
    damaged: list[Damage] = field(default_factory=list)


class RunCache(Protocol):
    """A cache that already has some of the runs, so that `Store.load` can skip them."""

    # The `output_dir` of each run that it has taken and whose record names one.
    output_dirs: set[Path]

    def take(self, folder: Path) -> bool:
        """Return whether the cache handles this run directory. It never takes a damaged one."""


class Store:
    """Makes and finds the run directories under an install's `workloads`."""

    def __init__(self, install: Path) -> None:
        self.install = install
        self.private = install / ".llmb"
        self._last_number: dict[Path, int] = {}
        self._batch_links = _BatchLinks(self.private / "batches")

    def workload_dir(self, key: str) -> Path:
        return self.install / "workloads" / key

    def free_dirs(self, key: str, experiment: str, first: int = 1) -> Iterator[Path]:
        """Unused run directories, in the order in which they get used. Creates nothing."""
        parent = self.workload_dir(key) / "experiments" / experiment
        if parent not in self._last_number:
            self._last_number[parent] = _last_number(parent)
        for number in itertools.count(max(first, self._last_number[parent] + 1)):
            self._last_number[parent] = number
            yield parent / f"{number:04}"

    def create(self, record: Record, first: int = 1) -> Run:
        """Make a run's directory. It is new even if another launcher is running."""
        for folder in self.free_dirs(record.workload, f"{record.name}_gpus{record.scale}", first):
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                folder.mkdir()
            except FileExistsError:  # mkdir lets only one launcher win
                continue
            break
        return Run(folder, record)

    def load(self, warn: Callable[[str], None], cache: RunCache | None = None) -> Records:
        """Every run, the oldest first. A damaged one is reported and hides no other."""
        runs = []
        damaged: list[Damage] = []
        for folder in self._run_folders(damaged):
            if cache and cache.take(folder):
                continue
            found = load_run(folder, self.batch_of)
            if isinstance(found, Damage):
                damaged.append(found)
            elif found:
                runs.append(found)
        if damaged:
            # The folder of a job that has its record elsewhere needs none.
            outputs = {run.output_dir for run in runs if run.record.output_dir}
            if cache:
                outputs |= cache.output_dirs
            damaged = [item for item in damaged if not (item.is_lost and item.path in outputs)]
        damaged.sort(key=lambda item: item.path)
        for item in damaged:
            warn(item.message)
        runs.sort(key=lambda run: run.record.order)
        return Records(runs, damaged)

    def batch_of(self, run_dir: Path) -> str | None:
        """The id of the batch that has a link to this run directory, if any has."""
        return self._batch_links.batch_of(run_dir)

    def _run_folders(self, damaged: list[Damage]) -> Iterator[Path]:
        for workload in _subfolders(self.install / "workloads", _WORKLOAD_NAME, damaged):
            for experiment in _subfolders(workload / "experiments", _EXPERIMENT_NAME, damaged):
                yield from _subfolders(experiment, _RUN_NAME, damaged)


class _BatchLinks:
    """Finds a run's batch by the batches' links, which are read only if a record needs them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def batch_of(self, run_dir: Path) -> str | None:
        if not self._links:
            return None
        links = self._links.get(run_dir.parts[-_LINK_PARTS:])
        if not links:
            return None
        # A directory that was discarded or deleted may have been used again by another batch.
        newest = max(links, key=_time_of_link) if len(links) > 1 else links[0]
        return newest.rsplit("/", 2)[1]

    @cached_property
    def _links(self) -> dict[tuple[str, ...], list[str]]:
        """By the end of their targets. Paths are text here, for speed."""
        links: dict[tuple[str, ...], list[str]] = {}
        for batch in _entries(str(self._folder)):
            for entry in _entries(batch.path):
                # Resuming reports a damaged batch. Here it only leaves a run without one.
                if entry.name != "batch.json":
                    with contextlib.suppress(OSError):
                        target = os.readlink(entry.path)  # noqa: PTH115
                        key = tuple(target.split("/")[-_LINK_PARTS:])
                        links.setdefault(key, []).append(entry.path)
        return links


def _time_of_link(link: str) -> int:
    return os.lstat(link).st_mtime_ns


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def load_run(
    folder: Path, batch_of: Callable[[Path], str | None] | None = None
) -> Run | Damage | None:
    """The run in a folder, or what is wrong with its record. None if there is no run."""
    try:
        return Run(folder, read_record(folder, batch_of))
    except FileNotFoundError:
        return _without_record(folder, batch_of)
    except (LaterRelease, Unreadable) as error:
        return Damage(folder, f"Skipped a run: {error}", may_be_sound=True)
    except UserError as error:
        return Damage(folder, f"Skipped a run: {error} `llmb-run jobs rebuild` may recover it.")


def is_job_file(name: str) -> bool:
    """Whether a run directory has a file of this name only once its job has been submitted."""
    return _JOB_FILE.fullmatch(name) is not None


def _without_record(
    folder: Path, batch_of: Callable[[Path], str | None] | None
) -> Run | Damage | None:
    """Distinguish a run that has lost its record from one that is being made or discarded."""
    if not folder.name.isdecimal():
        return None  # an outside recipe's folder
    try:
        names = [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return None
    except OSError as error:
        return _unreadable_folder(folder, error)
    if not any(map(is_job_file, names)):
        return None
    if os.path.lexists(folder / RECORD_FILE):  # its launcher was quick
        return load_run(folder, batch_of)
    message = (
        f"Skipped a run: {folder} has a job's files but no {RECORD_FILE}. Restore that, run "
        "`llmb-run jobs rebuild`, or remove the folder."
    )
    return Damage(folder, message, is_lost=True)


def with_results(records: Records, warn: Callable[[str], None]) -> Records:
    """Read each run's result, and list the runs whose result cannot be read as damaged."""
    readable = Records(damaged=list(records.damaged))
    for run in records.runs:
        try:
            _ = run.result
        except UserError as error:
            job_id = run.record.job_id
            message = f"Skipped job {job_id}: {error}"
            may_be_sound = isinstance(error, LaterRelease | Unreadable)
            if not may_be_sound:
                message += f" `llmb-run jobs refresh {job_id}` rebuilds it."
            readable.damaged.append(Damage(run.dir, message, run, may_be_sound))
            warn(message)
        else:
            readable.runs.append(run)
    return readable


def find(runs: Sequence[Run], job_id: str) -> Run:
    """The run with this job id or run id. Schedulers reuse ids, so it is the latest such run."""
    for run in reversed(runs):
        if job_id in (run.record.job_id, run.record.id, *run.record.earlier_job_ids):
            return run
    hint = ""
    if not job_id.isdecimal():
        hint = suggest(job_id, [run.record.job_id or "" for run in runs])
    raise UserError(f"No job has the id {job_id}.{hint} `llmb-run jobs` lists them.")


def _subfolders(parent: Path, our_names: re.Pattern[str], damaged: list[Damage]) -> list[Path]:
    """The folders in a folder. Whatever may hide runs is added to `damaged`.

    A file or a link counts only under one of our names: recipes and users keep others there.
    """
    try:
        with os.scandir(parent) as scan:
            entries = list(scan)
    except OSError as error:
        if not isinstance(error, FileNotFoundError) or parent.is_symlink():
            damaged.append(_unreadable_folder(parent, error))
        return []
    folders = []
    for entry in entries:
        path = parent / entry.name
        try:
            if entry.is_dir():
                folders.append(path)
            elif our_names.fullmatch(entry.name):
                entry.stat()
                problem = "a file has taken a folder's place. Restore it or remove it."
                damaged.append(Damage(path, f"Skipped the runs in {path}: {problem}"))
        except OSError as error:
            if not isinstance(error, FileNotFoundError) or entry.is_symlink():
                damaged.append(_unreadable_folder(path, error))
    return folders


def _unreadable_folder(path: Path, error: OSError) -> Damage:
    if isinstance(error, PermissionError):
        fix = "Check its owner and mode."
    else:
        fix = "Restore it or remove it."
    problem = "a broken link" if isinstance(error, FileNotFoundError) else error.strerror
    message = f"Skipped the runs in {path}: it cannot be read ({problem}). {fix}"
    return Damage(path, message, may_be_sound=True)


def _last_number(parent: Path) -> int:
    """The highest number of a run directory. A file or a link in the place of one counts."""
    try:
        names = [path.name for path in parent.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return 0
    return max((int(name) for name in names if name.isdecimal()), default=0)


def next_logical_time(store: Store) -> float:
    """The time in seconds, or just after the install's latest submission if that is later.

    Each reading is an empty file that is named by its microsecond. A launcher adds its own before
    it removes older ones, so the latest is never lost, and no lock is needed.
    """
    folder = store.private / "clock"
    folder.mkdir(parents=True, exist_ok=True)
    earlier = [path for path in folder.iterdir() if path.name.isdecimal()]
    microseconds = max([time.time_ns() // 1000, *(int(path.name) + 1 for path in earlier)])
    (folder / str(microseconds)).touch()
    for path in earlier:
        with contextlib.suppress(OSError):  # another launcher's, or removed by one
            path.unlink()
    return microseconds / 1e6
