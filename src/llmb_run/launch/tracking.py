"""Bringing runs up to date with their schedulers, and giving ended ones a result."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.launch.registry import scheduler_of
from llmb_run.launch.scheduler import Scheduler
from llmb_run.runs.run import Run
from llmb_run.runs.state import NOT_SUBMITTED, Status
from llmb_run.runs.store import Store


def current_runs(cluster: Cluster, warn: Warn) -> list[Run]:
    """Every job of the install that can be read, oldest first."""
    runs = [run for run in Store(cluster.config.llmb_install).load(warn) if run.is_readable(warn)]
    refresh(runs, cluster, warn)
    return [run for run in runs if run.status.state != NOT_SUBMITTED]


def refresh(runs: Sequence[Run], cluster: Cluster, warn: Warn, again: bool = False) -> None:
    """`again` also asks about runs that have ended, and works their results out anew."""
    open_runs = [run for run in runs if again or not run.status.ended]
    for scheduler, group in by_scheduler(open_runs, cluster, warn):
        for run, status in zip(group, scheduler.poll(group), strict=True):
            _update(run, status, again, warn)


def wait(runs: Sequence[Run], cluster: Cluster, warn: Warn, tick: Callable[[], None]) -> None:
    """Calls `tick` a few times a second until every run has ended."""
    schedulers = [scheduler for scheduler, _ in by_scheduler(runs, cluster, warn)]
    longest = max((scheduler.max_poll_interval_s for scheduler in schedulers), default=0)
    began = next_poll = time.monotonic()
    while True:
        # A job that has said it is done is worth asking about at once.
        hinted = any(not run.status.ended and _has_exited(run) for run in runs[-20:])
        if time.monotonic() >= next_poll - (longest - 1) * hinted:
            refresh(runs, cluster, warn)
            next_poll = time.monotonic() + min(longest, 0.5 + (time.monotonic() - began) / 20)
        tick()
        if all(run.status.ended for run in runs):
            return
        time.sleep(0.5 if hinted and longest > 1 else 0.25)


def by_scheduler(
    runs: Sequence[Run], cluster: Cluster, warn: Warn
) -> Iterator[tuple[Scheduler, list[Run]]]:
    for name in dict.fromkeys(run.record.scheduler for run in runs):
        group = [run for run in runs if run.record.scheduler == name]
        yield scheduler_of(group[0], cluster, warn), group


def _has_exited(run: Run) -> bool:
    own = run.own_status()
    return own is not None and own.ended and run.status.state in ("RUNNING", "COMPLETING")


def _update(run: Run, status: Status, again: bool, warn: Warn) -> None:
    from llmb_run.launch.llmb_config import write_llmb_config
    from llmb_run.results.finalise import finalise

    if run.record.job_id is None and status.job_id is not None:
        run.record = replace(run.record, job_id=status.job_id)
        with contextlib.suppress(OSError):  # it is found the same way next time
            run.save()
            write_llmb_config(run)
    # What was once known for sure outlives the scheduler's memory of it.
    if not (run.status.ended and status.state in ("PURGED", "UNKNOWN")):
        run.status = status
    if run.status.ended and run.record.job_id is not None and finalise(run, again, warn):
        run.remember_status()
