"""Stored acceptances: each attempt's folder, and the latest verdict on each part."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from llmb_run.accept.evidence import Level
from llmb_run.accept.model import SCHEMA_VERSION, NodeVerdict, Switch
from llmb_run.accept.schedule import Scope, StageStep
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import atomic_folder, folders_in
from llmb_run.report.model import Outcome
from llmb_run.runs import records
from llmb_run.runs.tags import is_acceptance_tag
from llmb_run.schedulers.base import Unavailable

_VERSION = 2
_ROOT = "acceptance"
_REQUEST_FILE = "request.json"
_STEP_FILE = "step.json"
_SUMMARY_FILE = "summary.json"
VERDICT_FILE = "verdict.json"
REPORT_FILE = "report.html"
_T = TypeVar("_T")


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
    scope: Scope
    retest_of: str | None


@dataclass(frozen=True)
class SentStep(StageStep):
    """A step, and the batch of its jobs."""

    batch: str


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
        folder = install / _ROOT / attempt_id
        with atomic_folder(folder) as draft:
            _write(draft / _REQUEST_FILE, request)
        return cls(folder)

    @staticmethod
    def folders(install: Path) -> list[Path]:
        """Return the folder of every attempt, oldest first."""
        return [path for path in folders_in(install / _ROOT) if is_acceptance_tag(path.name)]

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


@dataclass(frozen=True)
class Standing:
    """A verdict, and when it was given, in seconds since the epoch."""

    verdict: Outcome | NodeVerdict
    finished_at: float


@dataclass(frozen=True)
class _Stored:
    """The fields of a stored verdict that say which parts passed."""

    verdict: Outcome
    partition: str | None
    finished_at: datetime
    nodes: dict[str, NodeVerdict]
    switches: list[Switch]


@dataclass
class Standings:
    """The latest verdicts by name. Attempts must be added oldest first."""

    partitions: dict[str, Standing] = field(default_factory=dict)
    nodes: dict[str, Standing] = field(default_factory=dict)
    switches: dict[str, Standing] = field(default_factory=dict)
    # How many attempts have a verdict that could not be read.
    unreadable: int = 0

    def add(self, stored: _Stored) -> None:
        """Add an attempt. A failed part stays failed while untested, as it is often drained."""
        finished_at = stored.finished_at.timestamp()
        self.partitions[stored.partition or ""] = Standing(stored.verdict, finished_at)
        switches = {switch.name: switch.verdict for switch in stored.switches if switch.verdict}
        for known, verdicts in ((self.nodes, stored.nodes), (self.switches, switches)):
            for name, verdict in verdicts.items():
                has_failed = name in known and known[name].verdict == "fail"
                if not (has_failed and verdict == "untested"):
                    known[name] = Standing(verdict, finished_at)

    def add_unreadable(self) -> None:
        """Withdraw every earlier pass, since an unreadable attempt may have failed any part."""
        self.unreadable += 1
        _withdraw_passes(self.partitions, "inconclusive")
        _withdraw_passes(self.nodes, "untested")
        _withdraw_passes(self.switches, "untested")


def standings_of(install: Path, warn: Warn) -> Standings:
    """Return the latest verdict on each partition, node and switch, from finished attempts."""
    standings = Standings()
    for folder in AcceptanceAttempt.folders(install):
        path = folder / VERDICT_FILE
        try:
            if path.exists() or AcceptanceAttempt(folder).finished_at is not None:
                standings.add(records.load(path, _Stored, version=SCHEMA_VERSION))
        except (UserError, OSError):
            warn(
                f"{path} cannot be read, so no earlier pass of `accept` is exported. Restore it, "
                "or remove its folder."
            )
            standings.add_unreadable()
    return standings


def _withdraw_passes(known: dict[str, Standing], instead: Outcome | NodeVerdict) -> None:
    for name, standing in known.items():
        if standing.verdict == "pass":
            known[name] = Standing(instead, standing.finished_at)
