"""The types of a report and of a comparison. Their fields are those of the JSON."""

import zlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from llmb_run.contract.records.measurement import Better, Finding, Labels
from llmb_run.contract.records.result import Bound, Peak, StepBreakdown, StepSpikes
from llmb_run.contract.records.slow_parts import is_about_speed
from llmb_run.recipes.published.matching import PublishedFigure
from llmb_run.report.metrics import METRICS, throughput_among

SCHEMA_VERSION = 1

Outcome = Literal["pass", "fail", "inconclusive"]
# Parameters by name. The workload declares the type of each.
Params = dict[str, object]
# The workload, size, dtype and scale.
Identity = tuple[str, str, str, int]


def fields_of(request: "RunRequest", base: "type[RunRequest]") -> dict[str, Any]:
    """Return the values of the fields that a request inherits from one of its base classes."""
    return {name: getattr(request, name) for name in base.__dataclass_fields__}


def checksum(name: str, value: float) -> int:
    """Return the checksum that a report stores for a value, so that `compare` can detect edits."""
    return zlib.crc32(f"{name} {value:.9g}".encode(errors="replace"))


@dataclass(frozen=True)
class Statistic:
    """The mean of `n` runs, with its 95% interval if there are several."""

    mean: float
    stdev: float | None
    ci95: tuple[float, float] | None
    n: int


@dataclass(frozen=True)
class Series(Statistic):
    """One measurement, in one place, over a configuration's runs."""

    name: str
    unit: str
    better: Better
    labels: Labels = field(default_factory=dict)
    judged: bool = True
    in_latest_run: bool = True

    @property
    def key(self) -> Hashable:
        """The `Measurement.key` of its values."""
        return self.name, self.unit, self.better, frozenset(self.labels.items())


@dataclass(frozen=True)
class JobFinding(Finding):
    """A finding, and the job that reported it."""

    job_id: str | None
    # The later job that tested the same nodes again, and found them healthy.
    retested_by: str | None = None

    @property
    def is_open_fault(self) -> bool:
        return self.severity == "fail" and self.retested_by is None


def slow_nodes_in(findings: Iterable[JobFinding]) -> list[str]:
    """Return the nodes that these findings call slow, and that no retest has cleared."""
    slow = (finding for finding in findings if finding.is_open_fault and is_about_speed(finding))
    return sorted({node for finding in slow for node in finding.nodes_to_exclude})


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """What the user asked to run."""

    workload: str
    model_size: str
    dtype: str
    scale: int
    overrides: Params
    env: dict[str, str]
    # The resources that the job requested. None if they were not recorded, as in a rebuilt record.
    resources: Params | None
    # What distinguishes it from others with the same label, such as a partition.
    qualifiers: Params = field(default_factory=dict)

    @property
    def identity(self) -> Identity:
        return self.workload, self.model_size, self.dtype, self.scale

    @property
    def label(self) -> str:
        """The request in words, such as `pretrain_llama3.1_8b bf16 x8 seq_len=4096`."""
        name = f"{self.workload}_{self.model_size} {self.dtype} x{self.scale}"
        settings = {**self.overrides, **self.env, **self.qualifiers}
        return " ".join([name, *(f"{key}={value}" for key, value in settings.items())])


@dataclass(frozen=True, kw_only=True)
class Setup(RunRequest):
    """What was run: the request, its device, and every parameter that can change the speed."""

    gpu_type: str
    proxy: bool
    params: Params

    @staticmethod
    def unknown(identity: Identity) -> "Setup":
        """Return the setup of a run whose record cannot be read."""
        workload, model_size, dtype, scale = identity
        return Setup(
            workload=workload,
            model_size=model_size,
            dtype=dtype,
            scale=scale,
            overrides={},
            env={},
            resources=None,
            gpu_type="unknown",
            proxy=False,
            params={},
        )


@dataclass(frozen=True, kw_only=True)
class Configuration(Setup):
    """The valid runs of one setup, summarised."""

    stand_ins: list[str]
    flops_convention: str | None
    device: str | None
    peak: Peak | None
    tokens_per_s: Statistic | None
    tflops_per_device: Statistic | None
    samples_per_s: Statistic | None
    step_time_s: Statistic | None
    mfu: Statistic | None
    peak_memory_gb: Statistic | None
    busbw_gb_per_s: Statistic | None
    # The loss at each run's last step.
    loss: Statistic | None = None
    scaling_efficiency: float | None = None
    # The relative standard deviation of the latest run's step times. It widens a single run's
    # interval.
    step_spread: float | None
    step_spikes: StepSpikes | None = None
    # The mean over the runs that have a breakdown, and their most common bottleneck.
    step_breakdown_s: StepBreakdown | None = None
    bound_by: Bound | None = None
    timed_steps: int
    outliers: list[str | None]
    versions: dict[str, str]
    environment: dict[str, str]
    job_ids: list[str | None]
    run_ids: list[str]
    # When the latest run was submitted, in seconds since the epoch.
    submitted_at: float
    # The `Record.order` of that run. A later run is newer than a baseline with this configuration.
    logical_time: float
    checksums: list[int] = field(default_factory=list)
    # The nodes of the latest run.
    nodes: list[str]
    measurements: list[Series]
    # These do not define a configuration, but a rerun needs them to measure the same saves.
    checkpoint_params: Params = field(default_factory=dict)
    findings: list[JobFinding]

    @property
    def metrics(self) -> dict[str, Series]:
        """The named metrics that it has, in the same form as its measurements."""
        return {
            name: Series(**vars(statistic), name=name, unit=metric.unit, better=metric.better)
            for name, metric in METRICS.items()
            if (statistic := getattr(self, name))
        }

    @property
    def throughput(self) -> Series | None:
        """The metric that says how fast it ran. None if it has no steps."""
        metrics = self.metrics
        name = throughput_among(metrics)
        return metrics[name] if name else None

    @property
    def slow_nodes(self) -> list[str]:
        return slow_nodes_in(self.findings)


