"""Events: what a job saw, as one JSON object a line. docs/metrics.md lists the fields."""

import json
import time
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from llmb_run.contract.files import Json, append_line, to_json
from llmb_run.contract.measurement import Finding, Measurement

# Written by rank 0. In a job with no process group, each node writes a file of its own.
EVENTS_FILE = "events.jsonl"
NODE_EVENTS_FILES = "events-*.jsonl"
SCHEMA_VERSION = 1
# Marks an event in the log of a job whose run directory the launcher cannot see.
ECHO_PREFIX = "LLMB_EVENT "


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
    flops_convention: str
    versions: dict[str, str]
    environment: dict[str, str]
    stand_ins: list[str]
    data: Json | None


class StepEvent(_Event, total=False):
    """One optimizer step. The counts are over all ranks."""

    event: Literal["step"]
    step: int
    timed: bool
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


class CheckpointEvent(_Event, total=False):
    """A checkpoint was saved."""

    event: Literal["checkpoint"]
    step: int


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


class EndEvent(_Event, total=False):
    """How an attempt ended. Unless it completed, only the status and the reason are given."""

    event: Literal["end"]
    status: Literal["completed", "stopped", "failed"]
    reason: str
    peak_memory_gb: float | None
    slow_ranks: list[int]
    rank_speeds: list[float | None]
    evaluation: Json | None
    node_checks: Json | None


# A workload may also record kinds and fields of its own, which readers pass over.
Event = (
    StartEvent
    | StepEvent
    | CheckpointEvent
    | EvaluationEvent
    | MeasurementEvent
    | FindingEvent
    | EndEvent
)


class EventWriter:
    """Appends events to a run directory. With `echo`, it prints them to the log too."""

    def __init__(self, run_dir: Path, echo: bool = False, node_rank: int | None = None) -> None:
        name = EVENTS_FILE if node_rank is None else NODE_EVENTS_FILES.replace("*", str(node_rank))
        self._path = run_dir / name
        self._echo = echo
        self._node_rank = node_rank
        self._count = 0

    def append(self, event: str, **fields: Any) -> None:
        self._count += 1
        record = {"event": event, **fields, "time": round(time.time(), 3)}
        if event == "start":
            record["schema_version"] = SCHEMA_VERSION
        if self._node_rank is not None:
            record["node_rank"] = self._node_rank
        append_line(self._path, to_json(record))
        if self._echo:
            # Numbered, so that a reader can tell if the log has lost one. Printed in one write,
            # so that another rank's output cannot come between the event and its line break.
            line = ECHO_PREFIX + to_json(record | {"number": self._count}) + "\n"
            print(line, end="", flush=True)

    def report(self, item: Measurement | Finding) -> None:
        """Append the event of a measurement or a finding."""
        if isinstance(item, Measurement):
            self.append("measurement", measurement=item)
        else:
            self.append("finding", finding=item)


class EventReader:
    """Follows an events file while its job runs."""

    def __init__(self, run_dir: Path, name: str = EVENTS_FILE) -> None:
        self._path = run_dir / name
        self._offset = 0

    def read_new(self) -> list[Event]:
        """The events that have been completed since the last call."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        complete = data[: data.rfind(b"\n") + 1]
        self._offset += len(complete)
        return [event for line in complete.splitlines() if (event := _parse(line))]


def read_events(run_dir: Path) -> list[Event]:
    """All of a run's events, each writer's in the order in which it wrote them."""
    names = [EVENTS_FILE, *sorted(path.name for path in run_dir.glob(NODE_EVENTS_FILES))]
    return [event for name in names for event in EventReader(run_dir, name).read_new()]


def _parse(line: bytes) -> Event | None:
    # A killed writer leaves half a line. If that loses a step, the summary finds the gap.
    try:
        event = json.loads(line)
    except ValueError:
        return None
    if isinstance(event, dict) and "event" in event:
        return cast(Event, event)
    return None
