"""The options that select runs, for `jobs`, `report`, `compare`, `history` and `prune`."""

from typing import Annotated

from typer import Option

from llmb_run.cli import options
from llmb_run.report.filters import Filter


def _parse(
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    tag: Annotated[
        str | None, Option("--tag", metavar="TAGS", help="Select runs with one of these tags.")
    ] = None,
    batch: Annotated[
        str | None, Option("--batch", metavar="IDS", help="Select runs from these batches.")
    ] = None,
    since: Annotated[
        str | None,
        Option(
            "--since",
            metavar="TIME",
            help="Select runs submitted since TIME, such as 2026-03-01T14:00 or 24h.",
        ),
    ] = None,
    until: Annotated[
        str | None, Option("--until", metavar="TIME", help="Select runs submitted until TIME.")
    ] = None,
) -> Filter:
    return Filter.parse(workload, model_size, dtype, scale, tag, batch, since, until)


RunFilter = Annotated[Filter, _parse]
