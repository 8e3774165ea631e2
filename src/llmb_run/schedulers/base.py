"""The interface that every scheduler implements, and loading one by its registered name."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, TypeVar

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.schedulers import ALL_SCHEDULERS, SCHEDULERS, import_class
from llmb_run.config.placement import Placement
from llmb_run.contract.errors import ProblemWithFix, SystemFailure, UserError, Warn
from llmb_run.contract.files import Json
from llmb_run.planning.job import Job, NativeJob
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.run import Run, Status
from llmb_run.runs.snapshot import Snapshot, snapshots_named_in, stored_snapshots
from llmb_run.runs.store import Store
from llmb_run.schedulers.doctor.checks import DoctorCheck
from llmb_run.schedulers.installer import SchedulerSetup
from llmb_run.schedulers.scripts.quoting import quote
from llmb_run.topology.hostlist import compress

UnavailableKind = Literal["busy", "drained", "down", "reserved", "other"]
TEST_ONLY_UNSUPPORTED = "--test-only needs `scheduler: slurm` and bundled workloads. Use --dry-run."

_H = TypeVar("_H", bound="Handle")


@dataclass(frozen=True)
class Unavailable:
    """Why a node cannot run a job. Code decides by the kind; the detail is for people."""

    kind: UnavailableKind
    detail: str = ""

    def __str__(self) -> str:
        if self.kind == "other":
            return self.detail
        return f"{self.kind}: {self.detail}" if self.detail else self.kind


@dataclass(frozen=True)
class NodePool:
    """A partition, an allocation or one machine, as it is now."""

    name: str | None
    nodes: list[str]
    # The nodes that cannot run a job now.
    unavailable: dict[str, Unavailable] = field(default_factory=dict)
    # How many whole GPUs each node has, according to the scheduler. Nodes with none are left out.
    gpus: dict[str, int] = field(default_factory=dict)
    # In an allocation, how many of those it holds on each node: the lowest count, if they differ.
    allocated_gpus: int | None = None
    # The kind of GPU that the scheduler says a node has, if our table of hardware has it.
    gpu_types: dict[str, str] = field(default_factory=dict)


class Refused(SystemFailure):
    """The scheduler definitely rejected this job. It may accept the next one."""


class Halted(Refused):
    """The scheduler rejected this job, and will not accept any other for now."""


class InDoubt(SystemFailure):
    """The scheduler may have accepted the job. The run is kept, to be matched with it later."""


@dataclass(frozen=True)
class Handle:
    """What a scheduler stores in a run's record, besides the job id, to manage the job.

    A subclass's field names are keys in run.json. Every field needs a default, because a record
    made by `jobs rebuild` has none of them.
    """

    @classmethod
    def of(cls: type[_H], run: Run) -> _H:
        stored = run.record.handle
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__ if name in stored})

    def to_json(self) -> Json:
        return asdict(self)


class Scheduler(ABC):
    """Runs native jobs and reports on them. The package's docstring says how to add one."""

    # The name of the rendered script in a run directory.
    script_name: ClassVar[str]
    installer: ClassVar[type[SchedulerSetup]] = SchedulerSetup
    # The longest pause between polls while waiting. Each poll costs the scheduler a request.
    max_poll_interval_s: ClassVar[float] = 15
    supports_pyxis: ClassVar[bool] = False
    # Its jobs run on nodes that the user already holds, as `in_allocation` arranges.
    is_allocation: ClassVar[bool] = False

    def __init__(self, cluster: Cluster, warn: Warn) -> None:
        self.cluster = cluster
        self.warn = warn

    @abstractmethod
    def render(self, job: NativeJob, run_dir: Path, code: Snapshot) -> str:
        """Return the job's script, from the arguments, the config and the cluster's layout."""

    @abstractmethod
    def handle(self, job: NativeJob, run_dir: Path) -> Handle:
        """Return what to keep in the record for `submit`, `poll` and `cancel`."""

    @abstractmethod
    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        """Submit the script in the run directory, and record the job's id."""

    @abstractmethod
    def poll(self, runs: Sequence[Run]) -> list[Status]:
        """Return one status for each run, from as few queries as possible.

        A job that the scheduler may be hiding from this user is UNKNOWN. For a run without a job
        id, the status has the id if the job is found, and is NOT_SUBMITTED otherwise. The caller
        handles the case that another launcher is still submitting it.
        """

    @abstractmethod
    def cancel(self, runs: Sequence[Run]) -> None:
        """Cancel these jobs. All of them are still pending or running."""

    @abstractmethod
    def doctor_checks(self, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
        """Check that the scheduler can run these jobs. The first one is the smallest."""

    def resumed_handle(self, run: Run) -> Json:
        """Return the handle for resuming the run, possibly as another user or on another host."""
        return run.record.handle

    def why_misplaced(self, run: Run) -> str | None:
        """Return why the run's script cannot be resubmitted from its current folder, if so."""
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
            return f"its code snapshot, {min(gone)}, has been deleted"
        return None

    def job_problems(self, job: NativeJob) -> list[str]:
        """Return a message for each thing that this job needs and lacks, such as a program."""
        return []

    def requeue_problem(self, job: NativeJob) -> str | None:
        """Return why this job could not ask to be started again, as a restart drill does."""
        detail = "restart_drill needs a Slurm batch job, which can be requeued"
        return ProblemWithFix(detail, "Use `scheduler: slurm`, or --set restart_drill=false.")

    def preflight(self, jobs: Sequence[Job]) -> None:  # noqa: B027
        """Raise or warn about problems that would otherwise show only after the queue wait."""

    def test_only(self, jobs: Sequence[NativeJob]) -> Iterator[str]:
        """Ask when each job would start, without queueing it.

        A scheduler without this feature raises at once. The others ask lazily, job by job.
        """
        raise UserError(TEST_ONLY_UNSUPPORTED)

    def submit_postprocessing(self, runs: Sequence[Run]) -> str | None:
        """Queue a job that finalises the runs' results once they end, and return its id.

        If there is no such job, the next command that reads the runs finalises them.
        """
        return None

    def in_allocation(self) -> Cluster | None:
        """Return a cluster whose jobs run in this process's allocation, if it is in a live one."""
        return None

    def node_pool(self, partition: str | None, reservation: str | None) -> NodePool | None:
        """Return the nodes that `accept` tests, or None if jobs cannot choose their nodes."""
        return None

    def nodes_of(self, run: Run) -> list[str]:
        """Return the nodes that a recent job was given, if the scheduler still knows them."""
        return []

    def topology(self, partition: str | None) -> str:
        """Return a partition's switches as `scontrol show topology` prints them, if known."""
        return ""

    def placement(
        self, nodes: Sequence[str], partition: str | None, reservation: str | None
    ) -> Placement:
        """Return the placement that sends a job to exactly these nodes."""
        if not self.cluster.config.traits.takes_placement:
            return Placement()
        return Placement(compress(nodes), None, partition, reservation)

    def drain_command(self, nodes: Sequence[str], reason: str) -> str | None:
        """Return the command with which an administrator takes these nodes out of service."""
        return None

    def cluster_name(self) -> str | None:
        """Return the cluster's name for records. A scheduler may know it if the config does not."""
        return self.cluster.config.cluster_name


def scheduler_choices() -> str:
    """Return the names for a help text, as in "a, b or c"."""
    *others, last = SCHEDULERS
    return f"{', '.join(others)} or {last}"


def scheduler_class(name: str) -> type[Scheduler]:
    """Import and return the scheduler of this name, which must be one that users can choose."""
    if name not in SCHEDULERS:
        raise UserError(f"The scheduler must be one of {', '.join(SCHEDULERS)}, not '{name}'.")
    found: type[Scheduler] = import_class(name, "scheduler")
    return found


def configured_scheduler(cluster: Cluster, warn: Warn) -> Scheduler:
    """Return the scheduler that new jobs go to."""
    return _scheduler_named(cluster.config.scheduler, cluster, warn)


def scheduler_of(run: Run, cluster: Cluster, warn: Warn) -> Scheduler:
    """Return the scheduler that the run was submitted to, even if the config has changed."""
    name = run.record.scheduler
    if name not in ALL_SCHEDULERS:
        raise UserError(
            f"{run.dir / RECORD_FILE} names the scheduler '{name}', and this llmb-run has only "
            f"{', '.join(SCHEDULERS)}. Upgrade llmb-run, or correct the file."
        )
    return _scheduler_named(name, cluster, warn)


def _scheduler_named(name: str, cluster: Cluster, warn: Warn) -> Scheduler:
    found: type[Scheduler] = import_class(name, "scheduler")
    return found(cluster, warn)


def exclusion_flag(scheduler: str | None, nodes: Sequence[str]) -> str | None:
    """Return the flag of `submit` that keeps a job off these nodes, if the scheduler has one."""
    traits = ALL_SCHEDULERS.get(scheduler or "")
    return f"--exclude {quote(compress(nodes))}" if traits and traits.takes_placement else None
