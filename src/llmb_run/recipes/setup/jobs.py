"""Tracking and cancelling all the Slurm jobs of one step, including array tasks and components.

A step's commands have a wrapper of sbatch on their PATH, which records each job's id in a folder.
Jobs inherit that PATH, so the jobs that they submit are recorded too. A job is missed if it is
submitted by the full path of sbatch, or by a job with `--export=NONE`.
"""

import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import write_atomically
from llmb_run.runs import records
from llmb_run.runs.logs.reading import tail
from llmb_run.runs.run import COMPLETED, ENDED
from llmb_run.schedulers.slurm.client import SlurmFailure, ask_slurm, classify, cluster_names
from llmb_run.schedulers.slurm.controller import Controller

_WRAPPER = """#!/bin/bash
# Runs sbatch, and records the job's id for llmb-install.
real=
while read -r path; do
    [[ $path == */.llmb/setup/bin/sbatch || $path -ef $0 ]] || { real=$path; break; }
done < <(type -aP sbatch)
[[ $real ]] || { echo "sbatch is not on the PATH." >&2; exit 127; }
[[ ${LLMB_SETUP_JOBS-} ]] || exec "$real" "$@"
# An interrupted submission would leave a job with no recorded id.
trap '' INT TERM HUP PIPE
note=$(mktemp "$LLMB_SETUP_JOBS/sbatch-XXXXXXXX") && chmod a+r "$note" || exit 1
shown=true options=()
while (($#)) && [[ ! -f $1 ]]; do
    case $1 in
    -Q | --quiet) shown=false ;;
    *) options+=("$1") ;;
    esac
    shift
done
set -o pipefail
"$real" "${options[@]}" "$@" | if $shown; then tee "$note"; else cat >"$note"; fi
"""
_INFO_FILE = "jobs.json"
_ACCEPTED = re.compile(
    r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?$", re.MULTILINE
)
# A part's id, its own job id, its state, the reason for that, and when it was submitted.
_ROW = re.compile(r"^(\d[^|\n]*)\|(\d+)\|([A-Z_]+)[^|\n]*(?:\|(.*)\|(\w*))?$", re.MULTILINE)
_SQUEUE = ("--noheader", "--all", "--array", "--states=all", "--format=%i|%A|%T|%r|%V")
_SACCT = ("--noheader", "--allocations", "--parsable2", "--format=JobID,JobIDRaw,State")
# A job that is pending for one of these reasons will never start by itself.
_STUCK_REASONS = (
    "DependencyNeverSatisfied",
    "JobHoldMaxRequeue",
    "launch failed requeued held",
    "user env retrieval failed requeued held",
)
# After a job fails, the script that submitted it has this long to report the failure and exit.
_SCRIPT_GRACE_S = 10
_MIN_PAUSE_S = 0.2
_MAX_PAUSE_S = 15
_MAX_NO_ANSWER_S = 300
_MAX_CANCEL_S = 120
# How far the controller's clock may be ahead of the file system's.
_CLOCK_SKEW_S = 3600
_LOG_LINES = 10


@dataclass(frozen=True)
class _Part:
    """A plain job, a task of an array such as 7_2, or a heterogeneous component such as 7+1."""

    cluster: str
    id: str
    raw_id: str
    state: str
    reason: str = ""
    submitted_at: int = 0

    @property
    def job(self) -> tuple[str, str]:
        return self.cluster, re.split(r"[_+]", self.id)[0]

    @property
    def has_failed(self) -> bool:
        never_starts = self.reason in _STUCK_REASONS or self.state == "SPECIAL_EXIT"
        return self.state != COMPLETED and (self.state in ENDED or never_starts)


@dataclass(frozen=True)
class _JobsInfo:
    # The name of the installer's job and of srun's jobs, used to find them without an id.
    name: str
    # The value of sbatch's --clusters.
    clusters: str


class _NoAnswer(Exception):
    """Slurm did not answer. A later query may succeed."""


