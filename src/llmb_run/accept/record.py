"""The folder of an acceptance's attempt: its request, and the steps that it has sent."""

from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import TypeVar

from llmb_run.accept.evidence import Level, Rules
from llmb_run.accept.schedule import StageStep, Targets
from llmb_run.accept.stages.base import Stage
from llmb_run.accept.stages.levels import stages_of
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import atomic_folder
from llmb_run.report.standing import ROOT
from llmb_run.runs import records
from llmb_run.schedulers.base import Unavailable

_VERSION = 3
_REQUEST_FILE = "request.json"
_STEP_FILE = "step.json"
_SUMMARY_FILE = "summary.json"
_T = TypeVar("_T")


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True)
class AcceptanceRequest:
    """What an attempt was started with, and the state of the cluster at that time."""

    started_at: str
    user: str
    scheduler: str
    gpu_type: str
    level: Level
    partition: str | None
    nodelist: str | None
    reservation: str | None
    duration_s: int
    queue_time_s: int
    peers_only: bool
    overrides: dict[str, str]
    # All the nodes that the verdict covers. Empty if jobs cannot choose their nodes.
    nodes: list[str]
    unavailable: dict[str, Unavailable]
    topology: str
    has_fabric: bool
    scope: Targets
    retest_of: str | None
    cluster: str | None
    # The devices to test on each node, and those that the scheduler lists.
    devices: int
    listed_gpus: dict[str, int] = field(default_factory=dict)
    # The kinds of GPU that the scheduler lists in the partition, besides the config's own.
    other_gpu_types: list[str] = field(default_factory=list)
    # Whether the nodes are only some of their partition, and whether they are an allocation's.
    is_partial: bool = False
    in_allocation: bool = False
    # Whether `triage` started it. It then passes no part for good, and clears no fault.
    is_triage: bool = False
    # The site's own checks, each with whether its nodes work alone.
    checks: dict[str, bool] = field(default_factory=dict)
    # The file systems that the storage stage tests.
    paths: list[str] = field(default_factory=list)
    # The overrides that weaken no test.
    harmless: list[str] = field(default_factory=list)
    # The settings at the start. None if they were not recorded.
    rules: Rules | None = None

    def stage(self, name: str) -> Stage:
        for stage in stages_of(self.level, self.has_fabric, self.checks):
            if stage.name == name:
                return stage
        raise UserError(
            f"A step of this acceptance is damaged: it has no stage '{name}'. Start a new one."
        )


@dataclass(frozen=True)
class SentStep(StageStep):
    """A step, and the batch of its jobs."""

    batch: str
    sent_at: float = 0


@dataclass(frozen=True)
class GivenUp:
    """Why a job was cancelled or never sent: it hung, or these nodes were unavailable."""

    hung_for_s: int | None = None
    skipped: dict[str, Unavailable] = field(default_factory=dict)


@dataclass(frozen=True)
class AttemptSummary:
    """The record that marks an attempt as finished."""

    finished_at: str


class AcceptanceAttempt:
    """The first test of a cluster, or a retest. Its id is also the tag of its runs."""

    def __init__(self, folder: Path) -> None:
        self.dir = folder
        self.id = folder.name
        self.request = _read(folder / _REQUEST_FILE, AcceptanceRequest)

    @classmethod
    def create(
        cls, install: Path, attempt_id: str, request: AcceptanceRequest
    ) -> "AcceptanceAttempt":
        folder = install / ROOT / attempt_id
        with atomic_folder(folder) as draft:
            _write(draft / _REQUEST_FILE, request)
        return cls(folder)

    def chain(self) -> list["AcceptanceAttempt"]:
        """Return the first attempt and its retests, up to this one."""
        attempts = [self]
        while earlier := attempts[0].request.retest_of:
            if earlier >= attempts[0].id:
                raise UserError(f"{attempts[0].dir / _REQUEST_FILE} is damaged (retest_of).")
            attempts.insert(0, AcceptanceAttempt(self.dir.with_name(earlier)))
        return attempts

    def steps(self) -> list[SentStep]:
        count = len(list(self.dir.glob("step-*")))
        return [_read(self._step_dir(index) / _STEP_FILE, SentStep) for index in range(count)]

    def add_step(self, index: int, step: SentStep) -> SentStep:
        """Store a step and return it. If another launcher stored one first, return that one."""
        with atomic_folder(self._step_dir(index)) as draft:
            _write(draft / _STEP_FILE, step)
        return _read(self._step_dir(index) / _STEP_FILE, SentStep)

    def give_up(self, index: int, job: int, why: GivenUp) -> None:
        _write(self._step_dir(index) / f"given-up-{job}.json", why)

    def given_up(self, index: int) -> dict[int, GivenUp]:
        """Return a step's abandoned jobs, by their index in the step."""
        return {
            int(path.stem.rpartition("-")[2]): _read(path, GivenUp)
            for path in self._step_dir(index).glob("given-up-*[0-9].json")
        }

    @property
    def finished_at(self) -> str | None:
        path = self.dir / _SUMMARY_FILE
        return _read(path, AttemptSummary).finished_at if path.exists() else None

    def finish(self, finished_at: str) -> None:
        _write(self.dir / _SUMMARY_FILE, AttemptSummary(finished_at))

    def _step_dir(self, index: int) -> Path:
        return self.dir / f"step-{index + 1:02}"


def _write(path: Path, record: object) -> None:
    records.save(path, record, _VERSION, durable=True)


def _read(path: Path, declared: type[_T]) -> _T:
    return records.load(path, declared, "Restore it, or start a new `llmb-run accept`.", _VERSION)
