"""`llmb-run report`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from llmb_run.api.reporting import FILE_FORMATS, Reporting, selected_runs
from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.filters import RunFilter
from llmb_run.cli.options import with_option_groups
from llmb_run.cli.terminal.documents import chosen_output, show
from llmb_run.cli.terminal.output import print_err, warn
from llmb_run.contract.errors import UserError
from llmb_run.contract.text import as_list
from llmb_run.gate.compare import DEFAULT_THRESHOLD, GateSettings
from llmb_run.render.formats import Format
from llmb_run.report.filters import Filter

_Format = Literal["table", "json", "csv", "markdown", "html", "prometheus"]


@with_option_groups
def report(
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[ARCHIVE]...",
            help="Read this .tar.zst instead of the install. Several archives or bundles are "
            "shown side by side.",
        ),
    ] = None,
    *,
    chosen: RunFilter,
    requested_format: Annotated[_Format | None, options.FORMAT] = None,
    output: options.Output = None,
    baseline: Annotated[
        str | None,
        Option(
            "--baseline",
            metavar="FILE",
            help="Also show the verdicts against this baseline, or against `published`.",
        ),
    ] = None,
    price: Annotated[
        list[str] | None,
        Option(
            "--price",
            metavar="PRICES",
            help="With several archives, give the price of one device-hour for each, as in 2.5,4.",
        ),
    ] = None,
    threshold: options.Threshold = DEFAULT_THRESHOLD,
    all_runs: options.AllRuns = False,
    max_age: options.MaxAge = None,
    as_json: options.AsJson = False,
) -> None:
    """Summarise the runs, or show clusters side by side.

    Save the report as JSON to use it as a baseline for `compare`.
    """
    settings = GateSettings.parse(threshold, all_runs, max_age)
    output, form = chosen_output(output, requested_format, as_json, FILE_FORMATS)
    if files and len(files) > 1:
        if baseline is not None or settings != GateSettings():
            raise UserError(
                "--baseline, --threshold, --all-runs and --max-age judge one cluster. Remove "
                "them, or give one archive."
            )
        _side_by_side(files, price or [], chosen, form, output)
        return
    if price:
        raise UserError(
            "--price needs two or more archives or bundles. For one cluster's costs, use "
            "`llmb-run estimate --price`."
        )
    if baseline is None and max_age is not None and form != "prometheus":
        raise UserError("--max-age applies only to a comparison. Add --baseline, or use --since.")
    with selected_runs(files[0] if files else load_cluster(), chosen, warn) as selection:
        reporting = Reporting(selection, settings, warn)
        if baseline is not None:
            reporting.compare(baseline)
        if form != "prometheus":
            every_run = chosen.with_acceptance().apply(selection.records.runs)
            if hidden := len(every_run) - len(selection.runs):
                print_err(f"{hidden} run(s) of `accept` or `tune` are left out. --tag shows them.")
            if not reporting.report.configurations:
                warn("There is no valid run to report.")
        if output:
            reporting.write(output, form)
            print_err(f"Wrote {output}")
            if form == "prometheus" and output.is_file() and output.suffix != ".prom":
                warn("node-exporter reads only files that end in .prom.")
        elif form == "table":
            show(reporting.document(), form)
        else:
            text = reporting.text(form)
            print(text, end="", flush=True)
            if form == "json":
                reporting.remember_baseline(_redirected_to(text))


def _side_by_side(
    files: list[Path], prices: list[str], chosen: Filter, form: Format, output: Path | None
) -> None:
    # These import all of `accept`, which is slow.
    from llmb_run.sidebyside.build import compare_files
    from llmb_run.sidebyside.document import SideBySideDocument

    if form == "prometheus":
        raise UserError("Prometheus takes the results of one cluster. Choose another --format.")
    try:
        numbers = [float(text) for given in prices for text in as_list(given) or [given]]
    except ValueError:
        given = ",".join(prices)
        raise UserError(f"--price takes numbers, as in 2.5,4, not '{given}'.") from None
    show(SideBySideDocument(compare_files(files, numbers, chosen, warn)), form, output)


def _redirected_to(text: str) -> Path | None:
    """Return stdout's path if it is a file that has only this text, as after `> base.json`."""
    path = Path("/dev/stdout")
    return path if path.is_file() and path.stat().st_size == len(text.encode()) else None
