"""Exporting the latest results to Prometheus."""

import math
import time
import uuid
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from llmb_run.accept.standings import Standings, standings_of
from llmb_run.contract.errors import Warn
from llmb_run.contract.files import write_atomically, write_output_file
from llmb_run.report.model import Verdict
from llmb_run.report.selection import RunSelection
from llmb_run.watch.prometheus.exposition import as_prometheus
from llmb_run.watch.prometheus.watched import Watch


def prometheus_text(
    selection: RunSelection, verdicts: Sequence[Verdict], max_age: timedelta | None, warn: Warn
) -> str:
    """Return the export: each configuration's latest batch and verdict, and `accept`'s verdicts.

    Values that are older than `max_age` are left out.
    """
    now = time.time()
    watch = Watch(selection, verdicts, now - max_age.total_seconds() if max_age else -math.inf)
    if not watch.configurations:
        warn("There is no run to export.")
    install = selection.store.install if selection.store else None
    standings = standings_of(install, warn) if install else Standings()
    # One node-exporter may serve the files of several installs, or of several tags.
    common = {"install": install, "tag": ",".join(sorted(selection.chosen.tags or []))}
    return as_prometheus(watch, standings, common, now)


def write_textfile(path: Path, text: str) -> None:
    """Write a file atomically, so that node-exporter's user can read it whatever the umask."""
    if path.exists() and not path.is_file():
        write_output_file(path, text)
        return
    path = path.resolve()
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(exist_ok=True)
            folder.chmod(folder.stat().st_mode | 0o055)
    # node-exporter reads every name that ends in .prom, so the temporary file's must not.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        write_atomically(draft, text, durable=True)
        draft.chmod(0o644)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if draft.exists():
            draft.unlink()
