"""Events: what a job saw, as one JSON object a line. event_types.py lists the fields."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from llmb_run.contract.errors import LaterRelease
from llmb_run.contract.files import MB, Json, append_line, open_stored, parse_json, to_json
from llmb_run.contract.json_types import MAX_NUMBER, fits, wrong_fields
from llmb_run.contract.records import upgrade
from llmb_run.contract.records.event_types import (
    BREAKDOWN_PARTS,
    CheckpointEvent,
    DamagedLine,
    EndEvent,
    Event,
    RestoreEvent,
    StartEvent,
    StepBreakdownEvent,
)
from llmb_run.contract.records.measurement import Finding, Measurement, Note, Probes, Transfer

# Written by rank 0. In a job with no process group, each node writes a file of its own.
EVENTS_FILE = "events.jsonl"
NODE_EVENTS_FILES = "events-*.jsonl"
SCHEMA_VERSION = 1
# Marks an event in the log of a job whose run directory the launcher cannot see.
ECHO_PREFIX = "LLMB_EVENT "
# A start event takes about 150 bytes for each rank.
MAX_LINE_BYTES = 32 * MB
STEP_COUNTS = ("samples", "tokens", "supervised_tokens", "padded_tokens", "flops")
_STEP_OPENING = b'{"event": "step",'
_NUMBERS = (float, int)
# Each of these events holds one such value, under the event's own name.
_REPORTED = {
    "measurement": Measurement,
    "finding": Finding,
    "node_note": Note,
    "pair_transfer": Transfer,
    "probes": Probes,
}
_EVENT_OF = {declared: name for name, declared in _REPORTED.items()}
# These hold whatever JSON the workload gave.
_FREE_FORM = ("data", "evaluation")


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

    def report(self, item: Measurement | Finding | Note | Transfer | Probes) -> None:
        """Append the event that holds this value."""
        name = _EVENT_OF[type(item)]
        self.append(name, **{name: item})


class EventReader:
    """Reads an events file a line at a time, and can follow it while its job runs.

    Raises UserError if the file cannot be read, and LaterRelease if a later release wrote it.
    """

    def __init__(self, run_dir: Path, name: str = EVENTS_FILE) -> None:
        self._path = run_dir / name
        self._offset = 0
        self._line_number = 0
        self._met_long_line = False

    def read_new(self) -> Iterator[Event]:
        """The events that have been completed since the last call, with their types checked."""
        # A killed writer leaves half a line, which does no harm once another attempt has begun.
        lost = None
        for line in self.new_lines():
            try:
                event = parse_event(line)
            except ValueError as error:
                # The summary finds a lost step by its number, but would not notice a lost finding.
                if line.strip() and not line.startswith(_STEP_OPENING):
                    lost = lost or self._damage(getattr(error, "msg", str(error)))
                continue
            if event["event"] == "start":
                lost = None
            yield self._checked(event)
        if self._met_long_line:
            lost = self._damage(f"it is longer than {MAX_LINE_BYTES // MB} MB")
        if lost:
            yield lost

    def skim_new(self) -> Iterator[Event]:
        """As `read_new`, but skip lost lines and all but the last of consecutive steps."""
        for line in _without_overtaken_steps(self.new_lines()):
            try:
                yield self._checked(parse_event(line))
            except ValueError:
                continue

    def new_lines(self) -> Iterator[bytes]:
        """The lines that have been completed since the last call, up to one that is too long."""
        if self._met_long_line:
            return
        try:
            file = open_stored(self._path)
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset)
            while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                self._offset += len(line)
                self._line_number += 1
                yield line
        if len(line) == MAX_LINE_BYTES:
            self._line_number += 1
            self._met_long_line = True

    def _checked(self, event: Json) -> Event:
        if event["event"] == "start":
            version = event.get("schema_version")
            if isinstance(version, int) and version > SCHEMA_VERSION:
                raise LaterRelease.of(self._path)
        if wrong := _wrong_fields(event):
            return self._damage(f"{wrong[0]} is missing or has an impossible value")
        return cast(Event, event)

    def _damage(self, problem: str) -> DamagedLine:
        reason = f"line {self._line_number} of {self._path.name} is damaged ({problem})"
        return DamagedLine(event="damaged_line", reason=reason)


def stream_events(run_dir: Path) -> Iterator[Event]:
    """All of a run's events, each writer's in the order in which it wrote them."""
    for name in [EVENTS_FILE, *sorted(path.name for path in run_dir.glob(NODE_EVENTS_FILES))]:
        yield from upgrade.events(EventReader(run_dir, name).read_new())


def parse_event(line: bytes) -> Json:
    """The fields of a line, unchecked. ValueError if it holds no event."""
    event = parse_json(line)
    if not isinstance(event, dict) or not isinstance(event.get("event"), str):
        raise ValueError("it is not an event")
    return event


def _without_overtaken_steps(lines: Iterator[bytes]) -> Iterator[bytes]:
    last_step = None
    for line in lines:
        if line.startswith(_STEP_OPENING):
            last_step = line
            continue
        if last_step:
            yield last_step
            last_step = None
        yield line
    if last_step:
        yield last_step


def _wrong_fields(event: Json) -> list[str]:
    """Return the fields that the summary needs and cannot use."""
    kind = event["event"]
    wrong = [
        name for name in ("node_rank", "number", "attempt") if type(event.get(name, 0)) is not int
    ]
    moment = event.get("time", 0)
    if type(moment) not in _NUMBERS or not abs(moment) < MAX_NUMBER:
        wrong.append("time")
    if kind == "step":
        wrong += _wrong_in_step(event)
    elif kind in ("checkpoint", "restore"):
        wrong += _wrong_in_transfer(
            event, CheckpointEvent if kind == "checkpoint" else RestoreEvent
        )
    elif kind == "start":
        wrong += _wrong_in_start(event)
    elif kind == "step_breakdown":
        wrong += _wrong_in_breakdown(event)
    elif kind == "end":
        needed = ["status"] if event.get("status") == "completed" else ["status", "reason"]
        wrong += _missing_or_mistyped(event, EndEvent, needed)
    elif kind in _REPORTED and kind in event and not fits(event[kind], _REPORTED[kind]):
        wrong.append(kind)
    return wrong


def _wrong_in_step(step: Json) -> list[str]:
    """Written out for speed. A field that is left out is the summary's concern."""
    wrong = []
    for name in ("step_time_s", *STEP_COUNTS):
        value = step.get(name)
        if value is not None and (type(value) not in _NUMBERS or not 0 <= value < MAX_NUMBER):
            wrong.append(name)
    number = step.get("step")
    if number is not None and (type(number) is not int or not 0 <= number < 2**63):
        wrong.append("step")
    if step.get("timed") not in (True, False, None):
        wrong.append("timed")
    elif step.get("timed") and step.get("step_time_s") == 0:
        wrong.append("step_time_s")
    loss = step.get("loss")
    if loss is not None and (type(loss) not in _NUMBERS or not abs(loss) < MAX_NUMBER):
        wrong.append("loss")
    return wrong


def _wrong_in_start(start: Json) -> list[str]:
    needed = ["ranks", "first_step", "max_steps", "planned_world_size"]
    wrong = _missing_or_mistyped(start, StartEvent, needed)
    if not wrong and start.get("peak") and start["peak"]["tflops"] <= 0:
        wrong.append("peak")
    return wrong


def _wrong_in_breakdown(event: Json) -> list[str]:
    wrong = _missing_or_mistyped(event, StepBreakdownEvent, ["step", "seconds"])
    if not wrong and any(event["seconds"].get(part, -1) < 0 for part in BREAKDOWN_PARTS):
        wrong.append("seconds")
    return wrong


def _wrong_in_transfer(event: Json, declared: type) -> list[str]:
    figures = [name for name in ("bytes", "save_s", "stall_s", "load_s") if name in event]
    return _missing_or_mistyped(event, declared, []) or [
        name for name in figures if name in declared.__annotations__ and (event[name] or 0) < 0
    ]


def _missing_or_mistyped(event: Json, declared: type, needed: list[str]) -> list[str]:
    given = {
        name: value for name, value in event.items() if value is not None and name not in _FREE_FORM
    }
    return [*(name for name in needed if name not in given), *wrong_fields(given, declared)]
