"""The result of `tune`: the ranked candidates and a verdict."""

from dataclasses import dataclass, field
from typing import Literal

from llmb_run.contract.records.result import Bound, StepBreakdown
from llmb_run.report.model import Statistic

TuningVerdict = Literal["planned", "winner", "tie", "incomplete", "failed"]
Place = Literal["winner", "leader", "slower", "failed", "untried", "skipped"]


@dataclass(frozen=True, kw_only=True)
class TunedCandidate:
    """One combination of settings, and how its trials went."""

    # None if the combination was skipped.
    number: int | None
    settings: dict[str, object]
    place: Place
    # Why it failed or was skipped.
    reason: str | None = None
    estimated_memory_gb: float | None = None
    # The command that submits the full-length job.
    submit: str | None = None
    job_ids: list[str] = field(default_factory=list)
    # The metric that `Tuning.metric` names. `tokens_per_s` repeats it if that is the metric.
    main_metric: Statistic | None = None
    tokens_per_s: Statistic | None = None
    # Its speed relative to the fastest candidate's, from paired trials, and the 95% interval.
    relative: float | None = None
    relative_ci95: tuple[float, float] | None = None
    step_time_s: float | None = None
    step_breakdown_s: StepBreakdown | None = None
    bound_by: Bound | None = None
    peak_memory_gb: float | None = None


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The current state of a tuning. `candidates` is sorted fastest first."""

    # Also the tag of its runs. None in a dry run.
    id: str | None
    workload: str
    model_size: str
    scale: int
    # The name of the metric that the candidates are ranked by.
    metric: str
    verdict: TuningVerdict
    # Why the winner won, or why there is none.
    reason: str | None = None
    # The command for the winner, if there is one.
    submit: str | None = None
    budget_device_hours: float
    spent_device_hours: float
    trial_time_s: int
    # What the budget reserves for each trial.
    trial_device_hours: float
    timed_steps: int
    candidates: list[TunedCandidate]
    # Caveats about the ranking.
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        """True if the command would exit with 0, so that `assert tuning` fails on a failure."""
        return self.verdict in ("planned", "winner", "tie")
