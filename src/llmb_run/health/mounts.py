"""Finds file systems that are missing, stale, hung, read-only or full. It writes to none."""

import errno
import os
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmb_run.checks.readers.mounts import is_network_type, listed_in_fstab, mount_point_of, mounted
from llmb_run.contract.records.measurement import UNREAD, Reporter

# Every job writes to these.
SCRATCH = ("/tmp", "/dev/shm")
_DISKS = ("ext3", "ext4", "xfs", "btrfs", "zfs")
# A file system is full below both of these.
_MIN_FREE_SHARE, _MIN_FREE_BYTES = 0.01, 2**30
_HUNG_AFTER_S = 1
# The errors of a stale handle, a dead FUSE daemon, an evicted client and a failed disk.
_BROKEN = (
    errno.ESTALE,
    errno.ENOTCONN,
    errno.ESHUTDOWN,
    errno.EHOSTDOWN,
    errno.ETIMEDOUT,
    errno.EIO,
)
_REMOUNT = "Check its server or disk, and mount it again."


@dataclass(frozen=True)
class NeededMount:
    """A mount point that jobs cannot do without."""

    path: str
    is_written: bool = True

    @classmethod
    def parse(cls, text: str) -> "NeededMount":
        """Read `DIR`, or `DIR:ro` for one that may be read-only."""
        path = text.removesuffix(":ro")
        return cls(os.path.abspath(path), path == text)  # noqa: PTH100 (it must not touch the mount)


@dataclass(frozen=True)
class _MountProblem:
    text: str
    action: str = _REMOUNT
    # Whether the other nodes have it too, so that draining this one would not help.
    is_shared: bool = False


_NOT_MOUNTED = _MountProblem("is not mounted", "Mount it.")


def check_mounts(needed: Sequence[NeededMount], deadline: float, reporter: Reporter) -> None:
    """Fail the problems of the needed mounts and the scratch folders, and warn of others'."""
    if mounted():
        _MountCheck(needed, reporter).run(deadline)
    else:
        reporter.note(UNREAD, {"mounts": "/proc/self/mountinfo is unreadable"})


class _MountCheck:
    def __init__(self, needed: Sequence[NeededMount], reporter: Reporter) -> None:
        self._reporter = reporter
        self._mounted = mounted()
        self._fstab = listed_in_fstab()
        self._vital = {item.path: item for item in (*map(NeededMount, SCRATCH), *needed)}
        # Looking at an automount would mount it, which only a needed one is worth.
        listed = (path for path in self._fstab if not self._is_automount(path))
        self._mount_points = dict.fromkeys([*(item.path for item in needed), *listed])
        self._answers = queue.SimpleQueue[tuple[str, _MountProblem | Exception | None]]()

    def run(self, deadline: float) -> None:
        # Bind mounts of one file system share its device.
        others = {
            entry.device: path
            for path, entry in reversed(self._mounted.items())
            if entry.type in _DISKS or is_network_type(entry.type)
        }
        waiting = dict.fromkeys([*self._vital, *self._mount_points, *others.values()])
        for path in waiting:
            threading.Thread(target=self._ask, args=(path,), daemon=True).start()
        began = time.monotonic()
        while waiting:
            try:
                path, answer = self._answers.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                break
            del waiting[path]
            if isinstance(answer, Exception):
                self._reporter.note(UNREAD, {path: answer})
            elif answer:
                self._flag(path, answer)
        waited_s = deadline - began
        for path in waiting:
            if waited_s < _HUNG_AFTER_S:
                self._reporter.note(UNREAD, {path: "the time limit was too short to tell"})
            else:
                self._flag(path, _MountProblem(f"has not answered for {waited_s:.1f} s"))

    def _is_automount(self, path: str) -> bool:
        return path in self._mounted and self._mounted[path].type == "autofs"

    def _flag(self, path: str, problem: _MountProblem) -> None:
        self._reporter.flag(
            "mount",
            f"{self._reporter.node}: {path} {problem.text}.",
            severity="fail" if path in self._vital and not problem.is_shared else "warn",
            action=problem.action,
        )

    def _ask(self, path: str) -> None:
        answer: _MountProblem | Exception | None
        try:
            answer = self._problem_of(path)
        except FileNotFoundError as error:
            answer = _NOT_MOUNTED if path in self._mount_points else error
        except OSError as error:
            is_broken = error.errno in _BROKEN
            answer = _MountProblem(f"cannot be used: {error.strerror}") if is_broken else error
        except Exception as error:  # or else it would be taken for a hang
            answer = error
        self._answers.put((path, answer))

    def _problem_of(self, path: str) -> _MountProblem | None:
        usage = os.statvfs(path)  # this sets off an automount, so the table is read after it
        real = Path(path).resolve(strict=True)
        table = mounted() if path in self._vital else self._mounted
        if path in self._mount_points and str(real) not in table:
            return _NOT_MOUNTED
        entry = table.get(mount_point_of(real, table))
        listed = self._fstab.get(path) or self._fstab.get(str(real))
        vital = self._vital.get(path)
        if (listed and "ro" in listed.options) or (vital and not vital.is_written):
            return None
        if entry and entry.has_turned_read_only:
            return _MountProblem("has turned read-only")
        if usage.f_flag & os.ST_RDONLY:
            return _MountProblem("is read-only") if vital or listed else None
        if lack := _lack_in(usage):
            is_shared = bool(entry and is_network_type(entry.type))
            return _MountProblem(lack, "Free some space.", is_shared)
        return None


def _lack_in(usage: os.statvfs_result) -> str | None:
    free = usage.f_bavail * usage.f_frsize
    if usage.f_bavail < _MIN_FREE_SHARE * usage.f_blocks and free < _MIN_FREE_BYTES:
        return f"is full, with {free // 2**20} MiB free"
    return "has no free inodes" if usage.f_files and not usage.f_favail else None
