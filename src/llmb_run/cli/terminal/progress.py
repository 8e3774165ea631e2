"""Showing the progress of running jobs: bars on a terminal, and lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from llmb_run.cli.terminal.output import print_err
from llmb_run.contract.errors import UserError
from llmb_run.contract.records.event_types import StepEvent
from llmb_run.contract.records.events import EventReader
from llmb_run.jobs.run_batch import Listener
from llmb_run.runs.run import PENDING, Run

_Plan = TypeVar("_Plan")
_SECONDS_BETWEEN_LINES = 5
_MAX_BARS = 12


class ProgressListener(Listener[_Plan]):
    """A listener that shows the jobs' progress while they are waited for."""

    def waiting(self, runs: Sequence[Run]) -> AbstractContextManager[Callable[[], None]]:
        return showing_progress(runs)


def showing_progress(runs: Sequence[Run]) -> AbstractContextManager[Callable[[], None]]:
    """Return a context that yields a function for refreshing the display."""
    jobs = [_JobProgress(run) for run in runs]
    return _bars(jobs) if sys.stderr.isatty() else _lines(jobs)


class _JobProgress:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.step = 0
        self.total: int | None = None
        self._detail = ""
        self._events = EventReader(run.dir)

    def text(self) -> str:
        status = self.run.status
        text = f"job {self.run.record.job_id} {status.state}"
        if status.state != PENDING:
            try:
                self._read_events()
            except UserError:  # the error is shown when the job ends
                return f"{text}, its events cannot be read"
        elif status.reason not in (None, "None"):
            text += f" ({status.reason})"
        return text + self._detail

    def _read_events(self) -> None:
        for event in self._events.skim_new():
            if event["event"] == "start":
                self.step = event["first_step"] - 1
                self.total = event["max_steps"] or None
            elif event["event"] == "step":
                self.step = event.get("step") or self.step
                self._detail = f", step {self.step}/{self.total or '?'}{_step_details(event)}"


def _step_details(step: StepEvent) -> str:
    """Describe the loss and the speed. A workload that records its own steps may omit them."""
    text = ""
    if step.get("loss") is not None:
        text += f", loss {step['loss']:.4f}"
    if step.get("tokens") and step.get("step_time_s"):
        text += f", {step['tokens'] / step['step_time_s']:,.0f} tokens/s"
    return text


@contextmanager
def _lines(jobs: Sequence[_JobProgress]) -> Iterator[Callable[[], None]]:
    # Each job's state, text and time when it was last printed.
    printed: dict[_JobProgress, tuple[str, str, float]] = {}

    def update() -> None:
        for job in jobs:
            state, text, printed_at = printed.get(job, ("", "", 0))
            has_new_state = state != job.run.status.state
            is_due = time.monotonic() > printed_at + _SECONDS_BETWEEN_LINES
            if (has_new_state or is_due) and (new_text := job.text()) != text:
                print_err(new_text)
                printed[job] = (job.run.status.state, new_text, time.monotonic())

    yield update


@contextmanager
def _bars(jobs: Sequence[_JobProgress]) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        tasks = [bars.add_task("", total=None) for _ in jobs[:_MAX_BARS]]

        def update() -> None:
            shown = jobs if len(jobs) <= _MAX_BARS else sorted(jobs, key=_running_first)
            for task, job in zip(tasks, shown, strict=False):
                bars.update(task, description=job.text(), completed=job.step, total=job.total)

        yield update


def _running_first(job: _JobProgress) -> tuple[bool, bool]:
    return job.run.status.ended, job.run.status.state == PENDING
