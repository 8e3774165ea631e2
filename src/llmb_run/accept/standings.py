"""Reading the verdicts that an install's acceptances have stored."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from llmb_run.accept.model import SCHEMA_VERSION, NodeVerdict, Switch, Verdict
from llmb_run.accept.record import VERDICT_FILE, AcceptanceAttempt
from llmb_run.accept.standing import Standing, Standings
from llmb_run.contract.errors import UserError, Warn
from llmb_run.runs import records


@dataclass(frozen=True)
class _Stored:
    """The part of a stored verdict that says who passed."""

    verdict: Verdict
    partition: str | None
    finished_at: datetime
    nodes: dict[str, NodeVerdict]
    switches: list[Switch]


def standings_of(install: Path, warn: Warn) -> Standings:
    """The latest verdict on each partition, node and switch. An unfinished attempt has none."""
    standings = Standings()
    for folder in AcceptanceAttempt.folders(install):
        path = folder / VERDICT_FILE
        try:
            if not path.exists() and AcceptanceAttempt(folder).finished_at is None:
                continue
            stored = records.load(path, _Stored, version=SCHEMA_VERSION)
        except (UserError, OSError):
            warn(
                f"{path} cannot be read, so no earlier pass of `accept` is exported. Restore it, "
                "or remove its folder."
            )
            standings.add_unreadable()
            continue
        standings.add(
            stored.partition or "",
            Standing(stored.verdict, stored.finished_at.timestamp()),
            stored.nodes,
            {switch.name: switch.verdict for switch in stored.switches if switch.verdict},
        )
    return standings
