"""events.jsonl: what rank 0 saw, one JSON object a line. docs/metrics.md lists the fields."""

import json
import time
from pathlib import Path
from typing import Any

from llmb_run.contract.files import Json, append_line, to_json

EVENTS_FILE = "events.jsonl"
SCHEMA_VERSION = 1


def append_event(run_dir: Path, event: str, **fields: Any) -> None:
    record = {"event": event, **fields, "time": round(time.time(), 3)}
    if event == "start":
        record["schema_version"] = SCHEMA_VERSION
    append_line(run_dir / EVENTS_FILE, to_json(record))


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
