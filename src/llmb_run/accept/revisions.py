"""Stores an attempt's verdicts. Judging again adds a revision, and never changes an earlier one."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import to_json

from llmb_run.accept.model import Acceptance, EarlierAttempt, JudgedCheck, Revision
from llmb_run.accept.output.document import AcceptanceDocument
from llmb_run.accept.record import AcceptanceAttempt
from llmb_run.contract.files import atomic_folder, write_atomically
from llmb_run.render.formats import render
from llmb_run.report.faults import AcceptFinding
from llmb_run.report.model import Outcome
from llmb_run.report.standing import (
    REVISION_PREFIX,
    STATUS_FILE,
    VERDICT_FILE,
    PartVerdict,
    VerdictStatus,
    revision_folders,
)
from llmb_run.runs import records
from llmb_run.topology.hostlist import compress

REPORT_FILE = "report.html"
_REVISION_FILE = "revision.json"


@dataclass(frozen=True)
class StoredVerdict:
    """The fields of a verdict's file that later acceptances use."""

    id: str
    verdict: Outcome
    judged_at: str
    nodes: dict[str, PartVerdict]
    findings: list[AcceptFinding]
    checks: list[JudgedCheck]
    inventory: dict[str, str]


def has_verdict(attempt: AcceptanceAttempt) -> bool:
    return bool(revision_folders(attempt.dir)) or (attempt.dir / VERDICT_FILE).exists()


def latest_verdict(folder: Path) -> StoredVerdict:
    return records.load((revision_folders(folder) or [folder])[-1] / VERDICT_FILE, StoredVerdict)


def as_history(attempt: AcceptanceAttempt) -> EarlierAttempt:
    stored = latest_verdict(attempt.dir)
    targets = attempt.request.scope
    return EarlierAttempt(
        id=attempt.id,
        started_at=attempt.request.started_at,
        verdict=stored.verdict,
        tested=compress([*targets.nodes, *targets.switches]),
        untested=compress(node for node, given in stored.nodes.items() if given == "untested"),
        findings=[finding for finding in stored.findings if finding.severity == "fail"],
    )


def revisions_of(attempt: AcceptanceAttempt) -> list[Revision]:
    """Return an attempt's verdicts, oldest first."""
    folders = revision_folders(attempt.dir)
    if folders or not has_verdict(attempt):
        return [records.load(folder / _REVISION_FILE, Revision) for folder in folders]
    stored = latest_verdict(attempt.dir)  # from a release that kept only the last one
    return [Revision(1, stored.judged_at, stored.verdict, None, None)]


def store(attempt: AcceptanceAttempt, acceptance: Acceptance, status: VerdictStatus) -> bool:
    """Store a verdict as its revision. Return False if another launcher has stored that one.

    The attempt's own folder gets a copy of the newest verdict and its page.
    """
    if acceptance.revisions and not revision_folders(attempt.dir):
        with atomic_folder(_folder(attempt, 1)) as draft:
            records.save(draft / _REVISION_FILE, acceptance.revisions[0], durable=True)
            for path in (attempt.dir / VERDICT_FILE, attempt.dir / REPORT_FILE):
                if path.exists():
                    shutil.copyfile(path, draft / path.name)
    assert acceptance.revision is not None
    folder = _folder(attempt, acceptance.revision)
    document = AcceptanceDocument(acceptance)
    texts = {VERDICT_FILE: render(document, "json"), REPORT_FILE: render(document, "html")}
    revision = Revision(
        acceptance.revision,
        acceptance.judged_at,
        acceptance.verdict,
        acceptance.evidence_sha256,
        acceptance.settings,
    )
    with atomic_folder(folder) as draft:
        records.save(draft / _REVISION_FILE, revision, durable=True)
        write_atomically(
            draft / STATUS_FILE,
            to_json({"schema_version": 1, **vars(status)}).decode(),
            durable=True,
        )
        for name, text in texts.items():
            write_atomically(draft / name, text, durable=True)
        own = draft.stat()
    if not os.path.samestat(own, folder.stat()):
        return False
    for name, text in texts.items():
        write_atomically(attempt.dir / name, text)
    return True


def _folder(attempt: AcceptanceAttempt, number: int) -> Path:
    return attempt.dir / f"{REVISION_PREFIX}{number:02}"
