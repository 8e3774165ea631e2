"""Detecting an install that has been copied or moved while its config still names the old place."""

import contextlib
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.run import Run


def has_runs_from(folder: Path, install: Path) -> bool:
    """Whether the runs in `folder` were created in `install`, and that is a different folder."""
    if install.exists() and (install / "workloads").resolve() == (folder / "workloads").resolve():
        return False
    for path in folder.glob(f"workloads/*/experiments/*/*/{RECORD_FILE}"):
        with contextlib.suppress(UserError, OSError):
            if Run.load(path.parent).made_in == install:
                return True
    return False
