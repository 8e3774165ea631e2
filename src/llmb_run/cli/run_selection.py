"""From the arguments of `report` and `compare` to the records that they look at."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmb_run.cli.context import load_cluster
from llmb_run.cli.output import warn
from llmb_run.results.archive_reader import archived_records
from llmb_run.results.evidence import Evidence
from llmb_run.results.filters import Filter
from llmb_run.workflows.judge import evidence_of


@contextmanager
def chosen_evidence(archive: Path | None, chosen: Filter) -> Iterator[Evidence]:
    """The records of an archive, or else of the install."""
    if archive is None:
        yield evidence_of(load_cluster(), chosen, warn)
    else:
        with archived_records(archive, warn) as records:
            yield Evidence(records, chosen)
