"""The `llmb-run` link that NVIDIA's installer leaves in an install, and users' scripts call."""

import os
import sysconfig
from pathlib import Path

from llmb_run.contract.errors import Warn
from llmb_run.contract.files import set_aside

_OUR_PROGRAM = Path(sysconfig.get_path("scripts"), "llmb-run")


def foreign_link(install: Path) -> Path | None:
    """Return the install's `llmb-run` link if it points to another program, such as NVIDIA's."""
    link = install / "llmb-run"
    # Path.is_symlink may raise PermissionError, and Path.resolve an error for a loop.
    if not os.path.islink(link) or not _OUR_PROGRAM.exists():  # noqa: PTH114
        return None
    return link if os.path.realpath(link) != os.path.realpath(_OUR_PROGRAM) else None


def take_over_link(install: Path, warn: Warn) -> None:
    """Point the link to this program, if it points to another."""
    if link := foreign_link(install):
        kept = set_aside(link)
        link.symlink_to(_OUR_PROGRAM)
        warn(f"{link} now points to this llmb-run instead of another. The old link is {kept}.")
