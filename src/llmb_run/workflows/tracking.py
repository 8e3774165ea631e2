"""Bringing runs up to date with their schedulers, and giving ended ones a result."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.launch.llmb_config import write_llmb_config
from llmb_run.launch.registry import scheduler_of
from llmb_run.launch.scheduler import Scheduler
from llmb_run.results.finalise import finalise
from llmb_run.runs.run import Run
from llmb_run.runs.state import NOT_SUBMITTED, PURGED, RUNNING, UNKNOWN, Status
from llmb_run.runs.store import Records, Store, with_results


def current_records(cluster: Cluster, warn: Warn) -> Records:
    """Every job of the install, up to date, and the records that cannot be read."""
    records = with_results(Store(cluster.config.llmb_install).load(warn), warn)
    refresh(records.runs, cluster, warn)
    return replace(records, runs=[run for run in records.runs if run.status.state != NOT_SUBMITTED])


def current_runs(cluster: Cluster, warn: Warn) -> list[Run]:
    """Every job of the install that can be read, oldest first."""
    return current_records(cluster, warn).runs


def refresh(runs: Sequence[Run], cluster: Cluster, warn: Warn, again: bool = False) -> None:
    """Ask the schedulers about these runs.

    `again` also asks about those that have ended, and works their results out anew.
    """
    open_runs = [run for run in runs if again or not run.status.ended]
    for scheduler, group in by_scheduler(open_runs, cluster, warn):
        for run, status in zip(group, scheduler.poll(group), strict=True):
            _update(run, status, again, warn)


def wait(
    runs: Sequence[Run],
    cluster: Cluster,
    warn: Warn,
    tick: Callable[[], None] = lambda: None,
    timeout_s: float | None = None,
) -> bool:
    """Wait until every run has ended, calling `tick` a few times a second.

    False if `timeout_s` passed first.
    """
    schedulers = [scheduler for scheduler, _ in by_scheduler(runs, cluster, warn)]
    longest_pause_s = max((scheduler.max_poll_interval_s for scheduler in schedulers), default=0)
    began = time.monotonic()
    polled_at = -math.inf
    while True:
        waited_s = time.monotonic() - began
        is_overdue = timeout_s is not None and waited_s >= timeout_s
        # The longer a job has run, the less often the scheduler is asked about it.
        pause_s = min(longest_pause_s, 0.5 + waited_s / 20)
        if any(_is_about_to_end(run) for run in runs[-20:]):
            pause_s = min(pause_s, 1)
        if is_overdue or time.monotonic() >= polled_at + pause_s:
            refresh(runs, cluster, warn)
            polled_at = time.monotonic()
        tick()
        if all(run.status.ended for run in runs):
            return True
        if is_overdue:
            return False
        time.sleep(0.25)


def by_scheduler(
    runs: Sequence[Run], cluster: Cluster, warn: Warn
) -> Iterator[tuple[Scheduler, list[Run]]]:
    """Each scheduler that these runs were submitted to, with its runs."""
    for name in dict.fromkeys(run.record.scheduler for run in runs):
        group = [run for run in runs if run.record.scheduler == name]
        yield scheduler_of(group[0], cluster, warn), group


def _is_about_to_end(run: Run) -> bool:
    """Whether the job's script has exited, though the scheduler still has it running."""
    if run.status.state not in (RUNNING, "COMPLETING"):
        return False
    recorded = run.script_status()
    return recorded is not None and recorded.ended


def _update(run: Run, status: Status, again: bool, warn: Warn) -> None:
    if run.record.job_id is None and status.job_id is not None:
        run.record = replace(run.record, job_id=status.job_id)
        with contextlib.suppress(OSError):  # it is found the same way next time
            run.save()
            write_llmb_config(run)
    # What was once known for sure outlives the scheduler's memory of it.
    if not (run.status.ended and status.state in (PURGED, UNKNOWN)):
        run.status = status
    if run.status.ended and run.record.job_id is not None and finalise(run, again, warn):
        run.remember_status()
