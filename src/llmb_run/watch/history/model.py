"""The types of a history. Their fields are those of the JSON, and a night is a date as text."""

from dataclasses import dataclass
from typing import Literal

from llmb_run.contract.records.measurement import Better
from llmb_run.contract.records.result import StepBreakdown
from llmb_run.report.model import Setup

SCHEMA_VERSION = 1
# After this many nights, a change counts as lasting and a node as repeatedly slow.
LASTING_NIGHTS = 3
# Smaller changes are not reported, even if they are statistically significant.
MIN_CHANGE = 0.015

# `unread` is an outside recipe's run that completed, but whose output has no known metric.
RunOutcome = Literal["valid", "failed", "unfinished", "unread"]
DifferenceKind = Literal["setting", "variable", "version", "nodes"]
NodeStatus = Literal["slow", "faulty", "watch", "recovered", "ok", "not compared"]


@dataclass(frozen=True)
class Difference:
    """Something that changed from one night to the next. None means unset."""

    night: str
    kind: DifferenceKind
    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class StepPart:
    """The part of the step, such as `communication`, that contributed most to a change."""

    name: str
    before_s: float
    after_s: float


@dataclass(frozen=True)
class Change:
    """A metric's move from one level to another, in one step or gradually."""

    # The first night off the old level, and the last one with a value before it.
    night: str
    previous_night: str
    # The first night at the new level. For a step it is `night`.
    end_night: str
    is_gradual: bool
    before: float
    after: float
    # -0.05 if the metric fell by 5%. None if it has zero or negative values.
    relative: float | None
    is_loss: bool
    # How many nights have a value at the new level.
    nights: int
    differences: list[Difference]
    # Set for a throughput, if the runs on both sides have a step breakdown.
    step_part: StepPart | None


@dataclass(frozen=True)
class Point:
    """The median of one night's valid runs."""

    night: str
    value: float
    # The median of the nights between the steps around this one, following any gradual change.
    level: float
    is_outlier: bool


@dataclass(frozen=True)
class Trend:
    """One metric of a configuration, night by night."""

    name: str
    unit: str
    better: Better
    points: list[Point]
    # The standard deviation between nights, as a share of the level. None if it is not known.
    noise: float | None
    changes: list[Change]
    # A move in the last nights that is too new to count as lasting.
    recent: Change | None

    @property
    def can_show_change(self) -> bool:
        """Whether it has enough nights for two levels."""
        return len(self.points) >= 2 * LASTING_NIGHTS

    @property
    def has_standing_loss(self) -> bool:
        """Whether the latest level is worse than the one before some lasting loss."""
        if self.changes and self.changes[-1].is_loss:
            return True
        sign = 1 if self.better == "higher" else -1
        latest = self.points[-1].level
        return any(
            change.is_loss and sign * (change.before - latest) > MIN_CHANGE * abs(change.before)
            for change in self.changes
        )


@dataclass(frozen=True)
class Night:
    """How many runs a configuration had on one night."""

    night: str
    runs: int
    valid: int
    failed: int


@dataclass(frozen=True)
class ConfigurationHistory:
    """One configuration over time. Its settings may have changed along the way."""

    label: str
    # The latest setup.
    setup: Setup
    nights: list[Night]
    # The throughput comes first.
    trends: list[Trend]
    # Every change of a setting, a variable or a version, whether or not a metric moved.
    differences: list[Difference]


@dataclass(frozen=True)
class NodeNight:
    """A node's worst speed relative to its peers on one night. None if it was only flagged."""

    night: str
    speed: float | None
    is_slow: bool


@dataclass(frozen=True)
class NodeEvidence:
    """One test in which a node was repeatedly slow or faulty."""

    # A measurement, a finding's check, or the configuration whose runs were slow with the node.
    name: str
    source: Literal["measured", "flagged", "included"]
    slow_nights: int
    nights: int
    first_night: str
    last_night: str
    # Its median relative speed on the slow nights.
    speed: float | None
    # How many nights it has passed this test since `last_night`.
    sound_nights: int
    has_recovered: bool
    # Nodes that were in all the same runs, so that any of them may be the slow one.
    together_with: list[str]


@dataclass(frozen=True)
class NodeHistory:
    """One node over time."""

    node: str
    status: NodeStatus
    nights: list[NodeNight]
    evidence: list[NodeEvidence]
    # Its status from `accept`, if it has one.
    accept: str | None = None

    @property
    def is_named(self) -> bool:
        """Whether it has repeatedly been slow or faulty, and has not recovered."""
        return self.status in ("slow", "faulty")


@dataclass(frozen=True)
class RunRow:
    """One run. Only a valid one has metrics."""

    night: str
    submitted_at: str
    configuration: str
    workload: str
    model_size: str
    dtype: str
    scale: int
    job_id: str | None
    run_id: str
    batch: str | None
    tag: str | None
    state: str
    outcome: RunOutcome
    reason: str | None
    nodes: list[str]
    flagged_nodes: list[str]
    metrics: dict[str, float]
    step_breakdown_s: StepBreakdown | None
    # The median over nodes and devices, by title and unit.
    measurements: dict[str, float]
    # The overrides and variables that it was submitted with.
    settings: dict[str, object]
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class History:
    """Each configuration and each node over time, and the runs behind them, oldest first."""

    schema_version: int = SCHEMA_VERSION
    llmb_run: str
    generated_at: str
    configurations: list[ConfigurationHistory]
    # The worst first.
    nodes: list[NodeHistory]
    runs: list[RunRow]
    # What could not be read, and may hide runs.
    damaged: list[str]

    @property
    def trends(self) -> list[Trend]:
        """The trends of every configuration."""
        return [trend for item in self.configurations for trend in item.trends]
