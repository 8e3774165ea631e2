"""Reads the kernel's table of mounts, and fstab. Neither touches a file system that may hang."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmb_run.checks.readers import sysfs

_NETWORK = re.compile(
    r"nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|wekafs|panfs|virtiofs|9p|glusterfs|fuse(\..*)?"
)


@dataclass(frozen=True)
class MountEntry:
    """A line of the kernel's table of mounts, or of fstab."""

    type: str
    options: list[str]
    # The file system's own, which all its mounts share.
    shared_options: Sequence[str] = ()
    device: str = ""

    @property
    def has_turned_read_only(self) -> bool:
        """After an error, the kernel changes the file system and leaves its mounts as they are."""
        return "emergency_ro" in self.shared_options or (
            "ro" in self.shared_options and "rw" in self.options
        )


def is_network_type(kind: str) -> bool:
    """Whether other nodes may mount the same file system of this type."""
    return bool(_NETWORK.fullmatch(kind))


def mounted() -> dict[str, MountEntry]:
    """Return the uppermost mount on each mount point."""
    table = {}
    for fields in _rows("proc/self/mountinfo"):
        kind, *_, shared_options = fields[fields.index("-", 6) + 1 :]
        table[fields[4]] = MountEntry(
            kind, fields[5].split(","), shared_options.split(","), device=fields[2]
        )
    return table


def listed_in_fstab() -> dict[str, MountEntry]:
    """Return the file systems that are mounted at boot."""
    table = {}
    for fields in _rows("etc/fstab"):
        if len(fields) >= 3 and not fields[0].startswith("#") and fields[1].startswith("/"):
            entry = MountEntry(fields[2], "".join(fields[3:4]).split(","))
            if entry.type != "swap" and "noauto" not in entry.options:
                table[os.path.normpath(fields[1])] = entry
    return table


def mount_point_of(real: Path, table: Mapping[str, MountEntry]) -> str:
    """Return the table's nearest mount point above a path with no links. Empty if it has none."""
    return next((str(up) for up in (real, *real.parents) if str(up) in table), "")


def _rows(name: str) -> Iterator[list[str]]:
    """Yield each line's fields. A space in one is written as `\\040`."""
    for line in sysfs.text(sysfs.path(name)).split("\n"):
        if fields := re.findall(r"[^ \t]+", line):
            yield [re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), word) for word in fields]
