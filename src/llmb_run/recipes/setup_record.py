"""The progress of an outside recipe's set-up. `llmb-install` writes it, and `submit` checks it."""

from dataclasses import dataclass
from pathlib import Path

from llmb_run.runs import records
from llmb_run.runs.store import Store


def setup_folder(install: Path) -> Path:
    """Return the folder that holds the records, locks and job lists of all set-ups."""
    return Store(install).private / "setup"


def work_folder(install: Path) -> Path:
    """Return the folder that exists only while an installer's changes may have to be undone."""
    return setup_folder(install) / "work"


def update_marker(install: Path, key: str) -> Path:
    """Return the file that exists while a recipe may be partly updated."""
    return work_folder(install) / f"{key}.changing"


def record_path(install: Path, key: str) -> Path:
    """Return the file of a recipe's SetupRecord."""
    return setup_folder(install) / f"{key}.json"


@dataclass(frozen=True)
class _NamedJob:
    name: str


@dataclass
class SetupRecord:
    """Which steps of a recipe's set-up are done."""

    # The fingerprint of each step that has been done, by the step's name.
    done: dict[str, str]
    # The fingerprint of the whole set-up, once every step has been done.
    finished: str | None
    # A Slurm job that must be cancelled before the set-up continues.
    job: _NamedJob | None = None


def load_record(install: Path, key: str) -> SetupRecord | None:
    """Return a recipe's record, or None if `llmb-install` has never started to set it up."""
    return records.load_if_present(record_path(install, key), SetupRecord)
