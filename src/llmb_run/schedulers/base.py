"""The interface that every scheduler implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.placement import Placement
from llmb_run.contract.errors import SystemFailure, UserError, Warn
from llmb_run.contract.files import Json
from llmb_run.planning.job import Job, NativeJob
from llmb_run.runs.run import Run
from llmb_run.runs.snapshot import Snapshot, snapshots_named_in, stored_snapshots
from llmb_run.runs.state import Status
from llmb_run.runs.store import Store
from llmb_run.schedulers.doctor.checks import DoctorCheck
from llmb_run.schedulers.installer import SchedulerSetup
from llmb_run.schedulers.node_pool import NodePool
from llmb_run.schedulers.scripts.quoting import quote
from llmb_run.topology.hostlist import compress

TEST_ONLY_UNSUPPORTED = "--test-only needs `scheduler: slurm` and bundled workloads. Use --dry-run."

_H = TypeVar("_H", bound="Handle")


class Refused(SystemFailure):
    """The scheduler has certainly not taken this job. It may take the next."""


class Halted(Refused):
    """The scheduler has not taken this job, and will take no other for now."""


class InDoubt(SystemFailure):
    """The scheduler may have taken the job. Its run is kept, to be matched with it later."""


@dataclass(frozen=True)
class Handle:
    """What a scheduler keeps in a run's record, beside the id, to submit, find and cancel it.

    The names of a subclass's fields are keys in run.json. Every field needs a default, since a
    record that `jobs rebuild` has made has none of them.
    """

    @classmethod
    def of(cls: type[_H], run: Run) -> _H:
        stored = run.record.handle
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__ if name in stored})

    def to_json(self) -> Json:
        return asdict(self)


class Scheduler(ABC):
    """Runs native jobs and reports on them. `launch.registry` lists the subclasses."""

    # The name of the rendered script in a run directory.
    script_name: ClassVar[str]
    installer: ClassVar[type[SchedulerSetup]] = SchedulerSetup
    # The longest pause between two polls of a wait, each of which costs the scheduler a request.
    max_poll_interval_s: ClassVar[float] = 15
    supports_pyxis: ClassVar[bool] = False

    def __init__(self, cluster: Cluster, warn: Warn) -> None:
        self.cluster = cluster
        self.warn = warn

    @abstractmethod
    def render(self, job: NativeJob, run_dir: Path, code: Snapshot) -> str:
        """Return the job's script, as a pure function of the arguments and the config."""

    @abstractmethod
    def handle(self, job: NativeJob, run_dir: Path) -> Handle:
        """Return what to keep in the record for `submit`, `poll` and `cancel`."""

    @abstractmethod
    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        """Submit the script in the run directory, and record the job's id."""

    @abstractmethod
    def poll(self, runs: Sequence[Run]) -> list[Status]:
        """Return one status for each run, from as few queries as possible.

        A job that the scheduler would not show to this user is UNKNOWN. A run without a job id
        gets its job's, or NOT_SUBMITTED; the caller allows for a launcher that is still at work.
        """

    @abstractmethod
    def cancel(self, runs: Sequence[Run]) -> None:
        """End these jobs, none of which has ended yet."""

    @abstractmethod
    def doctor_checks(self, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
        """Check that the scheduler can run these jobs, of which the first is the smallest."""

    def resumed_handle(self, run: Run) -> Json:
        """Return the handle for the run's next job, which another user may send from elsewhere."""
        return run.record.handle

    def why_misplaced(self, run: Run) -> str | None:
        """Return why the run's script must not be submitted again from where the run now lies."""
        script = (run.dir / self.script_name).read_text(errors="replace")
        # The install may be reached by another path than when the script was rendered.
        paths = [run.dir]
        if (origin := run.origin) and origin.exists() and origin.samefile(run.dir):
            paths.append(origin)
        if not any(f"\ncd {quote(path)} " in script for path in paths):
            return "it has been copied or moved, and its script would write to the old directory"
        private_dir = Store(self.cluster.config.llmb_install).private
        stored = {folder.name for folder in stored_snapshots(private_dir)}
        if gone := snapshots_named_in(script) - stored:
            return f"the snapshot of the code that it ran, {min(gone)}, has been deleted"
        return None

    def job_problems(self, job: NativeJob) -> list[str]:
        """Return what this job needs on this scheduler and lacks, such as a program."""
        return []

    def preflight(self, jobs: Sequence[Job]) -> None:  # noqa: B027
        """Refuse, or warn of, what would otherwise show only after the wait in the queue."""

    def test_only(self, jobs: Sequence[NativeJob]) -> Iterator[str]:
        """Ask when each job would start, without queueing it.

        A scheduler that cannot raises at once. One that can asks only as the answers are read.
        """
        raise UserError(TEST_ONLY_UNSUPPORTED)

    def submit_postprocessing(self, runs: Sequence[Run]) -> str | None:
        """Queue a job that finalises the runs' results once they end, and return its id.

        Without one, the next command that looks at the runs finalises them.
        """
        return None

    def node_pool(self, partition: str | None, reservation: str | None) -> NodePool | None:
        """Return the nodes that `accept` tests, or None if jobs cannot choose their nodes."""
        return None

    def topology(self) -> str:
        """Return the switches as `scontrol show topology` prints them, if any are known."""
        return ""

    def placement(
        self, nodes: Sequence[str], partition: str | None, reservation: str | None
    ) -> Placement:
        """Return the placement that sends a job to exactly these nodes."""
        if not self.cluster.config.traits.takes_placement:
            return Placement()
        return Placement(compress(nodes), None, partition, reservation)

    def exclusion_flag(self, nodes: Sequence[str]) -> str | None:
        """Return the flag of `submit` that keeps a job off these nodes."""
        return None

    def drain_command(self, nodes: Sequence[str], reason: str) -> str | None:
        """Return the command with which an administrator takes these nodes out of service."""
        return None

    def cluster_name(self) -> str | None:
        """Return the cluster's name for records. A scheduler may know it if the config does not."""
        return self.cluster.config.cluster_name
