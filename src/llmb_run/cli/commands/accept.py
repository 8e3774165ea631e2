"""`llmb-run accept`."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.status import Status
from rich.text import Text
from typer import Option

from llmb_run.accept.attempt import Acceptor
from llmb_run.accept.bundle import judge_bundle
from llmb_run.accept.model import Acceptance
from llmb_run.accept.output.document import FILE_FORMATS, AcceptanceDocument
from llmb_run.accept.plan import AcceptancePlan
from llmb_run.accept.record import AcceptanceAttempt
from llmb_run.accept.request import AcceptFlags, single_values
from llmb_run.accept.revisions import REPORT_FILE
from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.terminal.documents import show
from llmb_run.cli.terminal.output import print_err, print_json, print_out, table, warn
from llmb_run.config.resources import clock
from llmb_run.contract.errors import UserError
from llmb_run.contract.paths import output_path
from llmb_run.jobs.run_batch import Listener
from llmb_run.planning.flags import parse_params
from llmb_run.render.formats import format_of
from llmb_run.storage.bundle import bundle_path, make_bundle
from llmb_run.topology.hostlist import some_nodes

# In a log: how soon a change is printed, and how soon the same line is repeated.
_SECONDS_BETWEEN_LINES = 15
_SECONDS_BETWEEN_REPEATS = 60


def accept(
    partition: Annotated[
        str | None,
        Option("--partition", metavar="NAME", help="Test this partition. Default: the config's."),
    ] = None,
    nodelist: Annotated[
        str | None, Option("--nodelist", metavar="NODES", help="Test only these nodes.")
    ] = None,
    nodes: Annotated[
        int | None, Option("--nodes", min=1, metavar="N", help="Kubeflow: test N nodes.")
    ] = None,
    reservation: options.Reservation = None,
    level: Annotated[
        str | None,
        Option(
            "--level",
            metavar="LEVEL",
            help="Choose smoke, quick, standard (the default) or burn-in.",
        ),
    ] = None,
    duration: Annotated[
        str | None,
        Option("--duration", metavar="TIME", help="Run the burn-in for this long. Default: 1h."),
    ] = None,
    queue_time: Annotated[
        str | None,
        Option(
            "--queue-time",
            metavar="TIME",
            help="Wait this long for busy nodes in each stage, instead of skipping them.",
        ),
    ] = None,
    paths: Annotated[
        list[str] | None,
        Option(
            "--path",
            metavar="DIR",
            help="Test this file system. Repeatable. Default, from standard up: the install's.",
        ),
    ] = None,
    peers_only: Annotated[
        bool, Option("--peers-only", help="Allow a pass for checks that have no reference value.")
    ] = False,
    baseline: Annotated[
        str | None,
        Option(
            "--baseline",
            metavar="ID|FILE",
            help="Compare with this earlier pass, or with none. Default: the partition's last.",
        ),
    ] = None,
    retest: Annotated[
        bool, Option("--retest", help="Retest only the parts that failed or were untested.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue the last acceptance, or judge it again.")
    ] = False,
    params: options.StageParams = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the plan and its duration, and submit nothing.")
    ] = False,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="Also write the report, as .html or .json."),
    ] = None,
    bundle: Annotated[
        Path | None,
        Option(
            "--bundle",
            metavar="FILE",
            help="Pack the acceptance as a .tar.zst. With no --level, pack the last one.",
        ),
    ] = None,
    source: Annotated[
        Path | None,
        Option(
            "--from", metavar="FILE", help="Judge a bundle again. Needs no cluster and no install."
        ),
    ] = None,
    junit: options.Junit = None,
    as_json: options.AsJson = False,
) -> None:
    """Test every node and the fabric, and name the faulty parts.

    Exits with 3 unless everything passes. The times below are estimates for a few healthy GPU
    nodes, without time in the queue. --dry-run gives the estimate for your cluster.

    \b
    smoke     1 minute    Briefly tests each node, and the paths between nodes.
    quick     3 minutes   Tests those for longer, and adds the collectives.
    standard  12 minutes  Adds storage, training and scaling.
    burn-in   90 minutes  Adds a long load on the nodes, then on the fabric.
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
        paths=tuple(paths or ()),
        peers_only=peers_only,
        baseline=baseline,
        retest=retest,
        resume=resume,
        overrides=single_values(parse_params(params or [])),
    )
    if source:
        if bundle or dry_run or chosen != AcceptFlags(peers_only=peers_only):
            raise UserError(
                "--from judges a bundle as it is. It takes only --peers-only and output flags."
            )
        acceptance = judge_bundle(source, peers_only, warn)
        show(AcceptanceDocument(acceptance), "json" if as_json else "table")
    else:
        target = bundle_path(bundle) if bundle else None
        cluster = load_cluster()
        acceptor = Acceptor(cluster, replace(chosen, is_packing=bool(bundle)), warn)
        if dry_run:
            plan = acceptor.plan()
            if as_json:
                print_json(plan)
            else:
                print_out(_plan_text(plan))
            return
        acceptance = run_acceptance(acceptor, as_json)
        if target and acceptor.dossier:
            make_bundle(cluster, acceptor.dossier, acceptance, target, warn)
            print_err(f"Wrote {target}")
    if form:
        show(AcceptanceDocument(acceptance), form, output)
    if junit:
        show(AcceptanceDocument(acceptance), "junit", junit)
    raise typer.Exit(0 if acceptance else 3)


