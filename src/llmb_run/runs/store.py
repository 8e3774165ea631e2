"""The run directories of an install."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.contract.errors import UserError, suggest
from llmb_run.runs.record import RECORD_FILE, Record
from llmb_run.runs.run import Run


@dataclass(frozen=True)
class Damage:
    """A run directory, or a folder of them, that cannot be read."""

    path: Path
    # Names the file, what is wrong with it, and the fix.
    message: str
    # Where run.json could be read. Its `result` must not be asked for.
    run: Run | None = None


@dataclass(frozen=True)
class Records:
    """What an install or an archive holds: its runs, the oldest first, and what cannot be read."""

    runs: list[Run] = field(default_factory=list)
    damaged: list[Damage] = field(default_factory=list)


class Store:
    """Makes and finds the run directories under an install's `workloads`."""

    def __init__(self, install: Path) -> None:
        self.install = install
        self.private = install / ".llmb"
        self._last_number: dict[Path, int] = {}

    def workload_dir(self, key: str) -> Path:
        return self.install / "workloads" / key

    def free_dirs(self, key: str, experiment: str, first: int = 1) -> Iterator[Path]:
        """Unused run directories, in the order in which they get used. Creates nothing."""
        parent = self.workload_dir(key) / "experiments" / experiment
        if parent not in self._last_number:
            numbers = [int(entry.name) for entry in _folders(parent) if entry.name.isdecimal()]
            self._last_number[parent] = max(numbers, default=0)
        for number in itertools.count(max(first, self._last_number[parent] + 1)):
            self._last_number[parent] = number
            yield parent / f"{number:04}"

    def create(self, record: Record, first: int = 1) -> Run:
        """Make a run's directory. It is new even if another launcher is at work."""
        for folder in self.free_dirs(record.workload, f"{record.name}_gpus{record.scale}", first):
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                folder.mkdir()
            except FileExistsError:  # mkdir lets only one launcher win
                continue
            break
        return Run(folder, record)

    def load(self, warn: Callable[[str], None]) -> Records:
        """Every run, the oldest first. A damaged one is reported and hides no other."""
        records = Records()
        for workload in _folders(self.install / "workloads"):
            for experiment in _folders(Path(workload.path, "experiments")):
                for entry in _folders(Path(experiment.path)):
                    found = load_run(Path(entry.path))
                    if isinstance(found, Damage):
                        records.damaged.append(found)
                        warn(found.message)
                    elif found:
                        records.runs.append(found)
        records.runs.sort(key=lambda run: run.record.submitted_at)
        return records


def load_run(folder: Path) -> Run | Damage | None:
    """The run in a folder, or what is wrong with its record. None if there is no run."""
    try:
        return Run.load(folder)
    except FileNotFoundError:
        return None
    except (UserError, OSError) as error:
        return Damage(folder, f"Skipped a run: {error}")
    except TypeError:
        message = f"Skipped a run: {folder / RECORD_FILE} lacks a field. Restore it or remove it."
        return Damage(folder, message)


def with_results(records: Records, warn: Callable[[str], None]) -> Records:
    """Read each run's result, and move those whose result cannot be read among the damaged."""
    readable = Records(damaged=list(records.damaged))
    for run in records.runs:
        try:
            _ = run.result
        except (UserError, OSError) as error:
            job_id = run.record.job_id
            message = f"Skipped job {job_id}: {error} `llmb-run jobs refresh {job_id}` rebuilds it."
            readable.damaged.append(Damage(run.dir, message, run))
            warn(message)
        else:
            readable.runs.append(run)
    return readable


def find(runs: Sequence[Run], job_id: str) -> Run:
    """The run with this job id or run id. Schedulers reuse ids, so it is the latest such run."""
    for run in reversed(runs):
        if job_id in (run.record.job_id, run.record.id, *run.record.earlier_job_ids):
            return run
    hint = ""
    if not job_id.isdecimal():
        hint = suggest(job_id, [run.record.job_id or "" for run in runs])
    raise UserError(f"No job has the id {job_id}.{hint} `llmb-run jobs` lists them.")


def _folders(parent: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(parent) as entries:
            return [entry for entry in entries if entry.is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
