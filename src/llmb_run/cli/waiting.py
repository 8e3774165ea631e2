"""Following jobs until they end, and showing how they did."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llmb_run.cli.output import error, print_err, print_json, print_out, warn
from llmb_run.config.cluster import Cluster
from llmb_run.contract.events import EventReader
from llmb_run.contract.result_block import result_block
from llmb_run.launch import tracking
from llmb_run.results.diagnosis import diagnose
from llmb_run.runs.run import Run
from llmb_run.runs.state import COMPLETED, PENDING

_SECONDS_BETWEEN_LINES = 5
_MAX_BARS = 12


def wait_for(runs: Sequence[Run], cluster: Cluster, as_json: bool) -> int:
    """The exit code: 2 if any job failed or gave no valid result."""
    progress = [_Progress(run) for run in runs]
    try:
        with (_bars if sys.stderr.isatty() else _lines)(progress) as tick:
            tracking.wait(runs, cluster, warn, tick)
    except KeyboardInterrupt:
        print_err("The jobs go on. `llmb-run jobs wait` follows them, and `jobs cancel` ends them.")
        raise
    if as_json:
        print_json([run.to_json() for run in runs])
    for run in runs:
        if not run.failed and not as_json:
            print_out(describe_outcome(run))
        elif run.failed:
            error(describe_outcome(run))
    return 2 if any(run.failed for run in runs) else 0


def describe_outcome(run: Run) -> str:
    title = f"job {run.record.job_id}: {run.label}"
    if run.fault is None and run.result:
        return result_block(title, run.result, run.record.params)
    if not run.failed:
        unread = " Its log holds no numbers that llmb-run can read." * (
            run.status.state == COMPLETED
        )
        return f"{title.capitalize()} is {run.status.state}.{unread}"
    lines = [
        f"{title.capitalize()} is {run.status.state} and has no valid result: "
        f"{run.fault.rstrip('.') if run.fault else ''}."
    ]
    if cause := diagnose(run):
        lines += [
            f"  Likely cause: {cause.summary}. {cause.advice}",
            *(f"    | {line}" for line in cause.lines),
        ]
    elif run.status.reason:
        lines.append(f"  Reason: {run.status.reason}")
    return "\n".join([*lines, f"  Log: {run.log}"])


class _Progress:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.step, self.total = 0, None
        self._detail = ""
        self._events = EventReader(run.dir)

    def text(self) -> str:
        status = self.run.status
        for event in self._events.read_new() if status.state != PENDING else ():
            if event["event"] == "start":
                self.step, self.total = event["first_step"] - 1, event["max_steps"]
            elif event["event"] == "step":
                self.step = event["step"]
                self._detail = f", step {self.step}/{self.total}"
                if event.get("tokens") and event["loss"] is not None:
                    self._detail += (
                        f", loss {event['loss']:.4f}, "
                        f"{event['tokens'] / event['step_time_s']:,.0f} tokens/s"
                    )
        waiting = (
            f" ({status.reason})"
            if status.state == PENDING and status.reason not in (None, "None")
            else ""
        )
        return f"job {self.run.record.job_id} {status.state}{waiting}{self._detail}"


@contextmanager
def _lines(progress: Sequence[_Progress]) -> Iterator[Callable[[], None]]:
    shown: dict[_Progress, tuple[str, str, float]] = {}

    def tick() -> None:
        for one in progress:
            state, text, when = shown.get(one, ("", "", 0))
            is_due = (
                state != one.run.status.state or time.monotonic() > when + _SECONDS_BETWEEN_LINES
            )
            if is_due and (new := one.text()) != text:
                print_err(new)
                shown[one] = (one.run.status.state, new, time.monotonic())

    yield tick


@contextmanager
def _bars(progress: Sequence[_Progress]) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        tasks = [bars.add_task("", total=None) for _ in progress[:_MAX_BARS]]

        def tick() -> None:
            ranked = sorted(
                progress, key=lambda one: (one.run.status.ended, one.run.status.state == PENDING)
            )
            for task, one in zip(
                tasks, progress if len(progress) <= _MAX_BARS else ranked, strict=False
            ):
                bars.update(task, description=one.text(), completed=one.step, total=one.total)

        yield tick
