"""The journal of an installer's changes, which is used to undo a failed update.

Each change is recorded before it is made, so a later process can undo it no matter when the
installer died.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from llmb_run.config.cluster.edit import set_value, stored_value
from llmb_run.contract.files import damaged, to_json
from llmb_run.recipes.setup import backup
from llmb_run.recipes.setup_record import (
    SetupRecord,
    load_record,
    record_path,
    setup_folder,
    update_marker,
    work_folder,
)
from llmb_run.runs import records

# The owner of the changes to the tree of recipes, which all recipes share. No recipe has this key.
TREE = ""


@dataclass(frozen=True)
class _JournalEntry:
    """One line of the journal. Paths are relative to the install, which may be copied or moved."""

    kind: Literal["replace", "setting", "backup", "scratch", "exempt", "begin", "commit", "undone"]
    owner: str
    path: str = ""
    # replace: where the old file is, or None if there was none. setting: the old value.
    # backup: where the backup is.
    old: str | None = None
    # replace: the old file stays even if the update succeeds.
    keeps_old: bool = False
    # replace: where to return the new file on undo, so that it need not be downloaded again.
    source: str | None = None
    # undone: the number of the entry.
    undoes: int | None = None
    # setting: its nested keys in the config.
    keys: list[str] = field(default_factory=list)


class Journal:
    """The changes of one run of `llmb-install`. Their owner is a recipe's key, or TREE."""

    def __init__(self, install: Path) -> None:
        self._install = install
        self._folder = work_folder(install)
        self._path = self._folder / "journal.jsonl"
        # The number of replacements so far, so that a step can tell whether it made any.
        self.replacements = 0

    def replace(
        self,
        owner: str,
        new: Path | None,
        target: Path,
        keep_as: Path | None = None,
        returns_on_undo: bool = False,
    ) -> Path | None:
        """Rename `new` to `target`, or remove `target` if `new` is None. Return the old one's path.

        The old one is deleted when the update succeeds, unless `keep_as` says where to keep it.
        """
        old = (keep_as or _hidden_name(target)) if os.path.lexists(target) else None
        entry = _JournalEntry(
            "replace",
            owner,
            self._relative(target),
            old=self._relative(old) if old else None,
            keeps_old=keep_as is not None,
            source=self._relative(new) if new and returns_on_undo else None,
        )
        self._write(entry)
        self.replacements += 1
        # Link the old file if possible, so that the target exists at every moment for running jobs.
        if old and (new is None or _is_folder(new) or not _link(target, old)):
            target.rename(old)
        if new:
            new.replace(target)
        return old

    def put(self, owner: str, new: Path, target: Path, keep_as: Path | None = None) -> Path | None:
        """Like `replace`, but a target that did not exist is harmless and is never undone."""
        if os.path.lexists(target):
            return self.replace(owner, new, target, keep_as)
        new.rename(target)
        return None

    def add(self, owner: str, path: Path) -> None:
        """Record a path that is about to be created, so that a failed update removes it."""
        self._write(_JournalEntry("replace", owner, self._relative(path)))
        self.replacements += 1

    def preserve(self, owner: str, path: Path) -> None:
        """Back up a small file that is about to be overwritten."""
        copy = _hidden_name(path)
        shutil.copyfile(path, copy)
        self.replace(owner, copy, path)

    def set_value(self, config: Path, keys: Sequence[str], value: str) -> None:
        """Change a setting of the config that all recipes share."""
        old = stored_value(config, keys)
        self._write(_JournalEntry("setting", TREE, self._relative(config), old, keys=list(keys)))
        set_value(config, keys, value)

    def back_up(self, owner: str, folder: Path, is_venv: bool = False) -> None:
        """Back up a folder that tasks may change. See `backup.take`."""
        store = self._folder / uuid.uuid4().hex
        backup.take(folder, store, is_venv)
        self._write(_JournalEntry("backup", owner, self._relative(folder), self._relative(store)))

    def remove_on_success(self, owner: str, path: Path) -> None:
        self._write(_JournalEntry("scratch", owner, self._relative(path)))

    def exempt(self, folder: Path) -> None:
        """Keep the tree's changes in this folder even on failure: nothing in it worked before."""
        self._write(_JournalEntry("exempt", TREE, self._relative(folder)))

    def begin(self, key: str, folder: Path) -> None:
        """Keep the tree's changes in a recipe's folder only if that recipe's set-up succeeds."""
        self._write(_JournalEntry("begin", key, self._relative(folder)))

    def mark_changing(self, key: str) -> None:
        """Make `submit` refuse the recipe until its update is committed or undone."""
        update_marker(self._install, key).touch()

    def commit(self, owner: str) -> None:
        """Make the owner's changes final. This also keeps the tree's shared files."""
        self._write(_JournalEntry("commit", owner))
        if owner != TREE:
            update_marker(self._install, owner).unlink(missing_ok=True)

    def undo(self, key: str) -> list[str]:
        """Undo a recipe's own changes now, so that the next recipe starts from a working state."""
        entries = self._entries()
        return [
            note
            for number, entry in _not_undone(entries)
            if entry.owner == key
            for note in self._undo(number, entry)
        ]

    def close(self) -> list[str]:
        """Undo uncommitted changes, and delete the old copies of the rest. Return any warnings."""
        entries = self._entries()
        committed = {entry.owner for entry in entries if entry.kind == "commit"}
        # For each folder, whether the tree's changes in it are kept. The innermost one decides.
        stays = {
            Path(entry.path): entry.owner in committed for entry in entries if entry.kind == "begin"
        }
        stays |= {Path(entry.path): True for entry in entries if entry.kind == "exempt"}
        notes = []
        for number, entry in _not_undone(entries):
            is_final = entry.owner in committed
            if entry.owner == TREE:
                path = Path(entry.path)
                decisions = (stays[folder] for folder in (path, *path.parents) if folder in stays)
                is_final = next(decisions, bool(committed))
            if is_final:
                self._finish(entry)
            else:
                notes += self._undo(number, entry)
        self._path.unlink(missing_ok=True)
        return notes

    def _undo(self, number: int, entry: _JournalEntry) -> list[str]:
        path = self._install / entry.path
        notes: list[str] = []
        if entry.kind == "setting":
            set_value(path, entry.keys, entry.old)
        elif entry.kind == "backup":
            notes += self._restore(entry.owner, path, self._install / str(entry.old))
        elif entry.kind == "replace":
            old = self._install / entry.old if entry.old else None
            # If the old file was never moved aside, the change was never made.
            if old is None or os.path.lexists(old):
                if entry.source:
                    _link(path, self._install / entry.source)
                if old:
                    _put_back(old, path)
                else:
                    remove(path)
        # Undoing must work on a full disk, which may be why the update failed.
        with suppress(OSError):
            self._write(_JournalEntry("undone", entry.owner, undoes=number))
        return notes

    def _restore(self, key: str, folder: Path, store: Path) -> Iterator[str]:
        rejects = rejects_folder(self._install, key)
        restored, lost = backup.restore(folder, store, rejects / self._relative(folder).lstrip("/"))
        if restored:
            yield (
                f"Restored {restored} file(s) in {folder} that the tasks of {key} had changed. "
                f"The changed versions are in {rejects}."
            )
        if lost:
            record = load_record(self._install, key) or SetupRecord({}, None)
            record.finished = None
            records.save(record_path(self._install, key), record, durable=True)
            yield f"{key} cannot be submitted until its set-up succeeds: {lost}"

    def _finish(self, entry: _JournalEntry) -> None:
        if entry.kind == "scratch":
            remove(self._install / entry.path)
        elif entry.kind == "replace" and entry.old and not entry.keeps_old:
            remove(self._install / entry.old)

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self._install) if path.is_relative_to(self._install) else path)

    def _write(self, entry: _JournalEntry) -> None:
        with self._path.open("a") as file:
            # Start with a line break, in case a full disk truncated the previous line.
            file.write("\n" + to_json(entry))
            file.flush()
            os.fsync(file.fileno())

    def _entries(self) -> list[_JournalEntry]:
        lines = self._path.read_text(errors="replace").splitlines() if self._path.exists() else []
        try:
            # A truncated line belongs to a change that was never made.
            return [_JournalEntry(**json.loads(line)) for line in lines if line.endswith("]}")]
        except (TypeError, ValueError) as error:
            raise damaged(self._path, error) from None


