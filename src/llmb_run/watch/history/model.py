"""The types of a history. Their fields are those of the JSON, and a night is a date as text."""

from dataclasses import dataclass
from typing import Literal

from llmb_run.contract.records.measurement import Better
from llmb_run.contract.records.result import StepBreakdown
from llmb_run.report.model import Setup

SCHEMA_VERSION = 1
# A change has lasted, and a node has been slow again and again, after this many nights.
LASTING_NIGHTS = 3
# Smaller moves are not worth anyone's morning, however sure they are.
MIN_CHANGE = 0.015

# `unread` is an outside recipe's run that completed, and whose output has no figure that we know.
RunOutcome = Literal["valid", "failed", "unfinished", "unread"]
DifferenceKind = Literal["setting", "variable", "version", "nodes"]
NodeStatus = Literal["slow", "faulty", "watch", "recovered", "ok", "not compared"]


@dataclass(frozen=True)
class Difference:
    """Something that was not the same on a night as on the one before. None is `unset`."""

    night: str
    kind: DifferenceKind
    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class StepPart:
    """The part of the step, such as `communication`, that did most to bring a change about."""

    name: str
    before_s: float
    after_s: float


@dataclass(frozen=True)
class Change:
    """A figure's move from one level to another, in one step or gradually."""

    # The first night off the old level, and the last one with a value before it.
    night: str
    previous_night: str
    # The first night at the new level. For a step it is `night`.
    end_night: str
    is_gradual: bool
    before: float
    after: float
    # -0.05 if the figure fell by 5%. None if it has values of zero or below.
    relative: float | None
    is_loss: bool
    # How many nights with a value the new level has held.
    nights: int
    differences: list[Difference]
    # Of a throughput, if the runs on both sides tell where their steps went.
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
    """One figure of a configuration, night by night."""

    name: str
    unit: str
    better: Better
    points: list[Point]
    # The standard deviation between nights, as a share of the level. None if it is not known.
    noise: float | None
    changes: list[Change]
    # A move in the last nights that is not yet seen to last.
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
    """One configuration over time. Its settings may have changed on the way."""

    label: str
    # The latest.
    setup: Setup
    nights: list[Night]
    # The throughput comes first.
    trends: list[Trend]
    # Every change of a setting, a variable or a version, whether or not a figure moved.
    differences: list[Difference]


@dataclass(frozen=True)
class NodeNight:
    """A node's worst share of its peers' speed on one night. None if it was only flagged."""

    night: str
    speed: float | None
    is_slow: bool


@dataclass(frozen=True)
class NodeEvidence:
    """One way in which a node was slow, or faulty, again and again."""

    # A measurement, a finding's check, or the configuration whose runs were slow with the node.
    name: str
    source: Literal["measured", "flagged", "included"]
    slow_nights: int
    nights: int
    first_night: str
    last_night: str
    # The median of the slow nights.
    speed: float | None
    # The nights on which it has been tested, and was sound, since `last_night`.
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

    @property
    def is_named(self) -> bool:
        """Whether it has been slow or faulty again and again, and has not recovered."""
        return self.status in ("slow", "faulty")


@dataclass(frozen=True)
class RunRow:
    """One run. Only a valid one has figures."""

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
    # By title and unit, the median over nodes and devices.
    measurements: dict[str, float]
    # The overrides and variables that it was submitted with.
    settings: dict[str, object]
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class History:
    """Each configuration and each node over time, and the runs behind them, the oldest first."""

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
        """Those of every configuration."""
        return [trend for item in self.configurations for trend in item.trends]
