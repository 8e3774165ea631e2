"""Reading a job's events from its log, where there is no shared file system."""

import io
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.files import Json, to_json, write_atomically
from llmb_run.contract.records.events import ECHO_PREFIX, EVENTS_FILE, EventReader, parse_event
from llmb_run.runs.logs.reading import log_lines
from llmb_run.runs.run import Run

_TABLES = """
CREATE TABLE events (attempt, node_rank, number, line, PRIMARY KEY (attempt, node_rank, number));
CREATE TABLE stored_lines (hash INTEGER PRIMARY KEY, unmatched);
CREATE TABLE new_lines (line);
"""
_ADD_EVENT = "INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?)"
_COUNT_STORED_LINE = """
INSERT OR REPLACE INTO stored_lines
VALUES (:hash, 1 + coalesce((SELECT unmatched FROM stored_lines WHERE hash = :hash), 0))
"""
_MATCH_LINE = "UPDATE stored_lines SET unmatched = unmatched - 1 WHERE hash = ? AND unmatched > 0"
_DECODER = json.JSONDecoder()

_EventRow = tuple[int, int, int, str]


def ingest_log(run: Run, job_id: str, output: str | Iterable[str]) -> bool:
    """Add the pods' events and other lines to the run directory. Return whether there were events.

    The logs may have been rotated, so what earlier calls stored is kept. Give a long output as
    lines, such as an open file: they are then never all in memory.
    """
    lines = io.StringIO(output) if isinstance(output, str) else output
    try:
        # With no name, the database is a temporary file with a small cache.
        with closing(sqlite3.connect("")) as database:
            database.executescript(_TABLES)
            return _merge(database, run, run.log_of(job_id), lines)
    except sqlite3.Error as error:
        raise SystemFailure(
            f"Cannot sort the log of {job_id} ({error}). Set TMPDIR to a folder with free space."
        ) from None


def _merge(database: sqlite3.Connection, run: Run, log: Path, output: Iterable[str]) -> bool:
    attempt = len(run.record.earlier_job_ids)
    database.executemany(_ADD_EVENT, _stored_events(run.dir))
    known = _count(database, "events")
    database.executemany(_COUNT_STORED_LINE, ({"hash": hash(line)} for line in log_lines(log)))

    has_events = False
    has_restarted = False
    for line in output:
        plain, _, text = line.rstrip("\r\n").partition(ECHO_PREFIX)
        if plain and not database.execute(_MATCH_LINE, [hash(plain)]).rowcount:
            database.execute("INSERT INTO new_lines VALUES (?)", [plain])
        if text and (row := _echoed_event(text, attempt)):
            has_events = True
            has_restarted |= _drop_earlier_start(database, row)
            database.execute(_ADD_EVENT, row)

    if has_restarted or _count(database, "events") > known:
        events = database.execute("SELECT line FROM events ORDER BY attempt, node_rank, number")
        write_atomically(run.dir / EVENTS_FILE, (line for (line,) in events))
    if _count(database, "new_lines"):
        new = (line for (line,) in database.execute("SELECT line FROM new_lines ORDER BY rowid"))
        write_atomically(log, (f"{line}\n" for line in chain(log_lines(log), new)))
    return has_events


def _drop_earlier_start(database: sqlite3.Connection, row: _EventRow) -> bool:
    """If the writer has restarted, drop its earlier events and return True.

    A job that Kueue has suspended starts again in new pods, which number their events from 1.
    """
    attempt, node_rank, number, line = row
    if number != 1:
        return False
    writer = "FROM events WHERE attempt = ? AND node_rank = ?"
    first = database.execute(
        f"SELECT line {writer} AND number = 1", [attempt, node_rank]
    ).fetchone()
    if first is None or json.loads(first[0]).get("time") == json.loads(line).get("time"):
        return False
    database.execute(f"DELETE {writer}", [attempt, node_rank])
    return True


def _count(database: sqlite3.Connection, table: str) -> int:
    return int(database.execute(f"SELECT count(*) FROM {table}").fetchone()[0])


def _stored_events(run_dir: Path) -> Iterator[_EventRow]:
    for line in EventReader(run_dir).new_lines():
        try:
            row = _row(parse_event(line), line.decode())
        except ValueError:
            continue  # the log may still have it; if not, the summary will find the gap
        if row:
            yield row


def _echoed_event(text: str, attempt: int) -> _EventRow | None:
    try:
        # Another rank's output may have landed on the same line.
        event = _DECODER.raw_decode(text)[0]
        if not isinstance(event, dict):
            return None
        event["attempt"] = attempt
        return _row(event, to_json(event) + "\n")
    except (ValueError, RecursionError):
        return None  # the summary will find the gap


def _row(event: Json, line: str) -> _EventRow | None:
    """Return the event's row, or None if it has no valid position."""
    position = (event.get("attempt", -1), event.get("node_rank", 0), event.get("number", -1))
    if all(type(part) is int and 0 <= part < 2**63 for part in position):
        return (*position, line)
    return None
