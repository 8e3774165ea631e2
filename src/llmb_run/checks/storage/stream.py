"""One stream's reads and writes. It runs in a process of its own, since a mount may hang.

A stream's large file loses its name as soon as its reader has opened it. The file system then frees
it however the job ends.
"""

import contextlib
import errno
import mmap
import os
import random
import shutil
import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from llmb_run.checks.readers.mounts import is_network_type, mount_point_of, mounted
from llmb_run.contract.files import forget_cached

# A file is named PREFIX + TOKEN + "-" + STREAM + "@" + NODE.
PREFIX = ".llmb-storage-"
_SECTOR_WORDS = 512
_SMALL_FILE_BYTES = 4096
_MAX_SMALL_FILES = 2000
# No test leaves one of its files alone for this long.
_LEFTOVER_AFTER_S = 900
# How long a network file system may take to list a file that another node has made.
_VISIBLE_WITHIN_S = 5
# Only Linux has it.
_DIRECT: int = getattr(os, "O_DIRECT", 0)


class Mount(NamedTuple):
    """What a node has at a path."""

    point: str
    type: str
    free_bytes: int
    is_direct: bool


class Done(NamedTuple):
    """The bytes or files that were handled, how many blocks or files were wrong, and when."""

    amount: int
    wrong: int
    seconds: float
    began_at: float


class IoError(NamedTuple):
    """A system call's error."""

    number: int
    text: str


class _Blocks:
    """Makes a file's blocks. They cannot be compressed, and no two sectors are alike."""

    def __init__(self, name: str, buffer: bytearray | mmap.mmap) -> None:
        buffer[:] = random.Random(name).randbytes(len(buffer))
        self._buffer = buffer
        self._stamps = memoryview(buffer).cast("Q")[::_SECTOR_WORDS]

    def block(self, generation: int, number: int) -> bytearray | mmap.mmap:
        self._stamps[:] = array("Q", [generation << 32 | number]) * len(self._stamps)
        return self._buffer


