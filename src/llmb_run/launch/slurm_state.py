"""What became of Slurm jobs: by sacct, then squeue, then the run's own exit record."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from llmb_run.config.models import Warn
from llmb_run.config.resources import seconds
from llmb_run.launch.commands import ask_slurm
from llmb_run.runs import state
from llmb_run.runs.logs import tail
from llmb_run.runs.run import Run
from llmb_run.runs.state import Status

_IDS_PER_QUERY = 10_000
_CLOCK_SKEW_S = 120
# An sbatch that outlived its launcher has given up by then: its time-out is 10 s.
SUBMISSION_SETTLES_S = 15
_SACCT = (
    "sacct",
    "--allocations",
    "--duplicates",
    "--noheader",
    "--parsable2",
    "--format=JobIDRaw,State,Elapsed,Submit,JobName,WorkDir",
)
_SQUEUE = ("squeue", "--noheader", "--all", "--states=all", "--format=%A|%T %r|%M|%V|%j|%Z")
_STEP_DAEMON_SAID = {
    "TIME LIMIT": state.TIMEOUT,
    "PREEMPTION": state.PREEMPTED,
    "NODE FAILURE": state.NODE_FAIL,
}


@dataclass(frozen=True)
class _Row:
    status: Status
    submitted_at: float
    name: str
    workdir: str


def poll(runs: Sequence[Run], warn: Warn) -> list[Status]:
    statuses: dict[Run, Status] = {}
    nameless = [run for run in runs if run.record.job_id is None]
    found, answered = look_for(nameless)
    ids = {run: run.record.job_id for run in runs} | dict(zip(nameless, found, strict=True))
    for run in nameless:
        if ids[run] is None:
            statuses[run] = _never_seen(run, answered)
    for flags, group in by_cluster([run for run in runs if ids[run]]):
        statuses |= _poll_known({run: str(ids[run]) for run in group}, flags, warn)
    return [statuses[run] for run in runs]


def look_for(runs: Sequence[Run]) -> tuple[list[str | None], bool]:
    """The ids of jobs whose sbatch gave none, and whether the controller answered."""
    names = {run.record.handle["name"] for run in runs if "name" in run.record.handle}
    if not names:
        return [None] * len(runs), True
    since = min(run.record.submitted_at for run in runs) - _CLOCK_SKEW_S
    named = f"--name={','.join(sorted(names))}"
    queued, error = _query(*_SQUEUE, named)
    accounted, _ = _query(
        *_SACCT, named, f"--starttime={datetime.fromtimestamp(since):%Y-%m-%dT%H:%M:%S}"
    )
    return [_id_among([*queued, *accounted], run) for run in runs], error is None


def by_cluster(runs: Sequence[Run]) -> Iterator[tuple[list[str], list[Run]]]:
    for cluster in dict.fromkeys(run.record.handle.get("cluster") for run in runs):
        group = [run for run in runs if run.record.handle.get("cluster") == cluster]
        for start in range(0, len(group), _IDS_PER_QUERY):
            yield (
                [f"--clusters={cluster}"] if cluster else [],
                group[start : start + _IDS_PER_QUERY],
            )


def _id_among(rows: Sequence[_Row], run: Run) -> str | None:
    if own := run.own_status():
        return own.job_id
    handle = run.record.handle
    ids = [
        int(job_id)
        for row in rows
        if "name" in handle
        and _is_of(row, run)
        and (job_id := str(row.status.job_id)) not in run.record.earlier_job_ids
        # An outside recipe's repeats share a name and a directory, so only order tells them apart.
        and (
            run.native
            or (
                int(job_id) > handle["after_job_id"]
                and row.submitted_at > run.record.submitted_at - 2
            )
        )
    ]
    return str(min(ids)) if ids else None


def _never_seen(run: Run, answered: bool) -> Status:
    if not answered or time.time() - run.record.submitted_at < SUBMISSION_SETTLES_S:
        return Status(state.SUBMITTING)
    if "name" not in run.record.handle:
        reason = "its recipe submits by itself and has not reported a job id; look in squeue"
        return Status(state.PURGED, reason=reason)
    return Status(state.NOT_SUBMITTED)


def _poll_known(ids: dict[Run, str], flags: list[str], warn: Warn) -> dict[Run, Status]:
    rows, sacct_error = _query(*_SACCT, *flags, f"--jobs={','.join(ids.values())}")
    accounted = _matched(rows, ids)
    # Accounting lags, and shows a job that was requeued as ended. The controller knows better.
    sure = {
        run for run, status in accounted.items() if status.state in (state.COMPLETED, state.FAILED)
    }
    rest = {run: job_id for run, job_id in ids.items() if run not in sure}
    rows, squeue_error = (
        _query(*_SQUEUE, *flags, f"--jobs={','.join(rest.values())}") if rest else ([], None)
    )
    if squeue_error:
        warn(f"Slurm gave no state for {len(rest)} job(s): {squeue_error}")
    queued = _matched(rows, rest)
    statuses = {}
    for run, job_id in ids.items():
        status, own = queued.get(run) or accounted.get(run), run.own_status()
        if run not in queued and (status is None or status.state not in state.ENDED):
            status = _from_exit_record(run, job_id, own, reachable=squeue_error is None)
        assert status
        if status.state == state.FAILED and own and own.state in (state.TIMEOUT, state.CANCELLED):
            status = replace(status, state=own.state)  # it stopped early because it was told to
        doubtful = (squeue_error and run not in sure) or (
            sacct_error and run not in queued and status.state == state.PURGED
        )
        statuses[run] = replace(status, settled=status.state == state.COMPLETED or not doubtful)
    return statuses


def _from_exit_record(run: Run, job_id: str, own: Status | None, reachable: bool) -> Status:
    if own and own.state != state.RUNNING and own.reason != "terminated":
        return replace(own, job_id=job_id)
    last_words = re.findall(
        rf"\*\*\* JOB {job_id} ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?",
        "\n".join(tail(run.log, 2000)),
    )
    if reachable and last_words:
        return Status(
            _STEP_DAEMON_SAID.get(last_words[-1], state.CANCELLED),
            job_id,
            own.elapsed_s if own else None,
        )
    if own and own.state != state.RUNNING:
        return replace(own, job_id=job_id)
    return Status(state.PURGED if reachable else state.UNKNOWN, job_id)


def _matched(rows: Sequence[_Row], ids: dict[Run, str]) -> dict[Run, Status]:
    """Each run's last attempt. Slurm reuses ids, so an id alone proves nothing."""
    by_id: dict[str | None, list[_Row]] = {}
    for row in sorted(rows, key=lambda row: row.submitted_at):
        by_id.setdefault(row.status.job_id, []).append(row)
    return {
        run: row.status
        for run, job_id in ids.items()
        for row in by_id.get(job_id, ())
        if _is_of(row, run)
    }


