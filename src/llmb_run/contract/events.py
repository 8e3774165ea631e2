"""events.jsonl: what rank 0 saw, one JSON object a line. docs/metrics.md lists the fields."""

import json
import time
from pathlib import Path
from typing import Any

from llmb_run.contract.files import Json, append_line, to_json

EVENTS_FILE = "events.jsonl"
SCHEMA_VERSION = 1
# Marks an event in the log of a job whose run directory the launcher cannot see.
ECHO_PREFIX = "LLMB_EVENT "


class EventWriter:
    def __init__(self, run_dir: Path, echo: bool = False) -> None:
        self._path, self._echo, self._count = run_dir / EVENTS_FILE, echo, 0

    def append(self, event: str, **fields: Any) -> None:
        self._count += 1
        record = {"event": event, **fields, "time": round(time.time(), 3)}
        if event == "start":
            record["schema_version"] = SCHEMA_VERSION
        append_line(self._path, to_json(record))
        if self._echo:  # numbered, so that a reader can tell if the log has lost one
            print(
                ECHO_PREFIX + to_json(record | {"number": self._count}) + "\n", end="", flush=True
            )


def read_events(run_dir: Path) -> list[Json]:
    return EventReader(run_dir).read_new()


class EventReader:
    """Follows the file of a running job."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / EVENTS_FILE
        self._offset = 0

    def read_new(self) -> list[Json]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        complete = data[: data.rfind(b"\n") + 1]
        self._offset += len(complete)
        return [event for line in complete.splitlines() if (event := _parse(line))]


def _parse(line: bytes) -> Json | None:
    # A killed writer leaves half a line. If that loses a step, the summary finds the gap.
    try:
        event = json.loads(line)
    except ValueError:
        return None
    return event if isinstance(event, dict) and "event" in event else None
