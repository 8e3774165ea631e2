"""Sharing an install with a group: while we write there, the umask follows the folder's mode.

Child processes inherit the umask, and sbatch passes it on to the job.
"""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Users outside the group never get write access.
_MAX_GRANTED = stat.S_IRWXG | stat.S_IROTH | stat.S_IXOTH


def shared_access(folder: Path) -> int:
    """Return the group and other permission bits of a shared folder, or 0 if it is not shared.

    A folder is shared if its group can write to it, and new files in it would belong to that group.
    """
    for nearest in (folder, *folder.parents):
        try:
            status = nearest.stat()
        except OSError:
            continue  # it will be created in its parent
        keeps_group = status.st_mode & stat.S_ISGID or status.st_gid == os.getegid()
        # A sticky folder with no setgid bit, such as /tmp, is public rather than shared by a group.
        is_public = status.st_mode & (stat.S_ISVTX | stat.S_ISGID) == stat.S_ISVTX
        if status.st_mode & stat.S_IWGRP and keeps_group and not is_public:
            return status.st_mode & _MAX_GRANTED
        break
    return 0


def open_like_folder(folder: Path, pattern: str) -> None:
    """Give the matching files their folder's permissions. Some libraries ignore the umask."""
    mode = folder.stat().st_mode & 0o666
    for path in folder.glob(pattern):
        # Some file systems, such as a mounted bucket, have no modes to set.
        with suppress(OSError):
            path.chmod(mode)


class _Umask:
    """Manages the process's umask for contexts that may nest or overlap across threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users_umask = 0
        self._granted: dict[object, int] = {}

    def enter(self, key: object, access: int) -> None:
        with self._lock:
            if not self._granted:
                if not access:
                    return
                self._users_umask = os.umask(0o077)
            self._granted[key] = access
            os.umask(self._users_umask & ~access)

    def leave(self, key: object) -> None:
        with self._lock:
            if self._granted.pop(key, None) is not None:
                access = next(reversed(self._granted.values()), 0)
                os.umask(self._users_umask & ~access)


_umask = _Umask()


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Make new files accessible to the folder's group if it is shared. Otherwise do nothing."""
    key = object()
    _umask.enter(key, shared_access(folder))
    try:
        yield
    finally:
        _umask.leave(key)
