"""From the arguments of `jobs`, `report` and `compare` to the runs that they look at."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from llmb_run.cli.context import load_cluster
from llmb_run.cli.output import warn
from llmb_run.config.models import as_list
from llmb_run.contract.errors import UserError
from llmb_run.results.archive_reader import archived_records
from llmb_run.results.filters import Filter
from llmb_run.runs.run import Run
from llmb_run.workflows.tracking import current_runs


def parse_filter(
    workload: str | None,
    model_size: str | None,
    dtype: str | None,
    scale: str | None,
    tag: str | None,
    batch: str | None,
    since: str | None,
    state: str | None = None,
) -> Filter:
    """Each argument is a flag's text: alternatives with commas between them, or a time."""
    try:
        earliest = datetime.fromisoformat(since) if since else None
    except ValueError:
        raise UserError(
            f"--since takes a time such as 2026-03-01 or 2026-03-01T14:00, not '{since}'."
        ) from None
    return Filter(
        workloads=as_list(workload),
        model_sizes=as_list(model_size),
        dtypes=as_list(dtype),
        scales=as_list(scale),
        states=as_list(state),
        tags=as_list(tag),
        batches=as_list(batch),
        since=earliest,
    )


@contextmanager
def chosen_runs(archive: Path | None, chosen: Filter) -> Iterator[list[Run]]:
    """The runs that pass the filter, of an archive or else of the install."""
    if archive is None:
        yield chosen.apply(current_runs(load_cluster(), warn))
    else:
        with archived_records(archive, warn) as records:
            yield chosen.apply(records.runs)