class Jobs:
    """The jobs of one step. Its folder is enough to cancel them if the installer dies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._info = records.load(folder / _INFO_FILE, _JobsInfo)
        self._parts: dict[tuple[str, str], _Part] = {}
        self._known: set[tuple[str, str]] = set()
        self._pause_s = _MIN_PAUSE_S
        self._next_poll = 0.0
        self._last_news_at = time.monotonic()
        self._seen_failing: set[_Part] = set()
        self._shown = ""
        self._failure: str | None = None

    @classmethod
    def create(cls, parent: Path, name: str, clusters: str) -> "Jobs":
        folder = parent / uuid.uuid4().hex
        folder.mkdir(parents=True)
        records.save(folder / _INFO_FILE, _JobsInfo(name, clusters), durable=True)
        return cls(folder)

    @classmethod
    def left_in(cls, parent: Path) -> list["Jobs"]:
        """Return the jobs of the steps that were interrupted."""
        return [cls(path.parent) for path in parent.glob(f"*/{_INFO_FILE}")]

    def tracking(self, env: Mapping[str, str], wrapper_folder: Path) -> dict[str, str]:
        """Return the environment in which a command's jobs are tracked as this step's."""
        wrapper_folder.mkdir(exist_ok=True)
        write_atomically(wrapper_folder / "sbatch", _WRAPPER, 0o777)
        return {
            **env,
            "PATH": f"{wrapper_folder}:{env['PATH']}",
            "LLMB_SETUP_JOBS": str(self._folder),
            "SLURM_JOB_NAME": self._info.name,
        }

    def expect_one(self) -> None:
        """Record that a job may exist although no id is known."""
        (self._folder / "sbatch-by-name").touch()

    def require_one(self) -> None:
        """After sbatch has succeeded, find the job by its name if sbatch has not printed its id."""
        if self._submitted():
            return
        try:
            jobs = {part.job for part in self._named()}
        except _NoAnswer as error:
            raise UserError(f"Could not query Slurm about job {self._info.name}: {error}") from None
        if not jobs:
            raise UserError(f"Slurm has no record of the job {self._info.name}.")
        lines = [f"{job_id};{cluster}".rstrip(";") + "\n" for cluster, job_id in jobs]
        write_atomically(self._folder / "sbatch-by-name", lines)

    def check(self, log_folder: Path, on_change: Callable[[str], None]) -> None:
        """Poll Slurm if a poll is due. Call this often: Slurm forgets a part soon after it ends."""
        if self._failure and time.monotonic() - self._last_news_at > _SCRIPT_GRACE_S:
            raise UserError(self._failure)
        submitted = self._submitted()
        if submitted != self._known:
            self._known = submitted
            self._last_news_at = time.monotonic()
            self._pause_s = _MIN_PAUSE_S
        elif time.monotonic() < self._next_poll:
            return
        if self._failure or not submitted:
            return
        try:
            self._failure = self._poll(log_folder)
            self._last_news_at = time.monotonic()
        except _NoAnswer as error:
            if time.monotonic() - self._last_news_at > _MAX_NO_ANSWER_S:
                self._failure = f"Could not query Slurm about the set-up's jobs: {error}"
        if (progress := self._progress(log_folder)) not in ("", self._shown):
            self._shown = progress
            on_change(progress)
        self._pause_s *= 1.3
        if self._pause_s > 1:
            self._pause_s = min(self._pause_s, self._longest_pause_s)
        self._next_poll = time.monotonic() + (_MIN_PAUSE_S if self._seen_failing else self._pause_s)

    def are_done(self) -> bool:
        """Whether every part has completed. Raise UserError if one has failed."""
        if self._failure:
            raise UserError(self._failure)
        parts = self._parts.values()
        # A job may have submitted another just before it ended.
        return all(part.state == COMPLETED for part in parts) and (
            self._submitted() <= {part.job for part in parts}
        )

    def cancel(self, is_stale: bool = False) -> None:
        """Cancel the jobs, wait until they are gone, and forget them.

        A stale step was left by an earlier installer, and its ids may have been reused since.
        """
        latest = self._folder.stat().st_mtime + _CLOCK_SKEW_S if is_stale else float("inf")
        deadline = time.monotonic() + _MAX_CANCEL_S
        pause_s = _MIN_PAUSE_S
        while True:
            submitted = self._submitted(touch=False)
            try:
                by_id = [part for part in _queued(submitted) if part.submitted_at <= latest]
                live = {part.job for part in (*by_id, *self._named()) if part.state not in ENDED}
                if not live and submitted == self._submitted(touch=False):
                    break
                problem = f"{', '.join(sorted(job_id for _, job_id in live))} did not end."
                for cluster, job_ids in _by_cluster(live):
                    problem += f" {ask_slurm('scancel', *_flags(cluster), *job_ids).error}".rstrip()
            except _NoAnswer as error:
                if not any(self._folder.glob("sbatch-*")):
                    break  # sbatch has never run
                problem = str(error)
            if time.monotonic() > deadline:
                raise UserError(
                    f"The jobs of the set-up {self._info.name} could not be cancelled: {problem} "
                    "Run llmb-install again to retry."
                )
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.3, _MAX_PAUSE_S)
        self.forget()

    def forget(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _submitted(self, touch: bool = True) -> set[tuple[str, str]]:
        """Return the cluster and the id of each job that sbatch has reported."""
        if touch:
            # This records when we were last alive, and makes NFS refresh its folder listing.
            (self._folder / "alive").touch()
            (self._folder / "alive").unlink()
        texts = [path.read_text(errors="replace") for path in self._folder.glob("sbatch-*")]
        return {(cluster, job_id) for job_id, cluster in _ACCEPTED.findall("\n".join(texts))}

    def _named(self) -> list[_Part]:
        clusters = cluster_names(self._info.clusters) or [""]
        name = f"--name={self._info.name}"
        return [part for cluster in clusters for part in _ask("squeue", cluster, name, *_SQUEUE)]

    def _poll(self, log_folder: Path) -> str | None:
        """Update the parts' states. Return the reason if the step has failed."""
        queued = _queued(self._known)
        seen = {(part.cluster, part.id): part for part in queued}
        self._parts |= seen
        lost = [
            part for key, part in self._parts.items() if key not in seen and part.state not in ENDED
        ]
        unseen = self._known - {part.job for part in self._parts.values()}
        recorded = {
            (part.cluster, part.id): part
            for cluster, job_id in {*unseen, *(part.job for part in lost)}
            for part in _ask("sacct", cluster, f"--jobs={job_id}", *_SACCT)
        }
        self._parts |= recorded | seen
        # A part that is being requeued may show its failure for a moment.
        failed = {part for part in self._parts.values() if part.has_failed}
        confirmed, self._seen_failing = failed & self._seen_failing, failed
        if confirmed:
            return _failure(min(confirmed, key=lambda part: int(part.raw_id)), log_folder)
        missing = [part.id for part in lost if (part.cluster, part.id) not in recorded]
        missing += [job_id for _, job_id in unseen - {part.job for part in recorded.values()}]
        if missing:
            return (
                f"Job {missing[0]} has left the queue, and Slurm has no record that it completed."
            )
        for key, part in recorded.items():
            if key not in seen and part.state not in ENDED:
                raise _NoAnswer(f"job {part.id} has left the queue, but sacct shows no end state.")
        return None

    def _progress(self, log_folder: Path) -> str:
        parts = list(self._parts.values())
        if len(parts) > 1:
            completed = sum(part.state == COMPLETED for part in parts)
            ids = ", ".join(sorted((job_id for _, job_id in self._known), key=int))
            return f"job(s) {ids}: {completed} of {len(parts)} parts have completed"
        if not parts or parts[0].state in ENDED:
            return ""
        log = _log(parts[0], log_folder)
        where = f"; its log is {log}" if log.exists() else ""
        return f"job {parts[0].id} is {parts[0].state}{where}"

    @cached_property
    def _longest_pause_s(self) -> float:
        """The longest pause that still sees each part end before the controller forgets it."""
        kept_s = Controller.ask(_flags(self._info.clusters)).min_job_age_s
        return min(_MAX_PAUSE_S, kept_s / 2) if kept_s else _MAX_PAUSE_S


