"""Keeping a copy of a tree of recipes at `llmb_repo` in the install, where their scripts expect it.

Tasks write into the copy, and users edit it. So a manifest lists what was copied, and an update
touches only the files that have changed in the source.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import aside_name
from llmb_run.recipes.setup.journal import TREE, Journal, draft
from llmb_run.runs import records

_COPY_NAME = "llmb_repo"
_MANIFEST = ".llmb-copy.json"
_LEFT_OUT = (".git", ".venv", "__pycache__", _MANIFEST)


@dataclass(frozen=True)
class _CopyManifest:
    source: str
    # The digest of each file as it was copied.
    files: dict[str, str | None] = field(default_factory=dict)
    # During an update, for each file that it changes: its digest before, and as last copied.
    changes: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)


def copy_of(install: Path) -> Path:
    """Return where an install has its recipes."""
    return install / _COPY_NAME


def copy_tree(source: Path, install: Path, journal: Journal, warn: Warn) -> None:
    """Make the install's copy of the tree, or bring it up to date."""
    copy = copy_of(install)
    source = source.resolve()
    if source == copy.resolve():
        return
    if source == install.resolve() or source.is_relative_to(copy.resolve()):
        raise UserError(f"{source} cannot be copied to {copy}. Keep the recipes in another folder.")
    files = {
        str(path.relative_to(source)): _digest(path) for path in _files(source, install.resolve())
    }
    if (copy / _MANIFEST).exists() and not copy.is_symlink():
        _update(source, copy, files, journal, warn)
        return
    with draft(copy) as drafts:
        new = drafts / _COPY_NAME
        new.mkdir()
        for name in files:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            _copy_file(source / name, new / name)
        records.save(new / _MANIFEST, _CopyManifest(str(source), files))
        if kept := journal.put(TREE, new, copy, aside_name(copy)):
            warn(f"Replaced {copy}. The old one is {kept}.")


def settle_manifest(install: Path) -> None:
    """After an update, restore the manifest entries of files that were left or rolled back."""
    copy = copy_of(install)
    if not (copy / _MANIFEST).exists() or copy.is_symlink():
        return
    manifest = records.load(copy / _MANIFEST, _CopyManifest)
    if manifest.changes:
        for name, (present, copied) in manifest.changes.items():
            if _digest(copy / name) == present:
                manifest.files[name] = copied
        files = {name: digest for name, digest in manifest.files.items() if digest}
        records.save(copy / _MANIFEST, _CopyManifest(manifest.source, dict(files)))


def _update(
    source: Path, copy: Path, files: dict[str, str | None], journal: Journal, warn: Warn
) -> None:
    copied = records.load(copy / _MANIFEST, _CopyManifest).files
    changes = {}
    # Deleted files come first, since a new folder may have the name of one.
    for name in [*(copied.keys() - files.keys()), *files]:
        present = _digest(copy / name)
        wanted = files.get(name)
        if present and present != wanted and wanted == copied.get(name):
            warn(f"{copy / name} has local edits, which were kept. Delete it to get a new copy.")
        elif present != wanted:
            changes[name] = (present, copied.get(name))
    records.save(copy / _MANIFEST, _CopyManifest(str(source), files, changes))
    for name, (present, last_copied) in changes.items():
        target = copy / name
        is_edited = present is not None and present != last_copied
        # A folder at the file's path may contain the work of a task or the user.
        keeps_old = is_edited or (present is None and target.is_dir())
        with draft(target) as drafts:
            new = _copy_file(source / name, drafts / target.name) if files.get(name) else None
            kept = journal.replace(TREE, new, target, aside_name(target) if keeps_old else None)
        if is_edited:
            warn(f"{target} had local edits. The edited version is {kept}.")


def _files(source: Path, install: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(source, onerror=fail):
        inside = [Path(folder, name) for name in folders if name not in _LEFT_OUT]
        yield from (path for path in inside if path.is_symlink())
        # Skip any install that is inside the tree.
        folders[:] = [p.name for p in inside if p != install and not (p / ".llmb").exists()]
        yield from (Path(folder, name) for name in names if name not in _LEFT_OUT)


def _digest(path: Path) -> str | None:
    """Return a hash of a file's content and executable bit, or None if there is no file."""
    if path.is_symlink() and not path.is_file():
        return f"link to {os.path.realpath(path)}"
    if not path.is_file():
        return None
    digest = hashlib.sha256(b"x" if path.stat().st_mode & 0o100 else b"-")
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _copy_file(original: Path, new: Path) -> Path:
    if original.is_file():
        # Do not copy the source's mode, which may be read-only or exclude the install's group.
        new.touch(0o777 if original.stat().st_mode & 0o100 else 0o666)
        shutil.copyfile(original, new)
    else:
        new.symlink_to(os.path.realpath(original))
    return new
