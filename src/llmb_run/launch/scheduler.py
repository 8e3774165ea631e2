"""The interface that every scheduler has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.files import Json
from llmb_run.planning.job import Job
from llmb_run.runs.run import Run
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.state import Status


class Refused(SystemFailure):
    """The scheduler has certainly not taken this job. The next one may fare better."""


class Halted(Refused):
    """Nor will it take any other for now."""


class InDoubt(SystemFailure):
    """The scheduler may have taken the job. Its run stays, to be matched up later."""


class Scheduler(ABC):
    script_name: str

    def __init__(self, cluster: Cluster, warn: Warn) -> None:
        self.cluster = cluster
        self.warn = warn

    @abstractmethod
    def render(self, job: Job, run_dir: Path, code: Snapshot) -> str:
        """A pure function of its arguments and the config."""

    def handle(self, job: Job, run_dir: Path) -> Json:
        """What to keep in the record for `submit`, `poll` and `cancel`."""
        return {}

    def preflight(self, jobs: Sequence[Job]) -> None:  # noqa: B027
        """Refuse, or warn of, what would only show after the wait in the queue."""

    @abstractmethod
    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        """Hand over the script in the run directory, and record the job's id."""

    @abstractmethod
    def poll(self, runs: Sequence[Run]) -> list[Status]:
        """One status for each run, from as few queries as can be."""

    @abstractmethod
    def cancel(self, runs: Sequence[Run]) -> None: ...


def scheduler_named(name: str, cluster: Cluster, warn: Warn) -> Scheduler:
    scheduler: Scheduler = import_module(f"llmb_run.launch.{name}").SCHEDULER(cluster, warn)
    return scheduler
