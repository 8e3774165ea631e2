"""Checkpoints on disk: their names, and writing and reading them at the disk's rate.

The files are in torch.distributed.checkpoint's own format, so its tools can read them.
"""

import io
import os
import shutil
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from llmb_run.contract.files import Json, forget_cached, write_json

PROGRESS_FILE = "progress.json"
_WHOLE = "step-"
# A checkpoint that is being written or deleted.
_INCOMPLETE = "incomplete"
_PIECE_BYTES = 64 * 2**20
# With one, the disk would idle while each tensor is unpacked and copied.
_READING_THREADS = 4


class CheckpointFolder:
    """A run's checkpoints. One is valid only while it has the name `step-N`."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "checkpoints"

    def latest(self) -> Path | None:
        return max(self._path.glob(f"{_WHOLE}*"), key=_step_of, default=None)

    def named(self, step: int) -> Path:
        return self._path / f"{_WHOLE}{step}"

    def draft(self, step: int) -> Path:
        # If the name were reused, an NFS client's cache could still lead to the renamed folder.
        return self._path / f"{_INCOMPLETE}-{step}"

    def commit(self, step: int, progress: Json) -> None:
        """Name a draft whose files are all synced. Only then do the older ones lose their names."""
        draft = self.draft(step)
        write_json(draft / PROGRESS_FILE, progress, durable=True)
        _sync_folder(draft)
        older = list(self._path.glob(f"{_WHOLE}*"))
        draft.rename(self.named(step))
        _sync_folder(self._path)
        _sync_folder(self._path.parent)
        for folder in older:
            folder.rename(self.draft(_step_of(folder)))

    def remove_incomplete(self) -> list[Path]:
        """Delete all but the valid checkpoints, while no save runs. Returns those that stay."""
        folders = list(self._path.glob(f"{_INCOMPLETE}*"))
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        return [folder for folder in folders if folder.exists()]


def size_of(folder: Path) -> int:
    """Return the bytes in a checkpoint's files."""
    return sum(path.stat().st_size for path in folder.iterdir())


def syncing_writer(folder: Path, is_on_host: bool = False) -> dcp.FileSystemWriter:
    """Return a writer whose files are on the disk when it closes them.

    It has one thread, since older releases of torch lose the errors of any others.
    """
    writer = dcp.FileSystemWriter(folder, sync_files=False)
    writer.fs = _SyncingFileSystem()
    if is_on_host:
        writer.per_thread_copy_ahead = 0  # or it would use the GPU's stream
    return writer


class _SyncingFileSystem(FileSystem):
    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Generator[io.IOBase, None, None]:
        # torch.load never checks the checksums, and they cost as much as the write.
        had_checksums = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(False)
        try:
            with _SyncingFile(io.FileIO(path, mode)) as file:
                yield file
        finally:
            torch.serialization.set_crc32_options(had_checksums)


class _SyncingFile(io.BufferedWriter):
    """Sends its data to the disk as it comes. The kernel would wait for the fsync at the end."""

    _unsent_bytes = 0

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _PIECE_BYTES):
            self._unsent_bytes += super().write(view[start : start + _PIECE_BYTES])
            if self._unsent_bytes >= _PIECE_BYTES:
                self._leave_page_cache()
        return len(view)

    def close(self) -> None:
        if self.closed:
            return
        try:
            self.flush()
            os.fsync(self.fileno())
            self._leave_page_cache()
        finally:
            super().close()

    def _leave_page_cache(self) -> None:
        """Start writing the dirty pages, and free the others, which would evict the data set."""
        self._unsent_bytes = 0
        forget_cached(self.fileno())


@contextmanager
def reading_ahead(folder: Path, rank: int) -> Iterator[None]:
    """Keep the disk busy during the block, by reading the rank's own file into the page cache.

    In the same layout as before, the rank needs all that it wrote.
    """
    has_ended = threading.Event()

    def read() -> None:
        piece = bytearray(2**20)
        # If the load needs this file, it reports any error.
        with suppress(OSError), (folder / f"__{rank}_0.distcp").open("rb", buffering=0) as file:
            while not has_ended.is_set() and file.readinto(piece):
                pass

    threading.Thread(target=read, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


class ParallelReader(dcp.FileSystemReader):
    """Reads a rank's tensors in the order in which they are stored, as a few streams at once."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__(folder)
        self._device = device

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        read = super().read_data
        if self._device.type not in ("cpu", "cuda"):  # their tensors may not be thread-safe
            return read(plan, planner)

        def read_part(items: list[dcp.ReadItem]) -> None:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            read(replace(plan, items=items), planner).wait()

        with ThreadPoolExecutor(_READING_THREADS) as threads:
            list(threads.map(read_part, self._parts(plan.items)))
        done = torch.futures.Future[None]()
        done.set_result(None)
        return done

    def _parts(self, items: Iterable[dcp.ReadItem]) -> list[list[dcp.ReadItem]]:
        """Split the items into runs of neighbours with about equal bytes."""
        placed = [(self.storage_data[item.storage_index], item) for item in items]
        placed.sort(key=lambda pair: (pair[0].relative_path, pair[0].offset))
        total = sum(place.length for place, _ in placed)
        parts: list[list[dcp.ReadItem]] = [[] for _ in range(_READING_THREADS)]
        before = 0
        for place, item in placed:
            parts[before * _READING_THREADS // (total + 1)].append(item)
            before += place.length
        return parts


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix(_WHOLE))


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
