"""The doctor's check that every member of a group can work in a shared install."""

import os
import shlex
import stat
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.sharing import shared_access
from llmb_run.contract.text import first_few
from llmb_run.schedulers.doctor.checks import OK, WARN, DoctorCheck

_NAME = "sharing"
# The paths that the launcher creates and writes to again later, down to a run's files.
_PATTERNS = (
    *(".llmb", ".llmb/*", ".llmb/*/*", "cache", "cache/*", "cache/*/*", "cache/*/*/*"),
    *("workloads", "workloads/*", "workloads/*/experiments", "workloads/*/experiments/*"),
    *("workloads/*/experiments/*/*", "workloads/*/experiments/*/*/*"),
)


def sharing_checks(cluster: Cluster) -> Iterator[DoctorCheck]:
    """Check the group's access, if the install is group-writable or has several users."""
    install = cluster.config.llmb_install
    try:
        status = install.stat()
    except OSError:
        return  # the `install` check reports it
    quoted = shlex.quote(str(install))
    fix = (
        f"As each owner or as root, run chgrp -R {status.st_gid} {quoted}; chmod -R g+rwX {quoted};"
        f" find {quoted} -type d -exec chmod g+s {{}} +"
    )
    entries = list(_entries(install))
    owners = {status.st_uid, os.geteuid(), *(entry.st_uid for _, entry in entries)} - {0}
    has_several_users = len(owners) > 1
    is_meant_for_group = status.st_mode & stat.S_ISGID and status.st_mode & stat.S_IWGRP
    if not has_several_users and not is_meant_for_group:
        return
    if not shared_access(install) or not status.st_mode & stat.S_ISGID:
        detail = f"several users work in {install}, which is not both group-writable and setgid"
        yield DoctorCheck(_NAME, WARN, detail, fix)
        return
    closed = [path for path, entry in entries if not _is_open_to_group(entry, status.st_gid)]
    config = cluster.path.stat()
    if cluster.path.parent == install and not _is_readable_by_group(config, status.st_gid):
        closed.insert(0, cluster.path)
    if closed:
        paths = first_few([str(path) for path in closed], limit=1)
        yield DoctorCheck(_NAME, WARN, f"the group cannot use {paths}", fix)
    else:
        yield DoctorCheck(_NAME, OK, f"group {status.st_gid} can work in {install}")


def _entries(install: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in chain.from_iterable(install.glob(pattern) for pattern in _PATTERNS):
        if path.match(".llmb/history-*"):
            continue  # each user has an index of their own
        try:
            status = path.lstat()
        except OSError:
            continue  # its folder is checked too, and is what needs fixing
        if not stat.S_ISLNK(status.st_mode):
            yield path, status


def _is_open_to_group(status: os.stat_result, group: int) -> bool:
    """Whether the group can use it. Files are replaced by rename, so they need not be writable."""
    if not stat.S_ISDIR(status.st_mode):
        return _is_readable_by_group(status, group)
    needed = stat.S_IRWXG | stat.S_ISGID
    return status.st_gid == group and status.st_mode & needed == needed


def _is_readable_by_group(status: os.stat_result, group: int) -> bool:
    by_group = status.st_gid == group and status.st_mode & stat.S_IRGRP
    return bool(by_group or status.st_mode & stat.S_IROTH)
