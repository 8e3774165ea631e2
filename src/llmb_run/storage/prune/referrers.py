"""Remembering the baselines and job files that an install has used, wherever they are.

`prune` keeps what they refer to. Each has a note in `.llmb/referrers`.
"""

import contextlib
import hashlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmb_run.contract.errors import SystemFailure, UserError, Warn
from llmb_run.contract.paths import user_path
from llmb_run.runs import records
from llmb_run.runs.store import Store
from llmb_run.storage.prune.files import RUN_ID, texts_of_baseline, texts_of_job_file
from llmb_run.storage.prune.paths import words_in

Kind = Literal["baseline", "job file"]
_READERS = {"baseline": texts_of_baseline, "job file": texts_of_job_file}
_RUN_PATH = re.compile(r"[\w./${}~*-]*_gpus\d+[\w./*-]*")


@dataclass(frozen=True)
class ReferrerNote:
    """A file, and what it referred to when it was last used."""

    kind: Kind
    path: str
    used_at: float
    # The file's size and time, which show whether it has changed since.
    stamp: str
    # Paths and run ids only, so that no secret is stored.
    names: list[str]

    def texts(self, path: Path, recent: float) -> list[str]:
        """Return the file's current strings. Raise UserError or OSError if it cannot be read."""
        try:
            path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            # With its folder gone too, it may be on another node or in a CI workspace.
            may_exist_elsewhere = not path.parent.is_dir() and self.used_at > recent
            return self.names if may_exist_elsewhere else []
        except PermissionError:
            return self.names  # it is in another user's folder
        is_unchanged = path.exists() and self.stamp == _stamp_of(path)
        # An archive is slow to unpack.
        if is_unchanged and (path.suffix.lower() == ".zst" or not os.access(path, os.R_OK)):
            return self.names
        return _READERS[self.kind](path)


def remember(store: Store | None, kind: Kind, path: object, warn: Warn) -> None:
    """Remember a file that was used or written. Do nothing without a store or a real path."""
    if store is None or not isinstance(path, Path):
        return
    path = user_path(path)
    # If the file itself is a link, it may be pointed at another later.
    path = Path(os.path.realpath(path.parent), path.name)
    if path.parts[1:2] in (("dev",), ("proc",)):
        path = Path(os.path.realpath(path))  # /dev/stdout is a different file in each process
    # A pipe is gone once it is read. A user with read-only access cannot store a note.
    if not path.is_file() or not os.access(store.install, os.W_OK):
        return
    name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    note_file = _folder(store) / f"{name}.json"
    try:
        stamp = _stamp_of(path)
        note = ReferrerNote(
            kind, str(path), time.time(), stamp, _names(kind, path, stamp, note_file)
        )
        note_file.parent.mkdir(parents=True, exist_ok=True)
        records.save(note_file, note)
    except (UserError, OSError) as error:
        problem = SystemFailure.of(error) if isinstance(error, OSError) else error
        warn(f"`prune` will not know about {path}: {problem}")


def note_files(store: Store) -> list[Path]:
    return sorted(_folder(store).glob("[!.]*.json"))


def read_note(path: Path) -> ReferrerNote:
    return records.load(path, ReferrerNote, "Remove it, and use its baseline again.")


def _names(kind: Kind, path: Path, stamp: str, note_file: Path) -> list[str]:
    with contextlib.suppress(UserError):  # a lost or damaged note is replaced
        if (earlier := read_note(note_file)).stamp == stamp:
            return earlier.names
    words = {word for text in set(_READERS[kind](path)) for word in words_in(text)}
    return sorted(filter(_is_name, words))


def _is_name(word: str) -> bool:
    if RUN_ID.fullmatch(word) or _RUN_PATH.fullmatch(word):
        return True
    return "/" in word and os.path.lexists(os.path.expanduser(os.path.expandvars(word)))  # noqa: PTH111


def _stamp_of(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _folder(store: Store) -> Path:
    return store.private / "referrers"
