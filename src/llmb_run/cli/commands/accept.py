"""`llmb-run accept`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llmb_run.accept.attempt import Acceptor
from llmb_run.accept.document import FILE_FORMATS, AcceptanceDocument
from llmb_run.accept.record import REPORT_FILE
from llmb_run.accept.request import AcceptFlags, single_values
from llmb_run.cli import options
from llmb_run.cli.context import load_cluster
from llmb_run.cli.terminal.documents import show
from llmb_run.cli.terminal.output import print_err, print_json, print_out, warn
from llmb_run.cli.views.acceptance import AcceptanceView, plan_text
from llmb_run.contract.paths import output_path
from llmb_run.planning.flags import parse_params
from llmb_run.render.formats import format_of


def accept(
    partition: Annotated[
        str | None,
        Option("--partition", metavar="NAME", help="Partition to test. Default: from the config."),
    ] = None,
    nodelist: Annotated[
        str | None, Option("--nodelist", metavar="NODES", help="Test only these nodes.")
    ] = None,
    nodes: Annotated[
        int | None, Option("--nodes", min=1, metavar="N", help="Kubeflow: how many nodes to test.")
    ] = None,
    reservation: options.Reservation = None,
    level: Annotated[
        str | None,
        Option("--level", metavar="LEVEL", help="quick, standard (the default) or burn-in."),
    ] = None,
    duration: Annotated[
        str | None, Option("--duration", metavar="TIME", help="Length of the burn-in. Default: 1h.")
    ] = None,
    queue_time: Annotated[
        str | None,
        Option("--queue-time", metavar="TIME", help="How long each stage waits for busy nodes."),
    ] = None,
    peers_only: Annotated[
        bool, Option("--peers-only", help="Allow a pass for checks that have no reference value.")
    ] = False,
    retest: Annotated[
        bool, Option("--retest", help="Retest only the parts that failed or were untested.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue the last acceptance, or re-evaluate it.")
    ] = False,
    params: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Set a parameter in every stage that has it."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the plan without submitting jobs.")
    ] = False,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="Also write the report, as .html or .json."),
    ] = None,
    junit: options.Junit = None,
    as_json: options.AsJson = False,
) -> None:
    """Test every node and the fabric, and name the faulty parts.

    Exits with 3 unless everything passes.
    """
    output, junit = (output_path(path) if path else None for path in (output, junit))
    form = format_of(output, FILE_FORMATS) if output else None
    chosen = AcceptFlags(
        partition=partition,
        nodelist=nodelist,
        nodes=nodes,
        reservation=reservation,
        level=level.lower() if level else None,
        duration=duration,
        queue_time=queue_time,
        peers_only=peers_only,
        retest=retest,
        resume=resume,
        overrides=single_values(parse_params(params or [])),
    )
    acceptor = Acceptor(load_cluster(), chosen, warn)
    if dry_run:
        plan = acceptor.plan()
        if as_json:
            print_json(plan)
        else:
            print_out(plan_text(plan))
        return

    progress = AcceptanceView()
    try:
        acceptance = acceptor.run(progress)
    except KeyboardInterrupt:
        if progress.attempt:
            print_err("\nThe jobs are still running. Continue with `llmb-run accept --resume`.")
        raise
    finally:
        progress.stop()
    document = AcceptanceDocument(acceptance)
    show(document, "json" if as_json else "table")
    if progress.attempt:
        print_err(f"The report is {progress.attempt.dir / REPORT_FILE}")
    if form:
        show(document, form, output)
    if junit:
        show(document, "junit", junit)
    raise typer.Exit(0 if acceptance else 3)
