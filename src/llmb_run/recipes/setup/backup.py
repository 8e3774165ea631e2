"""Backing up a folder before an update's tasks run, since a task may change any file in place.

Small files are copied. Large ones get a hard link, which takes no space and survives a task that
deletes or replaces them, but not one that writes into them.
"""

import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from llmb_run.contract.files import MB
from llmb_run.runs import records

_INDEX_FILE = "index.json"
_MAX_FILES = 200_000
_MAX_COPIED_FILE_BYTES = 64 * MB
_MAX_COPIED_BYTES = 1024 * MB
# Files that jobs and the installer write. The first patterns apply only at the top of the folder.
_LEFT_OUT_AT_TOP = ("experiments", "slurm-*.out", "llmb-config_*.yaml")
_LEFT_OUT = ("__pycache__", ".git", "*.replaced-*", ".*.old-*", ".*.partial-*", ".*.update-*")


@dataclass(frozen=True)
class _BackupIndex:
    # Each file's signature, in the order of the numbered copies. None if there were too many files.
    files: dict[str, list[int]] | None
    is_venv: bool


def take(folder: Path, store: Path, is_venv: bool) -> None:
    """Back up the folder's files in `store`.

    Package installers replace a venv's files and never write into them, so links are enough there.
    An added library changes how a venv behaves, so `restore` also removes new files from one.
    """
    store.mkdir()
    names = list(itertools.islice(_files(folder), _MAX_FILES + 1))
    files = None
    if len(names) <= _MAX_FILES:
        files = {name: signature for name in names if (signature := _signature(folder / name))}
        budget = 0 if is_venv else _MAX_COPIED_BYTES
        # The smallest first, so that the budget covers as many files as it can.
        files = dict(sorted(files.items(), key=lambda item: item[1]))
        for number, (name, (size, *_)) in enumerate(files.items()):
            budget -= size
            # `restore` reports any file that has changed and has no backup.
            with suppress(OSError):
                if size <= _MAX_COPIED_FILE_BYTES and budget > 0:
                    shutil.copy2(folder / name, store / str(number), follow_symlinks=False)
                else:
                    os.link(folder / name, store / str(number), follow_symlinks=False)
    records.save(store / _INDEX_FILE, _BackupIndex(files, is_venv), durable=True)


def restore(folder: Path, store: Path, rejects: Path) -> tuple[int, str | None]:
    """Restore the files that were changed or deleted, and move the changed versions to `rejects`.

    Return how many were restored, and a message if the folder could not be fully restored.
    """
    index = records.load(store / _INDEX_FILE, _BackupIndex)
    files = index.files
    if files is None:
        return 0, f"{folder} has over {_MAX_FILES:,} files, too many to back up."
    restored = 0
    lost = None
    if index.is_venv:
        for name in set(_files(folder)) - files.keys():
            try:
                _reject(folder / name, rejects / name)
                restored += 1
            except OSError as error:
                lost = f"a task added {folder / name}, which cannot be moved: {error.strerror}."
            # Python would import an empty folder as a package.
            shutil.rmtree((folder / name).with_name("__pycache__"), ignore_errors=True)
            with suppress(OSError):
                os.removedirs((folder / name).parent)
    for number, (name, signature) in enumerate(files.items()):
        path = folder / name
        kept = store / str(number)
        if _signature(path) == signature:
            continue
        if _signature(kept) != signature:
            lost = f"a task changed {path}, which could not be backed up."
            continue
        try:
            _reject(path, rejects / name)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(kept, path)
            restored += 1
        except OSError as error:
            lost = f"a task changed {path}, which cannot be restored: {error.strerror}."
    return restored, lost


def _reject(path: Path, place: Path) -> None:
    if os.path.lexists(path):
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, place)


def _files(folder: Path) -> Iterator[str]:
    """Yield the relative names of the files and links, without following a link."""
    for parent, folders, names in os.walk(folder):
        patterns = _LEFT_OUT + (_LEFT_OUT_AT_TOP if parent == str(folder) else ())
        inside = Path(parent).relative_to(folder)
        folders[:] = [name for name in folders if not any(fnmatch(name, p) for p in patterns)]
        yield from (str(inside / name) for name in folders if Path(parent, name).is_symlink())
        yield from (str(inside / n) for n in names if not any(fnmatch(n, p) for p in patterns))


def _signature(path: Path) -> list[int] | None:
    """Return the size, time and mode of a file or a link, or None for anything else."""
    try:
        status = path.lstat()
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISLNK(status.st_mode):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_mode]
