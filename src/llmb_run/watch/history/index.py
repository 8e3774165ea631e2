"""A cache of finished runs' samples, so that `history` need not read their files again.

An entry is valid only while the run's files are unchanged. A run that has since been modified,
damaged or removed is therefore always seen as it is now.
"""

import contextlib
import gzip
import os
import time
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from llmb_run import __version__
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import open_stored, write_atomically
from llmb_run.contract.records.result import RESULT_FILE
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.run import STATE_FILE, Run
from llmb_run.runs.store import Store, load_run
from llmb_run.watch.history import samples
from llmb_run.watch.history.samples import Conditions, RunSample, RunSummary, Sampler

# A file this new could change again within its time stamp's resolution, and look the same.
SETTLES_S = 2
# The files that a finished run's sample is made from.
_SOURCES = (RECORD_FILE, STATE_FILE, RESULT_FILE)


@dataclass(frozen=True)
class _CachedSample:
    signature: str
    # A position in `_Content.conditions`.
    conditions: int
    run: RunSummary
    output_dir: str | None


@dataclass(frozen=True)
class _Content:
    made_by: str
    conditions: list[Conditions]
    # By run directory.
    entries: dict[str, _CachedSample]


class SampleCache:
    """Loads finished runs as samples, from the cache if it can, so that `Store.load` skips them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # One for each user, since each may be allowed to read different runs.
        self._path = store.private / f"history-{os.getuid()}.json.gz"
        self._old = _read(self._path)
        self._settled_ns = time.time_ns() - SETTLES_S * 10**9
        self._entries: dict[str, _CachedSample] = {}
        self._positions: dict[Conditions, int] = {}
        self._has_changed = False
        self.sampler = Sampler(self._old.conditions)
        self.samples: list[RunSample] = []
        self.output_dirs: set[Path] = set()

    def take(self, folder: Path) -> bool:
        """Add a finished run's sample. Return False for an unfinished or damaged run."""
        name = str(folder)
        signature = self._signature(name)
        if signature is None:
            return False
        entry = self._old.entries.get(name)
        if entry and entry.signature == signature:
            sample = RunSample(self._old.conditions[entry.conditions], entry.run)
            output_dir = entry.output_dir
        elif run := self._finished_run(folder):
            sample = self.sampler.sample(run)
            output_dir = run.record.output_dir
            self._has_changed = True
        else:
            return False
        position = self._positions.setdefault(sample.conditions, len(self._positions))
        self._entries[name] = _CachedSample(signature, position, sample.run, output_dir)
        self.samples.append(sample)
        if output_dir:
            self.output_dirs.add(Path(output_dir))
        return True

    def save(self) -> None:
        """Write the cache. If that fails, the next `history` simply reads the runs again."""
        if not self._has_changed and len(self._entries) == len(self._old.entries):
            return
        content = _Content(_this_code(), list(self._positions), self._entries)
        # ValueError is for text that is not valid UTF-8.
        with contextlib.suppress(OSError, ValueError):
            data = gzip.compress(_adapter().dump_json(content), compresslevel=1)
            self._path.parent.mkdir(exist_ok=True)
            write_atomically(self._path, data.decode(errors="surrogateescape"), mode=0o600)

    def _signature(self, folder: str) -> str | None:
        """Return text that any write, rename or chmod changes, or None if it is unreliable."""
        signature = ""
        for name in _SOURCES:
            path = f"{folder}/{name}"
            try:
                status = os.stat(path)  # noqa: PTH116  (a Path is slow to make)
            except OSError:
                if name != RESULT_FILE or os.path.lexists(path):
                    return None
                continue
            if status.st_ctime_ns > self._settled_ns:
                return None
            signature += f"{status.st_ino} {status.st_size} {status.st_ctime_ns} "
        return signature

    def _finished_run(self, folder: Path) -> Run | None:
        """Return the run if it is readable and its job's state is final."""
        run = load_run(folder, self._store.batch_of)
        if not isinstance(run, Run) or not run.status.ended or run.status.requeueable:
            return None
        try:
            _ = run.result
        except UserError:
            return None
        return run


def _read(path: Path) -> _Content:
    """Read the cache. It is empty if the file is missing, damaged or from another build."""
    with (
        contextlib.suppress(OSError, UserError, EOFError, zlib.error, ValueError),
        open_stored(path) as file,
    ):
        if os.fstat(file.fileno()).st_uid == os.getuid():
            content = _adapter().validate_json(gzip.decompress(file.read()))  # it has a checksum
            if content.made_by == _this_code():
                return content
    return _Content(_this_code(), [], {})


def _this_code() -> str:
    """Return an id of this build. Two builds of one version may make samples differently."""
    return f"{__version__} {Path(samples.__file__).stat().st_ctime_ns}"


@cache
def _adapter() -> TypeAdapter[_Content]:
    return TypeAdapter(_Content)
