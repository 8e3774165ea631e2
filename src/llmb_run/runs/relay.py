"""Reading a job's events from its log, where there is no shared file system."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from llmb_run.contract.events import ECHO_PREFIX, EVENTS_FILE, Event, read_events
from llmb_run.contract.files import to_json, write_atomically
from llmb_run.runs.run import Run


def ingest_log(run: Run, job_id: str, output: str) -> None:
    """Add the events and the other lines of the pods' logs to the run directory.

    The logs may have been rotated, so what earlier calls stored is kept.
    """
    attempt = len(run.record.earlier_job_ids)
    events = {_position(event): event for event in read_events(run.dir)}
    known = len(events)
    plain_lines = []
    for line in output.splitlines():
        before, _, text = line.partition(ECHO_PREFIX)
        if before:
            plain_lines.append(before)
        if text and (event := _parse(text, attempt)):
            events[_position(event)] = event
    if len(events) > known:
        lines = (to_json(events[position]) + "\n" for position in sorted(events))
        write_atomically(run.dir / EVENTS_FILE, "".join(lines))
    _add_new_lines(run.log_of(job_id), plain_lines)


def _position(event: Event) -> tuple[int, int, int]:
    return event["attempt"], event.get("node_rank", 0), event["number"]


def _parse(text: str, attempt: int) -> Event | None:
    try:
        # Another rank's output may have landed on the same line.
        event = json.JSONDecoder().raw_decode(text)[0]
    except ValueError:
        return None  # the summary will find the gap
    if isinstance(event, dict) and isinstance(event.get("number"), int):
        return cast(Event, event | {"attempt": attempt})
    return None


def _add_new_lines(log: Path, lines: Sequence[str]) -> None:
    kept = log.read_text(errors="replace").splitlines() if log.exists() else []
    unmatched = Counter(kept)
    for line in lines:
        if unmatched[line]:
            unmatched[line] -= 1
        else:
            kept.append(line)
    if kept:
        write_atomically(log, "\n".join(kept) + "\n")
