"""Packs an acceptance, with its retests and its jobs' logs, as one .tar.zst with secrets masked.

The runs are laid out as in an archive, so `report` reads them too.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import to_json

from llmb_run.accept import bundle
from llmb_run.accept.dossier import Dossier
from llmb_run.accept.model import Acceptance
from llmb_run.accept.output.document import AcceptanceDocument
from llmb_run.accept.reading import runs_of
from llmb_run.accept.record import AcceptanceAttempt
from llmb_run.accept.revisions import REPORT_FILE
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.paths import output_path
from llmb_run.render.formats import render
from llmb_run.report.standing import ROOT, VERDICT_FILE
from llmb_run.runs.store import Store
from llmb_run.storage.archive import add_bytes, files_under, new_archive, scrubbers


def bundle_path(path: Path | str) -> Path:
    """Check the file's name before any job runs."""
    target = output_path(path)
    if target.exists():
        raise UserError(f"{target} already exists. Choose another --bundle.")
    return target


def make_bundle(
    cluster: Cluster, dossier: Dossier, acceptance: Acceptance, target: Path, warn: Warn
) -> None:
    document = AcceptanceDocument(acceptance)
    install = cluster.config.llmb_install
    attempts = [AcceptanceAttempt(install / ROOT / name) for name in dossier.collected.requests]
    runs = [
        run
        for attempt in attempts
        for step in attempt.steps()
        for own in runs_of(step, Store(install)).values()
        for run in own
    ]
    scrubber_for = scrubbers(cluster, runs, warn)
    scrubber = scrubber_for(install)

    def leave_out(error: OSError) -> None:
        warn(f"Left out {error.filename}: {error.strerror}.")

    def contents() -> Iterator[tuple[str, bytes]]:
        yield REPORT_FILE, scrubber.text(render(document, "html")).encode(errors="replace")
        for name, text in (
            (VERDICT_FILE, render(document, "json")),
            (bundle.EVIDENCE_FILE, dossier.collected.as_json().decode()),
            (bundle.CIRCUMSTANCES_FILE, to_json(dossier.circumstances).decode()),
        ):
            yield name, scrubber.json(text).encode()
        files = [(cluster.path, cluster.path.name)]
        for base, folders in ((install, attempts), (install / "workloads", runs)):
            found = (path for item in folders for path in files_under(item.dir, leave_out))
            files += [(path, str(path.relative_to(base))) for path in found if path.is_file()]
        for path, name in files:
            try:
                yield name, b"".join(scrubber_for(path).file(path))
            except OSError as error:
                leave_out(error)

    target.parent.mkdir(parents=True, exist_ok=True)
    checksums = [bundle.CHECKSUMS_HEADER]
    with new_archive(target, "--bundle") as tar:
        for name, content in contents():
            add_bytes(tar, f"{attempts[-1].id}/{name}", content)
            checksums.append(f"{hashlib.sha256(content).hexdigest()}  {name}\n")
        add_bytes(tar, f"{attempts[-1].id}/{bundle.CHECKSUMS_FILE}", "".join(checksums).encode())