@dataclass(frozen=True, kw_only=True)
class LeftOutRun(Setup):
    """A run that is left out of the averages, and why."""

    job_id: str | None
    run_id: str
    state: str
    reason: str
    # What it found before it failed.
    findings: list[JobFinding]
    # The later job that did the same work, and gave a valid result.
    retested_by: str | None


@dataclass(frozen=True, kw_only=True)
class BaselineEntry(RunRequest):
    """A baseline's values for one configuration, to be shown beside the current ones."""

    # 0 if it was written by hand.
    run_count: int
    metrics: dict[str, Statistic]
    measurements: list[Series]


@dataclass(frozen=True)
class NodeSpeed:
    """A node's median speed relative to its peers, over its newest jobs."""

    node: str
    speed: float
    jobs: int
    is_slow: bool
    # Its status from `accept`, if it has one.
    accept: str | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """Runs by configuration. As JSON, it is also a baseline."""

    schema_version: int = SCHEMA_VERSION
    llmb_run: str
    generated_at: str
    configurations: list[Configuration]
    invalid: list[LeftOutRun]
    unfinished: list[LeftOutRun]
    node_speeds: list[NodeSpeed] = field(default_factory=list)
    published: list[PublishedFigure] = field(default_factory=list)
    # The rest is filled in only against a baseline, where `configurations` has the judged runs.
    before: list[BaselineEntry] = field(default_factory=list)
    # The valid runs since the baseline that a later batch has replaced.
    earlier_job_ids: list[str | None] = field(default_factory=list)
    # The faults found by those runs and by the baseline's own.
    earlier_findings: list[JobFinding] = field(default_factory=list)

    @property
    def findings(self) -> list[JobFinding]:
        """The findings of every run, including invalid and earlier ones."""
        return [*self.earlier_findings, *self.findings_of_runs]

    @property
    def findings_of_runs(self) -> list[JobFinding]:
        """The findings of the runs in `configurations` and `invalid`."""
        sources: list[Configuration | LeftOutRun] = [*self.configurations, *self.invalid]
        return [finding for source in sources for finding in source.findings]


@dataclass(frozen=True, kw_only=True)
class MetricVerdict:
    """How one metric or measurement compares with the baseline's."""

    verdict: Outcome
    reason: str | None = None
    metric: str | None = None
    labels: Labels = field(default_factory=dict)
    unit: str | None = None
    better: Better | None = None
    baseline: float | None = None
    current: float | None = None
    # Above 1 is better than the baseline, whichever direction that is.
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    repeats_needed: int | None = None
    # How many runs from before the latest batch have narrowed the interval.
    earlier_runs: int = 0


@dataclass(frozen=True, kw_only=True)
class Verdict(MetricVerdict, RunRequest):
    """How a configuration compares with the baseline. The values are those of its worst metric."""

    changes: list[str] = field(default_factory=list)
    # Derived from `findings`.
    slow_nodes: list[str] = field(init=False)
    job_ids: list[str | None] = field(default_factory=list)
    # Every metric and measurement that was judged.
    metrics: list[MetricVerdict] = field(default_factory=list)
    # Measurements that the baseline has no value for.
    not_judged: list[str] = field(default_factory=list)
    findings: list[JobFinding] = field(default_factory=list)
    # Unless it passes: the parts of the step that grew since the baseline, and by how much.
    step_growth_s: dict[str, float] = field(default_factory=dict)
    # Caveats that do not change the verdict.
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        object.__setattr__(self, "slow_nodes", slow_nodes_in(self.findings))


@dataclass(frozen=True)
class Comparison:
    """The verdicts of the gate."""

    verdicts: list[Verdict]
    threshold: float
    # The runs that were judged, and the baseline's values.
    report: Report = field(repr=False)

    def __bool__(self) -> bool:
        """Return `passed`, so that `assert comparison` fails when the cluster does."""
        return self.passed

    @property
    def passed(self) -> bool:
        return all(verdict.verdict == "pass" for verdict in self.verdicts)
