"""Showing a tuning: its plan, its progress and its ranking."""

import textwrap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from llmb_run.cli.terminal.output import print_err, table
from llmb_run.cli.terminal.progress import showing_progress
from llmb_run.config.resources import clock
from llmb_run.planning.sweeps import in_words
from llmb_run.runs.run import Run
from llmb_run.tune.model import TunedCandidate, Tuning
from llmb_run.tune.ranking import CONFIRMING_RUNS, MAX_RUNS
from llmb_run.tune.tuner import TuningProgress

_WIDTH = 100


class TuningView(TuningProgress):
    """Prints the plan and each trial on stderr."""

    def __init__(self) -> None:
        self.has_begun = False

    def began(self, plan: Tuning) -> None:
        self.has_begun = True
        print_err(f"{plan_text(plan)}\n")

    def sent(self, number: int, run: Run) -> None:
        print_err(f"Submitted job {run.record.job_id}: a trial of #{number}")

    def waiting(self, runs: Sequence[Run]) -> AbstractContextManager[Callable[[], None]]:
        return showing_progress(runs)


def plan_text(plan: Tuning) -> str:
    """The candidates, what is skipped, and the budget."""
    tried = [candidate for candidate in plan.candidates if candidate.number]
    rows = [
        [
            f"#{candidate.number}",
            _figure(candidate.estimated_memory_gb, ".3g", " GB"),
            in_words(candidate.settings),
        ]
        for candidate in tried
    ]
    first_round = len(tried) * plan.trial_device_hours
    budget = f"Budget: {_hours(plan.budget_device_hours)} device-hours"
    if plan.spent_device_hours:
        budget += f", of which {_hours(plan.spent_device_hours)} are spent."
    else:
        budget += f". One trial of each takes at most {_hours(first_round)}."
    return "\n".join(
        [
            f"Candidates for {plan.workload}_{plan.model_size} at scale {plan.scale}:",
            table(["", "MEMORY/DEVICE", "SETTINGS"], rows),
            *_left_out(plan),
            f"A trial times {plan.timed_steps} steps, within {clock(plan.trial_time_s)}. The "
            f"leaders get {CONFIRMING_RUNS} trials, or up to {MAX_RUNS} if they are close.",
            budget,
        ]
    )


def outcome_text(tuning: Tuning) -> str:
    """The ranking, the verdict, and the command for the winner or for each leader."""
    header = ["", "PLACE", "RUNS", "TOKENS/S", "OF FASTEST", "COMM", "BOUND", "MEMORY", "SETTINGS"]
    rows = [_row(candidate) for candidate in tuning.candidates if candidate.number]
    spent = (
        f"Spent {_hours(tuning.spent_device_hours)} of {_hours(tuning.budget_device_hours)} "
        f"device-hours. `llmb-run jobs --tag {tuning.id}` lists the trials."
    )
    lines = [table(header, rows), *_left_out(tuning), spent, *tuning.notes, ""]
    lines.append(
        textwrap.fill(str(tuning.reason), _WIDTH, break_on_hyphens=False, break_long_words=False)
    )
    if tuning.verdict in ("winner", "tie"):
        leaders = [each for each in tuning.candidates if each.place in ("winner", "leader")]
        lines += ["", *(str(leader.submit) for leader in leaders)]
    return "\n".join(lines)


def _left_out(tuning: Tuning) -> list[str]:
    return [
        f"#{each.number} is out: {each.reason}"
        if each.number
        else f"Skipped {in_words(each.settings)}: {each.reason}"
        for each in tuning.candidates
        if each.reason
    ]


def _row(candidate: TunedCandidate) -> list[str]:
    rate = candidate.tokens_per_s
    speed = _figure(rate.mean if rate else None, ",.0f")
    if rate and rate.ci95:
        speed += f" ± {rate.ci95[1] - rate.mean:,.0f}"
    relative = _figure(candidate.relative, ".1%")
    if candidate.relative_ci95:
        relative += " ({:.1%} to {:.1%})".format(*candidate.relative_ci95)
    breakdown = candidate.step_breakdown_s
    share = breakdown.shares()["communication"] if breakdown else None
    return [
        f"#{candidate.number}",
        candidate.place,
        str(rate.n if rate else 0),
        speed,
        relative,
        _figure(share, ".0%"),
        candidate.bound_by or "-",
        _figure(candidate.peak_memory_gb, ".1f", " GB"),
        in_words(candidate.settings),
    ]


def _figure(value: float | None, style: str, unit: str = "") -> str:
    return "-" if value is None else format(value, style) + unit


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
