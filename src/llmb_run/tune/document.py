"""The output of `llmb-run tune`: the plan, and the ranking."""

import textwrap
from dataclasses import dataclass

from llmb_run.config.resources import clock
from llmb_run.contract.kinds.main_metric import TOKENS_PER_S
from llmb_run.planning.sweeps import in_words
from llmb_run.render.document import Document, Table
from llmb_run.render.text import formatted, percent
from llmb_run.tune.model import TunedCandidate, Tuning
from llmb_run.tune.ranking import CONFIRMING_RUNS, MAX_RUNS


@dataclass
class TuningPlanDocument(Document):
    """The candidates, the skipped ones, and the budget."""

    plan: Tuning

    def data(self) -> object:
        return self.plan

    def blocks(self) -> list[Table]:
        plan = self.plan
        rows = [
            [
                f"#{candidate.number}",
                formatted(candidate.estimated_memory_gb, ".3g", " GB"),
                in_words(candidate.settings),
            ]
            for candidate in plan.candidates
            if candidate.number
        ]
        work = f"times {plan.timed_steps} steps," if plan.timed_steps else "runs"
        trials = (
            f"A trial {work} within {clock(plan.trial_time_s)}. The "
            f"leaders get {CONFIRMING_RUNS} trials, or up to {MAX_RUNS} if they are close."
        )
        budget = f"Budget: {_hours(plan.budget_device_hours)} device-hours"
        if plan.spent_device_hours:
            budget += f", of which {_hours(plan.spent_device_hours)} are spent."
        else:
            first_round = len(rows) * plan.trial_device_hours
            budget += f". One trial of each takes at most {_hours(first_round)} of them."
        title = f"Candidates for {plan.workload}_{plan.model_size} at scale {plan.scale}"
        caption = "\n".join([*_left_out(plan), trials, budget])
        return [Table(title, ["", "MEMORY/DEVICE", "SETTINGS"], rows, caption)]


@dataclass
class TuningDocument(Document):
    """The ranking, the verdict, and the command to submit the winner or each leader."""

    tuning: Tuning

    def data(self) -> object:
        return self.tuning

    def blocks(self) -> list[Table | str]:
        tuning = self.tuning
        is_tokens = tuning.metric == TOKENS_PER_S
        metric, style = ("TOKENS/S", ",.0f") if is_tokens else (tuning.metric.upper(), ".4g")
        header = ["", "PLACE", "RUNS", metric, "OF FASTEST", "COMM", "BOUND", "MEMORY"]
        rows = [_row(candidate, style) for candidate in tuning.candidates if candidate.number]
        spent = (
            f"Spent {_hours(tuning.spent_device_hours)} of {_hours(tuning.budget_device_hours)} "
            f"device-hours. `llmb-run jobs --tag {tuning.id}` lists the trials."
        )
        caption = "\n".join([*_left_out(tuning), spent, *tuning.notes])
        blocks: list[Table | str] = [
            Table("Ranking", [*header, "SETTINGS"], rows, caption, is_main=True),
            textwrap.fill(str(tuning.reason), 100, break_on_hyphens=False, break_long_words=False),
        ]
        if tuning.verdict in ("winner", "tie"):
            leaders = [each for each in tuning.candidates if each.place in ("winner", "leader")]
            blocks.append("\n".join(str(leader.submit) for leader in leaders))
        return blocks


def _left_out(tuning: Tuning) -> list[str]:
    return [
        f"#{each.number} was dropped: {each.reason}"
        if each.number
        else f"Skipped {in_words(each.settings)}: {each.reason}"
        for each in tuning.candidates
        if each.reason
    ]


def _row(candidate: TunedCandidate, style: str) -> list[str]:
    value = candidate.main_metric
    speed = formatted(value.mean if value else None, style)
    if value and value.ci95:
        speed += f" ± {value.ci95[1] - value.mean:{style}}"
    relative = percent(candidate.relative)
    if candidate.relative_ci95:
        relative += " ({:.1%} to {:.1%})".format(*candidate.relative_ci95)
    breakdown = candidate.step_breakdown_s
    share = breakdown.shares()["communication"] if breakdown else None
    return [
        f"#{candidate.number}",
        candidate.place,
        str(value.n if value else 0),
        speed,
        relative,
        formatted(share, ".0%"),
        candidate.bound_by or "-",
        formatted(candidate.peak_memory_gb, ".1f", " GB"),
        in_words(candidate.settings),
    ]


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
