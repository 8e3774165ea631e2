"""From the arguments of `report` and `compare` to the records that they look at."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmb_run.cli.context import load_cluster
from llmb_run.cli.terminal.output import warn
from llmb_run.gate.evidence import RunSelection
from llmb_run.gate.judge import evidence_of
from llmb_run.report.filters import Filter
from llmb_run.runs.archive import archived_records


@contextmanager
def chosen_evidence(archive: Path | None, chosen: Filter) -> Iterator[RunSelection]:
    """The records of an archive, or else of the install."""
    if archive is None:
        yield evidence_of(load_cluster(), chosen, warn)
    else:
        with archived_records(archive, warn) as records:
            yield RunSelection(records, chosen)