def _is_of(row: _Row, run: Run) -> bool:
    handle, began = run.record.handle, run.record.submitted_at
    if row.submitted_at < began - _CLOCK_SKEW_S:
        return False
    if "workdir" in handle:
        # sacct may drop characters from a path, so compare what it keeps.
        return _letters(row.workdir) == _letters(handle["workdir"]) and row.name == handle["name"]
    # All we know of a job that a recipe submitted is when; a requeue moves that on by its wait.
    return row.submitted_at < began + 14 * 86400


def _letters(path: str) -> str:
    return re.sub(r"[^A-Za-z0-9/]", "", path)


def _query(*command: str) -> tuple[list[_Row], str | None]:
    """The rows, and an error unless the absence of a job from them means something."""
    answer = ask_slurm(*command)
    if not answer.ok:
        harmless = (
            "Invalid job id" in answer.error or "storage is disabled" in answer.error + answer.out
        )
        return [], None if harmless else answer.error or f"{command[0]} failed."
    rows = []
    for line in answer.out.splitlines():
        if len(fields := line.split("|", 5)) == 6:
            job_id, words, elapsed, submitted, name, workdir = fields
            word, _, reason = words.partition(" ")
            elapsed_s = seconds(elapsed) if elapsed[:1].isdecimal() else None
            status = Status(
                word.rstrip("+"), job_id, elapsed_s, reason if word == state.PENDING else None
            )
            rows.append(_Row(status, _epoch(submitted), name, workdir))
    return rows, None


def _epoch(text: str) -> float:
    return float(text) if text.isdecimal() else datetime.fromisoformat(text).timestamp()
