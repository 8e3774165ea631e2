"""Showing an acceptance: its plan, its progress and its verdict."""

import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.status import Status
from rich.text import Text

from llmb_run.accept import document as text
from llmb_run.accept.attempt import AcceptancePlan
from llmb_run.accept.model import Acceptance
from llmb_run.accept.record import AcceptanceAttempt, SentStep
from llmb_run.accept.running import AcceptanceProgress
from llmb_run.cli.terminal.output import print_err, table
from llmb_run.config.resources import clock
from llmb_run.runs.run import Run
from llmb_run.topology.hostlist import some_nodes

_SECONDS_BETWEEN_LINES = 15
_MAX_FINDINGS = 50


class AcceptanceView(AcceptanceProgress):
    """A live line on a terminal, and in a log a line now and then."""

    def __init__(self) -> None:
        self.attempt: AcceptanceAttempt | None = None
        self._began_at = time.monotonic()
        self._printed = ("", 0.0)
        self._status = Status("", console=Console(stderr=True)) if sys.stderr.isatty() else None

    def began(self, attempt: AcceptanceAttempt) -> None:
        self.attempt = attempt
        print_err(f"{attempt.id}: level {attempt.request.level}")

    def waiting(self, step: SentStep, runs: Sequence[Run]) -> None:
        states = Counter(run.status.state.lower() for run in runs)
        states["not yet sent"] = len(step.groups) - len(runs)
        counts = ", ".join(f"{count} {state}" for state, count in states.items() if count)
        line = f"{_title(step)}; jobs: {counts}"
        last_line, printed_at = self._printed
        if self._status:
            self._status.update(Text(f"{self._elapsed()}  {line}"))
            self._status.start()
        elif line != last_line and time.monotonic() > printed_at + _SECONDS_BETWEEN_LINES:
            print_err(f"{self._elapsed()}  {line}")
            self._printed = (line, time.monotonic())

    def ended(self, step: SentStep, runs: Sequence[Run]) -> None:
        self.stop()
        self._printed = ("", 0.0)
        outcome = f"{sum(run.fault is None for run in runs)} of {len(step.groups)} job(s) completed"
        if step.skipped:
            outcome += f"; {some_nodes(step.skipped)} could not be had"
        print_err(f"{self._elapsed()}  {_title(step)}; {outcome}")

    def stop(self) -> None:
        if self._status:
            self._status.stop()

    def _elapsed(self) -> str:
        return clock(time.monotonic() - self._began_at)


def _title(step: SentStep) -> str:
    title = f"{step.stage}: {step.purpose} {some_nodes(step.subjects or step.partners)}"
    return (
        f"{title} beside {some_nodes(step.partners)}" if step.subjects and step.partners else title
    )


def plan_text(plan: AcceptancePlan) -> str:
    place = f" of partition {plan.partition}" if plan.partition else ""
    lines = [f"Level {plan.level}, on {len(plan.nodes)} node(s){place}: {some_nodes(plan.nodes)}"]
    if len(plan.nodes) > 1:
        lines.append(f"Leaf switches: {some_nodes(plan.switches) or 'none known'}")
    by_reason: dict[str, list[str]] = {}
    for node, reason in plan.untested.items():
        by_reason.setdefault(reason, []).append(node)
    lines += [f"Would be untested: {some_nodes(nodes)} ({why})" for why, nodes in by_reason.items()]
    rows = [
        [item.stage, item.workload, str(item.jobs), clock(item.time_limit_s)]
        for item in plan.stages
    ]
    stages = table(["STAGE", "WORKLOAD", "JOBS", "TIME LIMIT"], rows)
    return "\n".join([*lines, "", stages, "", "Dry run: nothing was submitted."])


def verdict_text(acceptance: Acceptance) -> str:
    parts = []
    if acceptance.checks:
        checks = text.check_table(acceptance)
        parts.append(table(checks.header, checks.rows))
    if remarks := acceptance.not_judged[len(acceptance.obstacles) :]:
        parts.append(_listed("Not judged:", remarks))
    for finding in acceptance.findings[:_MAX_FINDINGS]:
        figures = text.figures_of(finding)
        title = f"{finding.severity.upper()}  {text.subject_of(finding)}  ({finding.check}"
        title += f": {figures})" if figures else ")"
        parts.append(_listed(title, [finding.message, finding.action or ""]))
    if (more := len(acceptance.findings) - _MAX_FINDINGS) > 0:
        parts.append(f"The report has {more} more findings.")
    if acceptance.obstacles:
        parts.append(_listed("This prevents a pass:", acceptance.obstacles))
    if commands := [line for line in (acceptance.exclude, *acceptance.drain) if line]:
        heading = "To keep jobs off the failed nodes, and to take them out of service:"
        parts.append("\n  ".join([heading, *commands]))
    parts.append(f"{text.headline(acceptance)}. {text.node_counts(acceptance)}.")
    return "\n\n".join(parts)


def _listed(heading: str, lines: Sequence[str]) -> str:
    wrapped = (
        textwrap.fill(
            line, 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
        )
        for line in lines
        if line
    )
    return "\n".join([heading, *wrapped])