def _by_cluster(jobs: set[tuple[str, str]]) -> Iterator[tuple[str, Sequence[str]]]:
    for name in {cluster for cluster, _ in jobs}:
        yield name, sorted(job_id for cluster, job_id in jobs if cluster == name)


def _flags(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _queued(jobs: set[tuple[str, str]]) -> list[_Part]:
    return [
        part
        for cluster, job_ids in _by_cluster(jobs)
        for part in _ask("squeue", cluster, f"--jobs={','.join(job_ids)}", *_SQUEUE)
    ]


def _ask(program: str, cluster: str, *options: str) -> list[_Part]:
    result = ask_slurm(program, *_flags(cluster), *options)
    has_none = (SlurmFailure.UNKNOWN_JOB, SlurmFailure.NO_ACCOUNTING, SlurmFailure.NOT_INSTALLED)
    if not result.ok and classify(result) not in has_none:
        raise _NoAnswer(result.error or f"{program} failed.")
    return [
        _Part(cluster, part_id, raw_id, state, reason, int(when) if when.isdecimal() else 0)
        for part_id, raw_id, state, reason, when in _ROW.findall(result.out)
    ]


def _log(part: _Part, folder: Path) -> Path:
    """Return a part's log. A heterogeneous job writes to the log of its first component."""
    return folder / f"slurm-{part.job[1] if '+' in part.id else part.raw_id}.out"


def _failure(part: _Part, log_folder: Path) -> str:
    if part.state not in ENDED:
        return f"Job {part.id} is {part.state} ({part.reason}), and will never start."
    log = _log(part, log_folder)
    if not log.exists():
        return f"Job {part.id} is {part.state}."
    return "\n".join([f"Job {part.id} is {part.state}. {log} ends:", *tail(log, _LOG_LINES), ""])
