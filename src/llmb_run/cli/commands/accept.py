"""`llmb-run accept`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llmb_run.accept import document as formats
from llmb_run.accept.attempt import Acceptor
from llmb_run.accept.page import renderer_for
from llmb_run.accept.record import REPORT_FILE
from llmb_run.accept.request import AcceptFlags, single_values
from llmb_run.cli import options
from llmb_run.cli.context import load_cluster
from llmb_run.cli.terminal.output import print_err, print_json, print_out, warn, write_output
from llmb_run.cli.views.acceptance import AcceptanceView, plan_text, verdict_text
from llmb_run.contract.paths import output_path
from llmb_run.planning.flags import parse_params


def accept(
    partition: Annotated[
        str | None, Option("--partition", metavar="NAME", help="Default: the config's.")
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
        str | None, Option("--duration", metavar="TIME", help="Of the burn-in. Default: 1h.")
    ] = None,
    queue_time: Annotated[
        str | None,
        Option("--queue-time", metavar="TIME", help="Wait so long for busy nodes, at each stage."),
    ] = None,
    peers_only: Annotated[
        bool, Option("--peers-only", help="Allow a pass where nothing gives a reference.")
    ] = False,
    retest: Annotated[
        bool, Option("--retest", help="Test again only what failed or was untested.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the last acceptance, or judge it again.")
    ] = False,
    params: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Set a parameter of the stages that have it."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and submit nothing.")] = False,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="Also write the report, as .html or .json."),
    ] = None,
    junit: Annotated[
        Path | None, Option("--junit", metavar="FILE", help="Also write JUnit XML, for CI.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Test every node and the fabric, and name the faulty parts. Exits with 3 unless all pass."""
    output, junit = (output_path(path) if path else None for path in (output, junit))
    render = renderer_for(output) if output else None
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
            print_err("\nThe jobs go on. `llmb-run accept --resume` takes up from here.")
        raise
    finally:
        progress.stop()
    print_out(formats.as_json(acceptance).rstrip() if as_json else verdict_text(acceptance))
    if progress.attempt:
        print_err(f"The report is {progress.attempt.dir / REPORT_FILE}")
    if render:
        write_output(render(acceptance), output)
    if junit:
        write_output(formats.as_junit(acceptance), junit)
    raise typer.Exit(0 if acceptance else 3)
