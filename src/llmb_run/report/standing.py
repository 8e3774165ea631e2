"""Each part's one status, from all of an install's acceptances.

`accept`, `report`, `history` and the export all read it here. A fault stays open until an
acceptance names it as cleared, so no smaller, older or empty test can hide it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import folders_in
from llmb_run.report.faults import Fault
from llmb_run.report.model import Outcome
from llmb_run.runs import records
from llmb_run.runs.tags import is_acceptance_tag
from llmb_run.topology.hostlist import expand

PartVerdict = Literal["pass", "fail", "untested"]
# The ways in which a verdict may claim less than a full test with default limits would.
Narrowing = Literal["level", "nodes", "set", "peers_only", "tolerance", "expect"]
ROOT = "acceptance"
VERDICT_FILE = "verdict.json"
STATUS_FILE = "status.json"
REVISION_PREFIX = "revision-"


@dataclass(frozen=True)
class Proof:
    """These nodes have passed a check at its usual strength, in jobs that began after `time`."""

    check: str
    nodes: str
    time: float
    job_id: str | None


@dataclass(frozen=True, kw_only=True)
class VerdictStatus:
    """What one verdict says about each part."""

    verdict: Outcome
    partition: str | None
    finished_at: datetime
    # The attempts before this one. It was judged with their evidence, and so replaces them.
    replaces: list[str]
    narrowed: list[Narrowing]
    # The parts that it has measured, and the nodes that it covers but never reached.
    tested_nodes: dict[str, PartVerdict]
    tested_switches: dict[str, PartVerdict]
    unreached: list[str]
    # The open faults that it found, and those of its wrong answers that a retest has cleared.
    faults: list[Fault]
    wrong_answers: list[Fault] = field(default_factory=list)
    # The keys of other acceptances' faults that it has cleared. None if a pass clears any.
    cleared: list[str] | None
    proofs: list[Proof] = field(default_factory=list)


@dataclass(frozen=True)
class Standing:
    """A verdict, and when it was given, in seconds since the epoch."""

    verdict: Outcome | PartVerdict
    finished_at: float
    narrowed: Sequence[Narrowing] = ()


@dataclass
class Standings:
    """The verdicts by acceptance, oldest first. None stands for one that cannot be read."""

    statuses: dict[str, VerdictStatus | None] = field(default_factory=dict)

    @classmethod
    def of(cls, install: Path, warn: Warn) -> "Standings":
        statuses: dict[str, VerdictStatus | None] = {}
        for folder in acceptance_folders(install):
            revisions = revision_folders(folder)
            path = revisions[-1] / STATUS_FILE if revisions else folder / VERDICT_FILE
            if not (revisions or path.exists()):
                continue
            if not path.exists():  # an earlier release's verdict, which has since been moved
                path = revisions[-1] / VERDICT_FILE
            try:
                statuses[folder.name] = records.load(path, VerdictStatus)
            except (UserError, OSError):
                warn(
                    f"{path} cannot be read, so no earlier pass counts. Restore it, or remove "
                    f"{folder}."
                )
                statuses[folder.name] = None
        return cls(statuses)

    @property
    def unreadable(self) -> int:
        return sum(status is None for status in self.statuses.values())

    @cached_property
    def current(self) -> dict[str, VerdictStatus]:
        """The readable verdicts that no retest has replaced."""
        readable = {name: status for name, status in self.statuses.items() if status}
        replaced = {name for status in readable.values() for name in status.replaces}
        return {name: status for name, status in readable.items() if name not in replaced}

    def open_faults(self, ignoring: Iterable[str] = ()) -> list[tuple[VerdictStatus, Fault]]:
        """Return the faults that no acceptance has cleared, other than those to ignore."""
        ignored = set(ignoring)
        others = [status for name, status in self.current.items() if name not in ignored]
        cleared = {key for status in others for key in status.cleared or ()}
        passed_at = {
            name: status.finished_at.timestamp()
            for status in others
            if status.cleared is None
            for name, verdict in _verdicts(status)
            if verdict == "pass"
        }
        return [
            (status, fault)
            for status in self.current.values()
            for fault in status.faults
            if fault.key not in cleared
            and not all(passed_at.get(name, 0) > fault.time for name in _names(status, fault))
        ]

    def past_wrong_answers(self) -> list[Fault]:
        """Return every wrong answer, cleared or not."""
        return [
            fault
            for status in self.current.values()
            for fault in (*status.faults, *status.wrong_answers)
            if fault.finding.kind == "wrong_answer"
        ]

    @cached_property
    def nodes(self) -> dict[str, Standing]:
        standings = self._latest("tested_nodes")
        for status in self.current.values():
            for node in status.unreached:
                standings.setdefault(node, Standing("untested", status.finished_at.timestamp()))
        return self._with_faults(standings, ("node", "pair"))

    @cached_property
    def switches(self) -> dict[str, Standing]:
        return self._with_faults(self._latest("tested_switches"), ("switch",))

    @cached_property
    def partitions(self) -> dict[str, Standing]:
        """The last test of each whole partition, unless a fault is open in it."""
        whole: dict[str, VerdictStatus] = {}
        standings: dict[str, Standing] = {}
        for status in self._in_order(standings, "inconclusive"):
            name = status.partition or ""
            is_weak = not status.tested_nodes or {"level", "set"}.intersection(status.narrowed)
            if "nodes" not in status.narrowed and not (is_weak and name in whole):
                whole[name] = status
                # If the faults have since been cleared one by one, the whole is still untested.
                verdict: Outcome = "inconclusive" if status.verdict == "fail" else status.verdict
                standings[name] = Standing(verdict, status.finished_at.timestamp(), status.narrowed)
        parts = {
            name: {"", *status.tested_nodes, *status.unreached, *status.tested_switches}
            for name, status in whole.items()
        }
        for status, fault in sorted(self.open_faults(), key=lambda item: not item[1].is_doubt):
            own = status.partition or ""
            names = fault.subject.nodes or [fault.subject.name]
            if fault.subject.kind == "cluster" or own not in whole:
                affected = [own] if own in whole or not fault.is_doubt else []
            else:
                affected = [name for name in whole if parts[name].issuperset(names)]
            for name in affected:
                latest = standings.get(name) or Standing("fail", status.finished_at.timestamp())
                verdict = "inconclusive" if fault.is_doubt else "fail"
                standings[name] = Standing(verdict, latest.finished_at, latest.narrowed)
        return standings

    def proof_after(self, node: str, check: str, time: float) -> Proof | None:
        """Return the acceptance's test that a healthy node has passed since this time."""
        proof = self._proofs.get((node, check))
        is_healthy = node in self.nodes and self.nodes[node].verdict == "pass"
        return proof if proof and proof.time > time and is_healthy else None

    @cached_property
    def _proofs(self) -> dict[tuple[str, str], Proof]:
        proofs = (proof for status in self.current.values() for proof in status.proofs)
        return {
            (node, proof.check): proof
            for proof in sorted(proofs, key=lambda proof: proof.time)
            for node in expand(proof.nodes)
        }

    def _in_order(
        self, standings: dict[str, Standing], instead: Outcome | PartVerdict
    ) -> Iterator[VerdictStatus]:
        """Yield the verdicts. One that cannot be read may have failed any part that had passed."""
        for name, status in self.statuses.items():
            if status is None:
                for part, standing in standings.items():
                    standings[part] = Standing(instead, standing.finished_at)
            elif name in self.current:
                yield status

    def _latest(self, kind: Literal["tested_nodes", "tested_switches"]) -> dict[str, Standing]:
        standings: dict[str, Standing] = {}
        for status in self._in_order(standings, "untested"):
            finished_at = status.finished_at.timestamp()
            passed, untested = Standing("pass", finished_at), Standing("untested", finished_at)
            for name, verdict in getattr(status, kind).items():
                standings[name] = passed if verdict == "pass" else untested
        return standings

    def _with_faults(
        self, standings: dict[str, Standing], kinds: Sequence[str]
    ) -> dict[str, Standing]:
        for status, fault in self.open_faults():
            subject = fault.subject
            has_failed = not fault.is_doubt and subject.kind != "pair"
            for name in (subject.nodes or [subject.name]) if subject.kind in kinds else ():
                known = standings.get(name) or Standing("untested", status.finished_at.timestamp())
                if known.verdict != "fail":
                    standings[name] = Standing(
                        "fail" if has_failed else "untested", known.finished_at
                    )
        return standings


def acceptance_folders(install: Path) -> list[Path]:
    """Return the folder of every attempt, oldest first."""
    return [path for path in folders_in(install / ROOT) if is_acceptance_tag(path.name)]


def revision_folders(attempt: Path) -> list[Path]:
    """Return the folder of each of an attempt's verdicts, oldest first."""
    found = [path for path in folders_in(attempt) if path.name.startswith(REVISION_PREFIX)]
    return sorted(found, key=lambda path: (len(path.name), path.name))


def _verdicts(status: VerdictStatus) -> Iterator[tuple[str, str]]:
    yield from status.tested_nodes.items()
    yield from status.tested_switches.items()
    if "nodes" not in status.narrowed:
        yield f"partition {status.partition}", status.verdict


def _names(status: VerdictStatus, fault: Fault) -> list[str]:
    return fault.subject.nodes or [fault.subject.name or f"partition {status.partition}"]
