"""Several clusters side by side, for the Python interface. It needs no install."""

import logging
from collections.abc import Sequence
from pathlib import Path

from typing_extensions import Unpack

from llmb_run.api.arguments import Filters, filter_of, public
from llmb_run.contract.errors import Warn
from llmb_run.contract.files import write_output_file
from llmb_run.contract.paths import output_path
from llmb_run.render.formats import format_of, render
from llmb_run.sidebyside.build import compare_files
from llmb_run.sidebyside.document import FILE_FORMATS, SideBySideDocument
from llmb_run.sidebyside.model import SideBySide

__all__ = ["SideBySide", "side_by_side"]


@public
def side_by_side(
    files: Sequence[str | Path],
    *,
    prices: Sequence[float] = (),
    output: str | Path | None = None,
    warn: Warn | None = None,
    **filters: Unpack[Filters],
) -> SideBySide:
    """Compare archives and bundles, like `report A B`, and write the report to `output` if given.

    `prices` has the price of one device-hour for each file.
    """
    path = None if output is None else output_path(output)
    form = None if path is None else format_of(path, FILE_FORMATS)
    warn = warn or logging.getLogger("llmb_run").warning
    report = compare_files([Path(file) for file in files], prices, filter_of(filters), warn)
    if path and form:
        write_output_file(path, render(SideBySideDocument(report), form))
    return report
