"""`llmb-run triage` and `llmb-run examples`, which the nightly watch is made from."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from llmb_run.accept.attempt import Acceptor
from llmb_run.accept.output.document import finding_text
from llmb_run.accept.request import single_values
from llmb_run.api.reporting import Reporting, selected_runs
from llmb_run.cli import options
from llmb_run.cli.app import load_cluster, report_error
from llmb_run.cli.commands.accept import run_acceptance
from llmb_run.cli.filters import RunFilter
from llmb_run.cli.options import with_option_groups
from llmb_run.cli.terminal.output import print_out, warn
from llmb_run.config.durations import duration_flag
from llmb_run.contract.errors import LlmbError, ignore
from llmb_run.contract.paths import user_path
from llmb_run.gate.compare import DEFAULT_THRESHOLD, GateSettings
from llmb_run.planning.flags import parse_params
from llmb_run.site.examples import copy_examples
from llmb_run.topology.hostlist import some_nodes
from llmb_run.watch.triage import DEFAULT_QUEUE_TIME, plan_triage, suspect_runs


@with_option_groups
def triage(
    baseline: Annotated[
        Path, Option("--baseline", metavar="FILE", help="Judge the runs against this baseline.")
    ],
    threshold: options.Threshold = DEFAULT_THRESHOLD,
    max_age: options.MaxAge = None,
    *,
    chosen: RunFilter,
    queue_time: Annotated[
        str, Option("--queue-time", metavar="TIME", help="Wait this long for busy nodes.")
    ] = DEFAULT_QUEUE_TIME,
    params: options.StageParams = None,
) -> None:
    """Find the faulty part when the latest runs do not pass.

    Judges the runs as `compare` does, then runs a quick `accept` on the nodes of those that did
    not pass. It can find faults, but clears none. Exits with 3 unless the runs pass.
    """
    settings = GateSettings.parse(threshold, False, max_age)
    duration_flag("--queue-time", queue_time)  # refuse it on a good night too
    overrides = single_values(parse_params(params or []))
    cluster = load_cluster()
    with selected_runs(cluster, chosen, warn) as selection:
        comparison = Reporting(selection, settings, ignore).compare(baseline)
        runs = suspect_runs(selection, comparison.verdicts, settings.max_age_s)
        if not runs:
            reason = "The runs pass" if comparison.passed else "No recent run is to blame"
            print_out(f"{reason}, so no node is tested.")
            raise typer.Exit(0 if comparison.passed else 3)
        plan = plan_triage(cluster, selection, runs, warn)
    for line in plan.omissions:
        print_out(line)
    for fault in plan.known_faults:
        print_out(f"Still open since {fault.acceptance}:\n{finding_text(fault.finding)}\n")
    code = 3
    verdicts = []
    for test in plan.tests:
        peers = f", with {some_nodes(test.peers)} as peers" if test.peers else ""
        print_out(f"Testing {some_nodes(test.suspects)}{peers}.")
        try:
            acceptor = Acceptor(cluster, test.flags(queue_time, overrides), warn)
            verdicts.append(run_acceptance(acceptor, as_json=False).verdict)
        except LlmbError as error:  # another partition may still be tested
            code = report_error(error)
    if plan.known_faults or "fail" in verdicts:
        print_out("After the repair, run `llmb-run accept --retest` to clear the fault.")
    elif code == 3 and set(verdicts) == {"pass"}:
        print_out(
            "No faulty part was found, and the runs still do not pass. `llmb-run history` shows "
            "what else has changed."
        )
    else:
        print_out("No part could be named, as the test is incomplete.")
    raise typer.Exit(code)


def examples(
    folder: Annotated[Path, Argument(metavar="DIR", help="Write the files into DIR.")],
    force: Annotated[bool, Option("--force", help="Overwrite existing files that differ.")] = False,
) -> None:
    """Copy the example files, such as the nightly script.

    They include the alert rules, the dashboard, the health prolog and some job files.
    """
    for path in copy_examples(user_path(folder), force):
        print_out(f"Wrote {path}")
