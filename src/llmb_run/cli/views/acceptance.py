"""Showing an acceptance's plan and progress."""

import sys
import time

from rich.console import Console
from rich.status import Status
from rich.text import Text

from llmb_run.accept.attempt import AcceptancePlan
from llmb_run.accept.record import AcceptanceAttempt
from llmb_run.cli.terminal.output import print_err, table
from llmb_run.config.resources import clock
from llmb_run.contract.grouping import grouped
from llmb_run.jobs.run_batch import Listener
from llmb_run.topology.hostlist import some_nodes

_SECONDS_BETWEEN_LINES = 15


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
        if self._status:
            self._status.update(Text(self._timed(summary)))
            self._status.start()
        elif summary != last_summary and time.monotonic() > printed_at + _SECONDS_BETWEEN_LINES:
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


def plan_text(plan: AcceptancePlan) -> str:
    place = f" of partition {plan.partition}" if plan.partition else ""
    lines = [f"Level {plan.level}, on {len(plan.nodes)} node(s){place}: {some_nodes(plan.nodes)}"]
    if len(plan.nodes) > 1:
        lines.append(f"Leaf switches: {some_nodes(plan.switches) or 'none known'}")
    for nodes in grouped(plan.untested, plan.untested.get):
        lines.append(f"Would be untested: {some_nodes(nodes)} ({plan.untested[nodes[0]]})")
    rows = [
        [item.stage, item.workload, str(item.jobs), clock(item.time_limit_s)]
        for item in plan.stages
    ]
    stages = table(["STAGE", "WORKLOAD", "JOBS", "TIME LIMIT"], rows)
    return "\n".join([*lines, "", stages, "", "Dry run: nothing was submitted."])