def run_acceptance(acceptor: Acceptor, as_json: bool) -> Acceptance:
    """Run an acceptance, and show its progress and verdict."""
    progress = AcceptanceView()
    try:
        acceptance = acceptor.run(progress)
    except KeyboardInterrupt:
        if progress.attempt:
            print_err("\nThe jobs are still running. Continue with `llmb-run accept --resume`.")
        raise
    finally:
        progress.stop()
    show(AcceptanceDocument(acceptance), "json" if as_json else "table")
    if progress.attempt:
        print_err(f"The report is {progress.attempt.dir / REPORT_FILE}")
    return acceptance


class AcceptanceView(Listener[AcceptanceAttempt]):
    """Shows a live status line on a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        self.attempt: AcceptanceAttempt | None = None
        self._began_at = time.monotonic()
        self._printed = ("", 0.0)
        self._status = Status("", console=Console(stderr=True)) if sys.stderr.isatty() else None

    def began(self, plan: AcceptanceAttempt) -> None:
        self.attempt = plan
        print_err(f"{plan.id}: level {plan.request.level}")

    def step_progress(self, summary: str) -> None:
        last_summary, printed_at = self._printed
        pause_s = _SECONDS_BETWEEN_REPEATS if summary == last_summary else _SECONDS_BETWEEN_LINES
        if self._status:
            self._status.update(Text(self._timed(summary)))
            self._status.start()
        elif time.monotonic() > printed_at + pause_s:
            print_err(self._timed(summary))
            self._printed = (summary, time.monotonic())

    def step_ended(self, summary: str) -> None:
        self.stop()
        self._printed = ("", 0.0)
        print_err(self._timed(summary))

    def stop(self) -> None:
        if self._status:
            self._status.stop()

    def _timed(self, text: str) -> str:
        return f"{clock(time.monotonic() - self._began_at)}  {text}"


def _plan_text(plan: AcceptancePlan) -> str:
    place = f" of partition {plan.partition}" if plan.partition else ""
    lines = [f"Level {plan.level}, on {len(plan.nodes)} node(s){place}: {some_nodes(plan.nodes)}"]
    if len(plan.nodes) > 1:
        lines.append(f"Leaf switches: {some_nodes(plan.switches) or 'none known'}")
    lines += plan.remarks
    if plan.paths:
        lines.append(f"File systems: {', '.join(plan.paths)}")
    if plan.baseline:
        lines.append(f"Earlier pass to compare with: {plan.baseline}")
    rows = [
        [
            item.stage,
            item.workload,
            str(item.jobs),
            f"{item.requirements:,}",
            clock(item.expected_s),
            clock(item.time_limit_s),
        ]
        for item in plan.stages
    ]
    header = ["STAGE", "WORKLOAD", "JOBS", "REQUIREMENTS", "EXPECTED", "TIME LIMIT"]
    lines += ["", table(header, rows), ""]
    lines.append(
        f"A healthy cluster takes about {clock(plan.expected_s)}, plus any time in the queue."
    )
    if plan.obstacles:
        lines += ["No pass is possible:", *(f"  {line}" for line in plan.obstacles)]
    return "\n".join([*lines, "Dry run: nothing was submitted."])
