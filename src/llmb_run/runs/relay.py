"""Bringing a job's events home through its log, where there is no shared file system."""

import json
from collections import Counter

from llmb_run.contract.events import ECHO_PREFIX, EVENTS_FILE, read_events
from llmb_run.contract.files import to_json, write_atomically
from llmb_run.runs.run import Run


def ingest_log(run: Run, job_id: str, output: str) -> None:
    """`output` is what is left of the pods' logs. Earlier calls may have seen what it has lost."""
    attempt, plain = len(run.record.earlier_job_ids), list[str]()
    events = {(event["attempt"], event["number"]): event for event in read_events(run.dir)}
    known = len(events)
    for line in output.splitlines():
        before, mark, text = line.partition(ECHO_PREFIX)
        plain += [before] * bool(before)
        try:
            # Another rank's output may have landed on the same line.
            event = json.JSONDecoder().raw_decode(text)[0] if mark else None
        except ValueError:
            continue  # the summary will find the gap
        if isinstance(event, dict) and isinstance(event.get("number"), int):
            events[attempt, event["number"]] = event | {"attempt": attempt}
    if len(events) > known:
        lines = (to_json(events[key]) + "\n" for key in sorted(events))
        write_atomically(run.dir / EVENTS_FILE, "".join(lines))

    log = run.log_of(job_id)
    kept = log.read_text(errors="replace").splitlines() if log.exists() else []
    unmatched = Counter(kept)
    for line in plain:
        unmatched[line] -= 1
        kept += [line] * (unmatched[line] < 0)
    if kept:
        write_atomically(log, "\n".join(kept) + "\n")