def rejects_folder(install: Path, key: str) -> Path:
    """Return the folder that keeps the files changed by the tasks of a failed update."""
    return setup_folder(install) / f"{key}.failed"


@contextmanager
def draft(target: Path) -> Iterator[Path]:
    """Yield a temporary folder next to the target, in which to build it.

    The folder is removed afterwards, and so are any that a killed installer left behind.
    """
    prefix = f".{target.name}.partial-"
    target.parent.mkdir(parents=True, exist_ok=True)
    for path in target.parent.iterdir():
        if path.name.startswith(prefix):
            remove(path)
    folder = target.with_name(prefix + uuid.uuid4().hex)
    folder.mkdir()
    try:
        yield folder
    finally:
        remove(folder)


def remove(path: Path) -> None:
    """Delete a file, a link or a folder, as far as permissions allow. A link is not followed."""
    if _is_folder(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def _not_undone(entries: Sequence[_JournalEntry]) -> list[tuple[int, _JournalEntry]]:
    """Return the changes that have not been undone, with their numbers, the latest first."""
    undone = {entry.undoes for entry in entries}
    return [
        (number, entry)
        for number, entry in reversed(list(enumerate(entries)))
        if number not in undone and entry.kind in ("replace", "setting", "backup", "scratch")
    ]


def _put_back(old: Path, path: Path) -> None:
    discarded = path.with_name(f".{path.name[:50]}.undone")
    if _is_folder(old) or _is_folder(path):
        remove(discarded)
        with suppress(FileNotFoundError):
            path.rename(discarded)
    old.replace(path)
    # A rename between two links to one file leaves both.
    old.unlink(missing_ok=True)
    remove(discarded)


def _hidden_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.old-{uuid.uuid4().hex[:8]}")


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _link(path: Path, link: Path) -> bool:
    """Make a hard link. Return False if that fails, as it does for a folder."""
    try:
        os.link(path, link, follow_symlinks=False)
    except OSError:
        return False
    return True
