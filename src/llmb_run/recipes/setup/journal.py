"""The journal of what an installer has changed, from which a failed update is undone.

Each change is entered before it is made. So any later process can undo it, wherever the installer
died.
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
from llmb_run.contract.files import to_json
from llmb_run.contract.reading import damaged
from llmb_run.recipes.setup import backup
from llmb_run.recipes.setup_record import SetupRecord, update_marker, work_folder

# The owner of the changes to the tree of recipes, which all recipes share. No key is empty.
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
    # replace: where the new file goes back to, so that it need not be fetched again.
    source: str | None = None
    # undone: the number of the entry.
    undoes: int | None = None
    # setting: its place in the config.
    keys: list[str] = field(default_factory=list)


class Journal:
    """The changes of one run of `llmb-install`. Their owner is a recipe's key, or TREE."""

    def __init__(self, install: Path) -> None:
        self._install = install
        self._folder = work_folder(install)
        self._path = self._folder / "journal.jsonl"
        # How many things this process has replaced, so that a step can tell whether it did.
        self.replacements = 0

    def replace(
        self,
        owner: str,
        new: Path | None,
        target: Path,
        keep_as: Path | None = None,
        goes_back: bool = False,
    ) -> Path | None:
        """Rename `new` to `target`, or with None remove that. Return where the old one now is.

        It is deleted once the update has succeeded, unless `keep_as` gives it a place.
        """
        old = (keep_as or _hidden_name(target)) if os.path.lexists(target) else None
        entry = _JournalEntry(
            "replace",
            owner,
            self._relative(target),
            old=self._relative(old) if old else None,
            keeps_old=keep_as is not None,
            source=self._relative(new) if new and goes_back else None,
        )
        self._enter(entry)
        self.replacements += 1
        # With a second link to the old file, a job that opens the target always finds one.
        if old and (new is None or _is_folder(new) or not _link(target, old)):
            target.rename(old)
        if new:
            new.replace(target)
        return old

    def put(self, owner: str, new: Path, target: Path, keep_as: Path | None = None) -> Path | None:
        """As `replace`. But what takes nothing's place harms nothing, and so is never undone."""
        if os.path.lexists(target):
            return self.replace(owner, new, target, keep_as)
        new.rename(target)
        return None

    def add(self, owner: str, path: Path) -> None:
        """Have a path that is about to be made removed again if the update fails."""
        self._enter(_JournalEntry("replace", owner, self._relative(path)))
        self.replacements += 1

    def preserve(self, owner: str, path: Path) -> None:
        """Keep the content of a small file that is about to be overwritten."""
        copy = _hidden_name(path)
        shutil.copyfile(path, copy)
        self.replace(owner, copy, path)

    def set_value(self, config: Path, keys: Sequence[str], value: str) -> None:
        """Change a setting of the config that all recipes share."""
        old = stored_value(config, keys)
        self._enter(_JournalEntry("setting", TREE, self._relative(config), old, keys=list(keys)))
        set_value(config, keys, value)

    def back_up(self, owner: str, folder: Path, is_venv: bool = False) -> None:
        """Keep the files of a folder that tasks may change. See `backup.take`."""
        store = self._folder / uuid.uuid4().hex
        backup.take(folder, store, is_venv)
        self._enter(_JournalEntry("backup", owner, self._relative(folder), self._relative(store)))

    def remove_on_success(self, owner: str, path: Path) -> None:
        self._enter(_JournalEntry("scratch", owner, self._relative(path)))

    def exempt(self, folder: Path) -> None:
        """Keep the tree's changes inside this folder in any case, as nothing there has worked."""
        self._enter(_JournalEntry("exempt", TREE, self._relative(folder)))

    def begin(self, key: str, folder: Path) -> None:
        """Tie the tree's changes inside a recipe's folder to that recipe's success."""
        self._enter(_JournalEntry("begin", key, self._relative(folder)))

    def mark_changing(self, key: str) -> None:
        """Have `submit` refuse the recipe until its update is committed or undone."""
        update_marker(self._install, key).touch()

    def commit(self, owner: str) -> None:
        """Make the owner's changes final. A recipe needs the shared files of its tree too."""
        self._enter(_JournalEntry("commit", owner))
        if owner != TREE:
            update_marker(self._install, owner).unlink(missing_ok=True)

    def undo(self, key: str) -> list[str]:
        """Undo a recipe's own changes now, so that the next recipe starts from what worked."""
        entries = self._entries()
        return [
            note
            for number, entry in _open(entries)
            if entry.owner == key
            for note in self._undo(number, entry)
        ]

    def close(self) -> list[str]:
        """Undo what is not committed, and drop the old copies of the rest. Return what to tell."""
        entries = self._entries()
        committed = {entry.owner for entry in entries if entry.kind == "commit"}
        # Whether the tree's changes stay, by folder. The innermost decides.
        stays = {
            Path(entry.path): entry.owner in committed for entry in entries if entry.kind == "begin"
        }
        stays |= {Path(entry.path): True for entry in entries if entry.kind == "exempt"}
        notes = []
        for number, entry in _open(entries):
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
            if entry.source and (self._install / entry.source).parent.is_dir():
                self._take_back(entry, path, self._install / entry.source)
            if entry.old is None:
                remove(path)
            # With no old file, the change was never made.
            elif os.path.lexists(self._install / entry.old):
                _put_back(self._install / entry.old, path)
        # Undoing must work on a full disk, which may be why the update has failed.
        with suppress(OSError):
            self._enter(_JournalEntry("undone", entry.owner, undoes=number))
        return notes

    def _take_back(self, entry: _JournalEntry, path: Path, source: Path) -> None:
        if entry.old is None or os.path.lexists(self._install / entry.old):
            _link(path, source)

    def _restore(self, key: str, folder: Path, store: Path) -> Iterator[str]:
        rejects = rejects_folder(self._install, key)
        restored, lost = backup.restore(folder, store, rejects / self._relative(folder).lstrip("/"))
        if restored:
            yield (
                f"The tasks of {key} had changed {restored} file(s) in {folder}, which are "
                f"restored. Their changed versions are in {rejects}."
            )
        if lost:
            record = SetupRecord.load(self._install, key)
            record.finished = None
            record.save()
            yield f"{key} cannot be submitted until its set-up succeeds: {lost}"

    def _finish(self, entry: _JournalEntry) -> None:
        if entry.kind == "scratch":
            remove(self._install / entry.path)
        elif entry.kind == "replace" and entry.old and not entry.keeps_old:
            remove(self._install / entry.old)

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self._install) if path.is_relative_to(self._install) else path)

    def _enter(self, entry: _JournalEntry) -> None:
        with self._path.open("a") as file:
            # It starts its own line, in case a full disk has cut the last one short.
            file.write("\n" + to_json(entry))
            file.flush()
            os.fsync(file.fileno())

    def _entries(self) -> list[_JournalEntry]:
        lines = self._path.read_text(errors="replace").splitlines() if self._path.exists() else []
        try:
            # A line that was cut short belongs to a change that was never made.
            return [_JournalEntry(**json.loads(line)) for line in lines if line.endswith("]}")]
        except (TypeError, ValueError) as error:
            raise damaged(self._path, error) from None


def rejects_folder(install: Path, key: str) -> Path:
    """Return where the files go that the tasks of a failed update had changed."""
    return work_folder(install).with_name(f"{key}.failed")


@contextmanager
def draft(target: Path) -> Iterator[Path]:
    """Give a folder in which to make the target. What is not renamed out of it is removed.

    So are the drafts that a killed installer has left.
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
    """Delete a file, a link or a folder, as far as this user may. A link is not followed."""
    if _is_folder(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def _open(entries: Sequence[_JournalEntry]) -> list[tuple[int, _JournalEntry]]:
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
    """Make a hard link. False for a folder, and where the file system or the owner forbids it."""
    try:
        os.link(path, link, follow_symlinks=False)
    except OSError:
        return False
    return True
