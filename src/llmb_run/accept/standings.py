"""The latest verdict on each partition, node and switch, from an install's stored acceptances."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from llmb_run.accept.model import SCHEMA_VERSION, NodeVerdict, Switch, Verdict
from llmb_run.accept.record import VERDICT_FILE, AcceptanceAttempt
from llmb_run.contract.errors import UserError, Warn
from llmb_run.runs import records


@dataclass(frozen=True)
class Standing:
    """A verdict, and when it was given, in seconds since the epoch."""

    verdict: Verdict | NodeVerdict
    finished_at: float


@dataclass(frozen=True)
class _Stored:
    """The fields of a stored verdict that say which parts passed."""

    verdict: Verdict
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


def _withdraw_passes(known: dict[str, Standing], instead: Verdict | NodeVerdict) -> None:
    for name, standing in known.items():
        if standing.verdict == "pass":
            known[name] = Standing(instead, standing.finished_at)
