"""The type of result.json: a run's numbers, and whether they can be trusted."""

from dataclasses import dataclass, field
from typing import Any, Literal

from llmb_run.contract.records.measurement import Finding, Measurement

RESULT_FILE = "result.json"
SCHEMA_VERSION = 1
# The `check` of the finding that each slow rank gets.
DEVICE_SPEED = "device_speed"
# In nats. A fine-tune's loss on a batch of one short example varies about this much.
_MAX_LOSS_NOISE = 4

RECOVERY_PHASES = ("detection", "waiting", "startup", "loading", "compiling", "repeated")

# A step's bottleneck. "host" is Python, which keeps an accelerator waiting for work.
Bound = Literal["compute", "communication", "data", "host"]


@dataclass(frozen=True)
class StepTimes:
    """Statistics of the timed steps, in seconds."""

    mean: float | None = None
    median: float | None = None
    p95: float | None = None
    stdev: float | None = None


@dataclass(frozen=True)
class StepBreakdown:
    """Where the mean step went, in seconds that add up to it."""

    data: float
    compute: float
    # Only the waits for other ranks: a transfer that computation hides costs the step nothing.
    communication: float
    optimizer: float

    def shares(self) -> dict[str, float]:
        """Each part's share of the step."""
        total = sum(vars(self).values())
        return {part: seconds / total if total else 0.0 for part, seconds in vars(self).items()}


@dataclass(frozen=True)
class Loss:
    """The loss of the first step and of the last."""

    first: float | None = None
    last: float | None = None

    @property
    def has_diverged(self) -> bool:
        """Whether it has risen by more than the noise between two batches."""
        if self.first is None or self.last is None:
            return False
        return self.last > self.first + max(abs(self.first) / 2, _MAX_LOSS_NOISE)


@dataclass(frozen=True)
class Rank:
    """Where a rank ran, and its speed as a share of the healthy ranks'."""

    rank: int
    host: str
    device: str
    speed: float | None = None
    # Its mean time in the blocks' forward passes in a step, without any wait for other ranks.
    compute_s: float | None = None
    # If it was slow in training steps, in how many.
    slow_when: str | None = None


@dataclass(frozen=True)
class StepSpikes:
    """The timed steps that took far longer than the usual one."""

    count: int
    worst_step: int
    # Its time as a multiple of the usual.
    worst_ratio: float
    # Of the timed steps' time, the share that the spikes added.
    lost_share: float

    def describe(self) -> str:
        return (
            f"{self.count}, which cost {self.lost_share:.1%} of the time; step {self.worst_step} "
            f"took {self.worst_ratio:.1f} times the usual"
        )


@dataclass(frozen=True)
class Peak:
    """The dense peak of one device, which the MFU is a share of."""

    tflops: float
    dtype: str
    source: str


@dataclass(frozen=True)
class ParameterCount:
    """The model's parameters. `active` leaves out the experts that a token does not reach."""

    total: int
    active: int


@dataclass(frozen=True)
class CheckpointFigures:
    """A checkpoint's size, and the slowest rank's mean times. What was not measured is None."""

    bytes: int | None = None
    save_s: float | None = None
    load_s: float | None = None
    # How long a save held up the steps.
    stall_s: float | None = None
    saves: int = 0
    background: bool = False


@dataclass(frozen=True)
class TimeBreakdown:
    """Where a job's time went, over all its attempts, in seconds that add up to it."""

    startup: float
    compiling: float
    productive: float
    saving: float
    loading: float
    # Steps that were lost with an attempt, and done again.
    repeated: float
    # From the end of one attempt to the start of the next.
    waiting: float
    # Evaluating, probing for slow ranks, exporting the model, and ending or failing.
    other: float

    @property
    def total(self) -> float:
        return float(sum(vars(self).values()))


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """What one restart cost, from the last work before it until that work was done again."""

    # Whether the job killed a rank on purpose.
    drill: bool
    # Whether the scheduler started the same job again. Otherwise a person resumed it.
    requeued: bool
    lost_steps: int
    # The rest is in seconds. The first phase lasts until the attempt has ended. It is None if
    # nothing recorded that, as after a node's crash, and `waiting` then includes it.
    detection: float | None
    waiting: float
    startup: float
    loading: float
    compiling: float
    repeated: float
    total: float


@dataclass(frozen=True, kw_only=True)
class Result:
    """What one run measured."""

    schema_version: int = SCHEMA_VERSION
    valid: bool
    invalid_reason: str | None = None
    world_size: int = 0
    nodes: list[str] = field(default_factory=list)
    backend: str | None = None
    device: str | None = None
    steps: int = 0
    timed_steps: int = 0
    step_time_s: StepTimes
    step_spikes: StepSpikes | None = None
    step_breakdown_s: StepBreakdown | None = None
    bound_by: Bound | None = None
    # Why a training run has neither, where its device or settings are the cause.
    no_breakdown_reason: str | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    supervised_tokens_per_s: float | None = None
    padded_tokens_per_s: float | None = None
    tflops_per_device: float | None = None
    mfu: float | None = None
    peak_memory_gb: float | None = None
    checkpoint: CheckpointFigures | None = None
    # The productive share of `time_breakdown_s`.
    goodput: float | None = None
    time_breakdown_s: TimeBreakdown | None = None
    recoveries: list[Recovery] = field(default_factory=list)
    loss: Loss = Loss()
    # For readers of the JSON. Our own code uses `findings`.
    slow_ranks: list[int] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    # These two hold whatever JSON the workload gave.
    evaluation: Any = None
    data: Any = None
    flops_convention: str | None = None
    peak: Peak | None = None
    precision: str | None = None
    attention_kernel: str | None = None
    parameter_count: ParameterCount | None = None
    versions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    stand_ins: list[str] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @classmethod
    def invalid(cls, reason: str) -> "Result":
        """The result of a run that has no numbers."""
        return cls(valid=False, invalid_reason=reason, step_time_s=StepTimes())
