"""A run's large files (checkpoints, models and traces), and removing them atomically."""

import fnmatch
import itertools
import os
import re
import stat
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmb_run.runs.run import Run

Kind = Literal["checkpoints", "models", "traces", "snapshots"]

# In a run directory, or beside the snapshots. It holds the note below, and what is being deleted.
PRUNED_DIR = ".pruned"
_MOUNT_TABLE = Path("/proc/self/mountinfo")
_NOTE = "checkpoints.txt"
_FOLDERS: dict[Kind, tuple[str, ...]] = {
    "checkpoints": ("checkpoints",),
    # An adapter that was trained on random weights is useless without them.
    "models": ("model", "random_base"),
}
# The folders that another job may read.
RESULT_FOLDERS = frozenset(name for names in _FOLDERS.values() for name in names)
_TRACE_FOLDERS = ("torch_profile", "nsys_profile")
_TRACES = ("*.pt.trace.json", "*.pt.trace.json.gz", "*.nsys-rep", "*.qdstrm")
# Only the patterns that an archive leaves out in any folder.
_RECIPE_TRACES = ("*.pt.trace.json", "*_trace.json", "*.nsys-rep")


@dataclass(frozen=True)
class Usage:
    """What some files and folders hold. Links are not followed."""

    bytes: int
    modified_at: float
    # Why they cannot all be deleted from here.
    obstacle: str | None


def paths_of(run: Run, kind: Kind) -> list[Path]:
    """The files or folders of this kind that a native run has."""
    if kind != "traces":
        paths = (run.dir / name for name in _FOLDERS.get(kind, ()))
        return [path for path in paths if path.is_dir() or path.is_symlink()]
    paths_found = []
    for folder in (run.dir / name for name in _TRACE_FOLDERS):
        if folder.is_symlink():
            paths_found.append(folder)
        else:
            paths_found += [path for pattern in _TRACES for path in folder.glob(pattern)]
    return sorted(paths_found)


def paths_of_recipe(output_dir: Path, kind: Kind) -> list[Path]:
    """Like `paths_of`, for an outside recipe's folder, which may have any layout."""
    found = []
    for folder, folders, names in os.walk(output_dir):
        if kind == "checkpoints" and "checkpoints" in folders:
            found.append(Path(folder, "checkpoints"))
        if kind == "traces":
            traces = {name for pattern in _RECIPE_TRACES for name in fnmatch.filter(names, pattern)}
            found += [Path(folder, name) for name in traces]
        folders[:] = set(folders) - {"checkpoints", "code", PRUNED_DIR}
    return sorted(found)


def has_checkpoint(run: Run) -> bool:
    return any(run.dir.glob("checkpoints/step-*"))


def pruning_note(run: Run) -> Path:
    """The file that says that a run's checkpoints have been pruned, or are about to be."""
    return run.dir / PRUNED_DIR / _NOTE


def usage_of(paths: Sequence[Path]) -> Usage:
    size = 0
    modified_at = 0.0
    obstacle = None
    for top in paths:
        if top.is_symlink():
            obstacle = f"{top.name} is a link to {top.readlink()}"
        elif not os.access(top.parent, os.W_OK):
            obstacle = f"you may not write to {top.parent}"
        device = top.parent.stat().st_dev
        waiting = [top]
        while waiting:
            path = waiting.pop()
            status = path.lstat()
            modified_at = max(modified_at, status.st_mtime)
            if path.is_symlink() or not path.is_dir():
                size += status.st_size
            elif status.st_dev != device:
                obstacle = f"{path} is on another file system"
            elif not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                obstacle = f"you may not write to {path}"
            else:
                waiting += path.iterdir()
    return Usage(size, modified_at, obstacle)


class Boundary:
    """Where an install ends: at any link, and at any mount."""

    def __init__(self, install: Path) -> None:
        self._real = os.path.realpath(install)
        self._starts = (install.parts, Path(self._real).parts)
        self._device = install.stat().st_dev
        # A bind mount may be of the same file system, so only this table shows it.
        inside = f"{self._real}/"
        self._mounts = [
            path.removeprefix(inside) for path in _mount_points() if path.startswith(inside)
        ]

    def why_outside(self, path: Path) -> str | None:
        """Why deleting this path, or moving it to the trash, could reach beyond the install."""
        start = next((top for top in self._starts if path.parts[: len(top)] == top), ())
        parts = path.parts[len(start) :]
        if not start or ".." in parts:
            return "it is outside the install"
        steps = list(itertools.accumulate((*parts[:-1], PRUNED_DIR), "{}/{}".format))
        for step in steps:
            place = f"{self._real}/{step}"
            try:
                status = os.lstat(place)
            except FileNotFoundError:
                break
            if stat.S_ISLNK(status.st_mode):
                return f"it is reached by a link: {step} leads to {Path(place).readlink()}"
            if status.st_dev != self._device:
                return f"{step} is on another file system"
        for mount in self._mounts:
            if mount in steps or f"{mount}/".startswith("/".join((*parts, ""))):
                return f"{mount} is on another file system"
        return None


def _mount_points() -> Iterator[str]:
    if _MOUNT_TABLE.exists():  # only Linux has it
        for line in _MOUNT_TABLE.read_bytes().splitlines():
            name = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4])
            yield os.fsdecode(name)


def move_to_trash(folder: Path, kind: Kind) -> Path:
    """Move a folder away in one step, so that nobody sees it half deleted."""
    trash = folder.parent / PRUNED_DIR / f"{kind}-{uuid.uuid4().hex}"
    trash.parent.mkdir(exist_ok=True)
    return folder.rename(trash)


def trash_in(parent: Path, kind: Kind) -> Iterator[Path]:
    """What an interrupted prune has left of this kind, in a run directory or among snapshots."""
    trash = parent / PRUNED_DIR
    if trash.is_dir() and not trash.is_symlink():
        yield from sorted(trash.glob(f"{kind}-*"))
