"""The progress of an outside recipe's set-up. `llmb-install` writes it, and `submit` checks it."""

from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.contract.files import read_json, write_json
from llmb_run.contract.reading import damaged
from llmb_run.runs.store import Store

SCHEMA_VERSION = 1


def setup_folder(install: Path) -> Path:
    """Return the folder that holds the records, locks and job lists of all set-ups."""
    return Store(install).private / "setup"


def work_folder(install: Path) -> Path:
    """Return the folder that exists only while an installer's changes may have to be undone."""
    return setup_folder(install) / "work"


def update_marker(install: Path, key: str) -> Path:
    """Return the file that exists while a recipe may be partly updated."""
    return work_folder(install) / f"{key}.changing"


@dataclass
class SetupRecord:
    """The file .llmb/setup/KEY.json of an install."""

    path: Path
    # The fingerprint of each step that has been done, by the step's name.
    done: dict[str, str] = field(default_factory=dict)
    # The fingerprint of the whole set-up, once every step has been done.
    finished: str | None = None
    # The job that an earlier release left in the queue when it was interrupted.
    job_name: str | None = None

    @classmethod
    def load(cls, install: Path, key: str) -> "SetupRecord":
        """Read a recipe's record. It is empty, and has no file, if no set-up was ever begun."""
        path = Store(install).private / "setup" / f"{key}.json"
        try:
            stored = read_json(path, SCHEMA_VERSION)
            job = stored["job"]["name"] if stored["job"] else None
            return cls(path, dict(stored["done"]), stored["finished"], job)
        except FileNotFoundError:
            return cls(path)
        except (KeyError, TypeError, ValueError):
            raise damaged(path, "a field is missing or of the wrong type") from None

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        job = {"name": self.job_name} if self.job_name else None
        content = {"done": self.done, "finished": self.finished, "job": job}
        write_json(self.path, {"schema_version": SCHEMA_VERSION, **content}, durable=True)
