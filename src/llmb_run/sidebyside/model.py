"""The types of a side-by-side report. Their fields are those of the JSON."""

from dataclasses import dataclass, field

from llmb_run.contract.records.measurement import Better
from llmb_run.report.model import Outcome

SCHEMA_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class AcceptanceSummary:
    """A bundle's verdict, judged again from its evidence."""

    id: str
    verdict: Outcome
    level: str
    nodes: int
    failed_nodes: int
    untested_nodes: int
    faults: list[str]
    # Why the verdict claims less than a full test would.
    narrowed: list[str]


@dataclass(frozen=True, kw_only=True)
class ComparedCluster:
    """One archive or bundle."""

    # No two clusters of a report have the same name.
    name: str
    file: str
    # Of one device-hour.
    price: float | None
    valid_runs: int
    # None for an archive.
    acceptance: AcceptanceSummary | None
    # Its hardware and software.
    facts: dict[str, str]
    # What the file holds that is in no figure, and why.
    left_out: list[str]
    # What a reader should know before trusting its figures.
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class FigureValue:
    """One cluster's value of a figure."""

    cluster: str
    # The mean over the runs. None if the cluster does not have the figure.
    value: float | None = None
    # None for one run.
    ci95: tuple[float, float] | None = None
    runs: int = 0
    # If the value is a median over nodes, devices or links: the worst of them.
    worst: float | None = None
    # The value divided by that of `ratio_to`, the first cluster that did the same work.
    ratio: float | None = None
    ratio_ci95: tuple[float, float] | None = None
    ratio_to: str | None = None
    # Why it has no value, or no ratio to the first cluster that has one.
    why_no_ratio: str | None = None
    # What was set differently from `ratio_to` without changing the work, such as the layout.
    other_settings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ComparedFigure:
    """One figure of one piece of work, with a value for each cluster in their order."""

    work: str
    name: str
    unit: str
    better: Better
    values: list[FigureValue]


@dataclass(frozen=True, kw_only=True)
class SideBySide:
    """Several clusters, and every figure that any of them has."""

    schema_version: int = SCHEMA_VERSION
    llmb_run: str
    generated_at: str
    clusters: list[ComparedCluster]
    figures: list[ComparedFigure]
    # The names of the facts that differ among the clusters.
    differing_facts: list[str]
