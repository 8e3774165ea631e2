"""`llmb-run history`."""

from typing import Annotated, Literal

from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.filters import RunFilter
from llmb_run.cli.options import with_option_groups
from llmb_run.cli.terminal.documents import chosen_output, show
from llmb_run.cli.terminal.output import warn
from llmb_run.watch.history.build import history_of, history_of_archive
from llmb_run.watch.history.documents.document import FILE_FORMATS, HistoryDocument

_Format = Literal["table", "json", "csv", "html"]


@with_option_groups
def history(
    archive: options.Archive = None,
    *,
    chosen: RunFilter,
    requested_format: Annotated[_Format | None, options.FORMAT] = None,
    output: options.Output = None,
    as_json: options.AsJson = False,
) -> None:
    """Show trends over time, and when performance changed.

    Follows each configuration and each node night by night.
    """
    output, form = chosen_output(output, requested_format, as_json, FILE_FORMATS)
    if archive is None:
        cluster = load_cluster()
        content, scheduler = history_of(cluster, chosen, warn), cluster.config.scheduler
    else:
        content, scheduler = history_of_archive(archive, chosen, warn), None
    if not content.runs and not content.nodes:
        warn("There is no run to show. `llmb-run jobs` lists them all.")
    show(HistoryDocument(content, scheduler), form, output)