class IoStream:
    def __init__(self, path: str, token: str, node: str, number: int, block_bytes: int) -> None:
        self._folder = Path(path)
        self._start = f"{PREFIX}{token}-{number}@"
        self._node = node
        self._is_first = number == 0
        self._block_bytes = block_bytes
        self._flags = 0
        # The descriptors of the files that have no name, by their writer.
        self._held: dict[str, int] = {}
        # Direct I/O needs buffers that start on a page.
        self._buffers = [mmap.mmap(-1, block_bytes) for _ in range(2)]
        self._own = _Blocks(self._start + node, mmap.mmap(-1, block_bytes))

    def call(self, task: str, *arguments: object) -> Any:
        """Call a method, and return its result or its error."""
        try:
            return getattr(self, task)(*arguments)
        except OSError as error:
            return IoError(error.errno or 0, error.strerror or str(error))

    def create(self) -> Mount:
        """Make this stream's file, with nothing in it."""
        usage = os.statvfs(self._folder)  # this sets off an automount
        table = mounted()
        point = mount_point_of(self._folder.resolve(), table)
        if self._is_first:
            self._remove_leftovers()
        os.close(os.open(self._file(self._node), os.O_RDWR | os.O_CREAT, 0o600))
        try:
            descriptor = os.open(self._file(self._node), os.O_RDWR | _DIRECT)
            try:
                os.pwrite(descriptor, memoryview(self._buffers[0])[: 2**16], 0)
            finally:
                os.close(descriptor)
            self._flags = _DIRECT
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        kind = table[point].type if point else "unknown"
        return Mount(point, kind, usage.f_bavail * usage.f_frsize, bool(self._flags))

    def look(self, count: int, kind: str) -> str:
        """Return the first of the `count` nodes whose file this one sees."""
        deadline = time.monotonic() + _VISIBLE_WITHIN_S * is_network_type(kind)
        while self._is_first:
            names = [path.name for path in self._folder.iterdir()]
            seen = [
                name.removeprefix(self._start) for name in names if name.startswith(self._start)
            ]
            if len(seen) >= count or time.monotonic() > deadline:
                return min([self._node, *seen])
            time.sleep(0.5)
        return self._node

    def hold(self, writer: str) -> None:
        """Open this node's file, and the one that it will read."""
        for node in {self._node, writer}:
            self._held[node] = self._open(node)

    def unlink(self) -> None:
        self._file(self._node).unlink()

    def release(self) -> None:
        """Go back to files with names, for a file system that cannot share one without."""
        while self._held:
            with contextlib.suppress(OSError):
                os.close(self._held.popitem()[1])

    def probe(self) -> None:
        os.statvfs(self._folder)
        self._file(self._node, "probe").mkdir()
        self._file(self._node, "probe").rmdir()

    def empty(self) -> None:
        """Free the file's space, which is no part of a write's time."""
        with self._opened(self._node) as descriptor:
            os.ftruncate(descriptor, 0)
            os.fsync(descriptor)

    def write(self, generation: int, seconds: float, most_blocks: int) -> Done:
        """Write blocks for this long, or until there are that many, and wait for the disk.

        The first block is not counted, since a rate limit lets a burst through after a pause.
        """
        with self._opened(self._node) as descriptor:
            self._write_block(descriptor, generation, 0)
            clock = _Clock()
            count = 0
            while not count or (count + 1 < most_blocks and clock.seconds < seconds):
                count += 1
                self._write_block(descriptor, generation, count)
            os.fsync(descriptor)
        return clock.done(count * self._block_bytes)

    def read(self, writer: str, generation: int, size: int, seconds: float) -> Done:
        """Read a node's file for this long, from its start again if it ends, and check it.

        `size` is what the write counted. Here too, the first block is not counted.
        """
        expected = _Blocks(self._start + writer, bytearray(self._block_bytes))
        blocks = 1 + size // self._block_bytes
        wrong = count = 0

        def differs(number: int, buffer: mmap.mmap, length: int) -> bool:
            return length != len(buffer) or expected.block(generation, number) != buffer

        # One block is checked while the next is read.
        with self._opened(writer) as descriptor, ThreadPoolExecutor(1) as checker:
            clock = _Clock()
            checking: Future[bool] = checker.submit(bool)
            while count < 2 or clock.seconds < seconds:
                number, buffer = count % blocks, self._buffers[count % 2]
                if not number and not self._flags:
                    forget_cached(descriptor)
                length = os.preadv(descriptor, [buffer], number * len(buffer))
                wrong += checking.result()
                checking = checker.submit(differs, number, buffer, length)
                clock = clock if count else _Clock()
                count += 1
            done = clock.done((count - 1) * self._block_bytes)
            return done._replace(wrong=wrong + checking.result())

    def create_files(self, seconds: float) -> Done:
        folder = self._file(self._node, "small")
        folder.mkdir(0o700)
        clock = _Clock()
        count = 0
        while count < _MAX_SMALL_FILES and (not count or clock.seconds < seconds):
            with (folder / str(count)).open("xb", buffering=0) as file:
                file.write(_small_content(folder, count))
                os.fsync(file.fileno())
                forget_cached(file.fileno())
            count += 1
        return clock.done(count)

    def stat_files(self, writer: str, count: int, seconds: float) -> Done:
        folder = self._file(writer, "small")
        return _each(
            count, seconds, lambda n: (folder / str(n)).stat().st_size != _SMALL_FILE_BYTES
        )

    def read_files(self, writer: str, count: int, seconds: float) -> Done:
        folder = self._file(writer, "small")
        return _each(
            count, seconds, lambda n: (folder / str(n)).read_bytes() != _small_content(folder, n)
        )

    def delete_files(self, count: int, seconds: float) -> Done:
        folder = self._file(self._node, "small")
        return _each(count, seconds, lambda n: (folder / str(n)).unlink())

    def _write_block(self, descriptor: int, generation: int, number: int) -> None:
        block = self._own.block(generation, number)
        if os.pwrite(descriptor, block, number * len(block)) < len(block):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if not self._flags:  # or the cache would take more than the time allows
            os.fsync(descriptor)

    def _file(self, node: str, role: str = "") -> Path:
        return self._folder / f"{self._start.replace('@', role + '@')}{node}"

    def _open(self, writer: str) -> int:
        access = os.O_RDWR | os.O_CREAT if writer == self._node else os.O_RDONLY
        return os.open(self._file(writer), access | self._flags, 0o600)

    @contextlib.contextmanager
    def _opened(self, writer: str) -> Iterator[int]:
        if writer in self._held:
            yield self._held[writer]
            return
        descriptor = self._open(writer)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _remove_leftovers(self) -> None:
        """Remove what this user's tests left when their node crashed."""
        for path in self._folder.glob(f"{PREFIX}*@*"):
            with contextlib.suppress(OSError):
                found = path.lstat()
                if found.st_uid == os.getuid() and found.st_mtime < time.time() - _LEFTOVER_AFTER_S:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


class _Clock:
    def __init__(self) -> None:
        self._began_at = time.time()
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def done(self, amount: int) -> Done:
        return Done(amount, 0, self.seconds, self._began_at)


def _small_content(folder: Path, number: int) -> bytes:
    return zlib.crc32(os.fsencode(f"{folder.name}/{number}")).to_bytes(4, "big") * (
        _SMALL_FILE_BYTES // 4
    )


def _each(count: int, seconds: float, handle: Callable[[int], bool | None]) -> Done:
    """Handle files until none is left or the time is up. `handle` returns True for a wrong one."""
    clock = _Clock()
    done = wrong = 0
    while done < count and (not done or clock.seconds < seconds):
        wrong += bool(handle(done))
        done += 1
    return clock.done(done)._replace(wrong=wrong)
