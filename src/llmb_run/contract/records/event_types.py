"""The kinds of event, and the fields of each."""

from typing import Literal, TypedDict

from llmb_run.contract.files import Json

# The first four make up a step. `host` overlaps compute and the optimizer.
BREAKDOWN_PARTS = ("data", "compute", "communication", "optimizer", "host")
FailureKind = Literal["timeout", "stopped"]


class _Place(TypedDict):
    rank: int
    host: str
    device: str


class RankInfo(_Place, total=False):
    """Where a rank runs."""

    pid: int
    gpu: str | None
    cpus: str
    threads: int


class PeakInfo(TypedDict):
    """The peak rate that a run's MFU is a share of."""

    tflops: float
    dtype: str
    source: str


class ParameterCountInfo(TypedDict):
    """The model's parameters, and those that a token passes through."""

    total: int
    active: int


class _Event(TypedDict, total=False):
    time: float
    # In a job with no process group, the number of the node that wrote the event.
    node_rank: int
    # In an event that was read from a log: its place among its writer's, and the submission.
    number: int
    attempt: int


class StartEvent(_Event, total=False):
    """The beginning of one attempt at a job."""

    event: Literal["start"]
    schema_version: int
    ranks: list[RankInfo]
    first_step: int
    max_steps: int
    planned_world_size: int
    backend: str
    device_name: str
    peak: PeakInfo | None
    precision: str
    parameter_count: ParameterCountInfo | None
    flops_convention: str
    versions: dict[str, str]
    environment: dict[str, str]
    stand_ins: list[str]
    no_breakdown_reason: str | None
    data: Json | None
    # When the job's script began, by its own node's clock. None for ranks started by hand.
    launched_at: float | None
    # When rank 0's process did, by the clock of the events.
    process_started_at: float | None
    restart_drill: bool


class StepEvent(_Event, total=False):
    """One optimizer step. The counts are over all ranks."""

    event: Literal["step"]
    step: int
    timed: bool
    # Given only if a rank compiled during the step.
    compiled: bool
    step_time_s: float
    # None if it was not finite.
    loss: float | None
    lr: float
    grad_norm: float | None
    samples: float
    tokens: float
    supervised_tokens: float
    padded_tokens: float
    flops: float


class StepBreakdownEvent(_Event, total=False):
    """Where the timed steps went, from the last such event up to this step."""

    event: Literal["step_breakdown"]
    step: int
    # For each of BREAKDOWN_PARTS, the sum over those steps, as a mean over the ranks.
    seconds: dict[str, float]


class CheckpointEvent(_Event, total=False):
    """A checkpoint is whole. After a background save, that is some steps after `step`."""

    event: Literal["checkpoint"]
    step: int
    # The size of its files, over all ranks.
    bytes: int
    # The slowest rank's time from the start of the save until the checkpoint was whole.
    save_s: float
    # How long the save held up the steps. Unless it was in the background, that is `save_s`.
    stall_s: float
    background: bool


class RestoreEvent(_Event, total=False):
    """A checkpoint was loaded. It comes before the attempt's start event."""

    event: Literal["restore"]
    step: int
    bytes: int
    # The slowest rank's time.
    load_s: float


class DrillEvent(_Event, total=False):
    """A rank is about to be killed on purpose, after this step."""

    event: Literal["drill"]
    step: int
    rank: int


class EvaluationEvent(_Event, total=False):
    """The loss on held-out data."""

    event: Literal["evaluation"]
    step: int
    split: str
    loss: float | None


class MeasurementEvent(_Event, total=False):
    """A call of `session.measure`."""

    event: Literal["measurement"]
    # The fields of a Measurement.
    measurement: Json


class FindingEvent(_Event, total=False):
    """A call of `session.flag`."""

    event: Literal["finding"]
    # The fields of a Finding.
    finding: Json


class NoteEvent(_Event, total=False):
    """A call of `session.note`."""

    event: Literal["node_note"]
    # The fields of a Note.
    node_note: Json


class TransferEvent(_Event, total=False):
    """One direction of one pair, in a round of the fabric's test."""

    event: Literal["pair_transfer"]
    # The fields of a Transfer.
    pair_transfer: Json


class ProbesEvent(_Event, total=False):
    """One node's results in the reachability test."""

    event: Literal["probes"]
    # The fields of a Probes.
    probes: Json


class EndEvent(_Event, total=False):
    """How an attempt ended. Unless it completed, only the status and the reason are given."""

    event: Literal["end"]
    status: Literal["completed", "stopped", "failed"]
    reason: str
    # Why a check failed, unless it raised an error: it ran out of time, or it was told to stop.
    kind: FailureKind | None
    # True if the attempt failed before its start event.
    before_start: bool
    peak_memory_gb: float | None
    attention_kernel: str | None
    slow_ranks: list[int]
    rank_speeds: list[float | None]
    rank_compute_s: list[float | None] | None
    # By the number of a rank that was slow in training steps.
    slow_when: dict[str, str]
    evaluation: Json | None


class DamagedLine(_Event, total=False):
    """What a reader yields in place of a line that cannot be used. No job writes it."""

    event: Literal["damaged_line"]
    # Names the file and the line.
    reason: str


# A workload may also record kinds and fields of its own, which readers ignore.
Event = (
    StartEvent
    | StepEvent
    | StepBreakdownEvent
    | CheckpointEvent
    | RestoreEvent
    | DrillEvent
    | EvaluationEvent
    | MeasurementEvent
    | FindingEvent
    | NoteEvent
    | TransferEvent
    | ProbesEvent
    | EndEvent
    | DamagedLine
)
