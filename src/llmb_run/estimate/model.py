"""The result of `estimate`. Its fields are those of the JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Literal

from llmb_run.runs.run import Run

# `model` includes assumptions, whose source then begins with "assumed".
Basis = Literal["measured", "scaled", "model"]


@dataclass(frozen=True)
class SourcedFigure:
    """A figure, and where it comes from."""

    value: float
    basis: Basis
    source: str
    job_ids: list[str] = field(default_factory=list)

    @classmethod
    def assumed(cls, value: float, reason: str = "no run has measured it") -> "SourcedFigure":
        return cls(value, "model", f"assumed: {reason}")

    @classmethod
    def of_runs(cls, values: Sequence[float], runs: Sequence[Run], scale: int) -> "SourcedFigure":
        """Return the median of runs of one scale, as a figure for a job of this `scale`."""
        own = runs[0].record.scale
        job_ids = [str(run.record.job_id) for run in runs]
        source = f"at scale {own}"
        return cls(median(values), "measured" if own == scale else "scaled", source, job_ids)

    def scaled(self, factor: float, how: str) -> "SourcedFigure":
        """Return a figure that is derived from this one."""
        basis: Basis = "model" if self.basis == "model" else "scaled"
        return replace(self, value=self.value * factor, basis=basis, source=f"{self.source}, {how}")


@dataclass(frozen=True, kw_only=True)
class EstimateInputs:
    """The figures from which an estimate is computed."""

    tokens_per_s: SourcedFigure
    step_s: SourcedFigure
    # Logging, bookkeeping and validation, for each step.
    between_steps_s: SourcedFigure
    startup_s: SourcedFigure
    compiling_s: SourcedFigure
    # What else happens once: the warm-up, the last evaluation and shutting down.
    ending_s: SourcedFigure
    # None if the model is unknown, and no run has saved it.
    checkpoint_gb: SourcedFigure | None
    save_s: SourcedFigure
    # How long a save holds up the steps. Unless it is in the background, that is `save_s`.
    stall_s: SourcedFigure
    load_s: SourcedFigure
    # From a failure until the next attempt begins.
    waiting_s: SourcedFigure


@dataclass(frozen=True, kw_only=True)
class TrainingEstimate:
    """The time and cost of training one job on a number of tokens."""

    workload: str
    model_size: str
    dtype: str
    scale: int
    nodes: int
    # The parameters and variables that were given.
    settings: dict[str, object]
    tokens: int
    steps: int
    # While it runs steps. `basis` is this figure's.
    tokens_per_s: float
    basis: Basis
    goodput: float
    # These three are None if failures would hardly let the run advance.
    days: float | None
    device_hours: float | None
    cost: float | None
    checkpoint_gb: float | None
    # The interval that the figures are for, and the best one. None means no checkpoints.
    checkpoint_interval_s: float | None
    checkpoint_interval_steps: int | None
    best_checkpoint_interval_s: float | None
    best_checkpoint_interval_steps: int | None
    price: float | None
    failure_rate: float
    # From a failure until the steps go on.
    restart_s: float
    inputs: EstimateInputs
    notes: list[str]
