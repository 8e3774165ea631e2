"""What `tune` gives: its candidates in their order, and a verdict."""

from dataclasses import dataclass, field
from typing import Literal

from llmb_run.contract.records.result import Bound, StepBreakdown
from llmb_run.report.model import Statistic

TuningVerdict = Literal["planned", "winner", "tie", "incomplete", "failed"]
Place = Literal["winner", "leader", "slower", "failed", "untried", "skipped"]


@dataclass(frozen=True, kw_only=True)
class TunedCandidate:
    """One combination of settings, and how its trials went."""

    # None for one that is skipped.
    number: int | None
    settings: dict[str, object]
    place: Place
    # Why it failed or was skipped.
    reason: str | None = None
    estimated_memory_gb: float | None = None
    # The command that sends the job in full.
    submit: str | None = None
    job_ids: list[str] = field(default_factory=list)
    tokens_per_s: Statistic | None = None
    # Its rate as a share of the fastest candidate's, in pairs of trials, and the 95% interval.
    relative: float | None = None
    relative_ci95: tuple[float, float] | None = None
    step_time_s: float | None = None
    step_breakdown_s: StepBreakdown | None = None
    bound_by: Bound | None = None
    peak_memory_gb: float | None = None


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """A tuning as it stands. `candidates` has the fastest first."""

    # Also the tag of its runs. None in a dry run.
    id: str | None
    workload: str
    model_size: str
    scale: int
    verdict: TuningVerdict
    # Why the winner won, or why there is none.
    reason: str | None = None
    # The command for the winner, if there is one.
    submit: str | None = None
    budget_device_hours: float
    spent_device_hours: float
    trial_time_s: int
    # What the budget sets aside for each trial.
    trial_device_hours: float
    timed_steps: int
    candidates: list[TunedCandidate]
    # What to know before trusting the ranking.
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        """True where the command exits with 0, so that `assert tuning` cannot pass a failure."""
        return self.verdict in ("planned", "winner", "tie")
