"""Breaks the timed steps down into their parts, from the marks of monitoring/timeline.py.

A hidden transfer that takes cores or memory bandwidth counts as compute. On a GPU that waits for
Python, the time to launch a collective counts as communication.
"""

import math
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist

from llmb_run.contract.records.event_types import BREAKDOWN_PARTS
from llmb_run.train.monitoring.timeline import Timeline, watch_waits
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.session import Session

# The largest share of step time that marks may take. Above it, only some steps are measured.
_BUDGET = 0.004
# With its wrapper and cold caches, a mark in a step costs up to this many times one in a tight
# loop. The factor is lower on a GPU, where a mark is already expensive.
_MARK_COST_FACTORS = {"cpu": 20, "cuda": 5}
# Wrapping and restoring torch's functions for a step costs about as much as this many marks.
_WRAPPING_MARKS = 100
_TRIAL_MARKS = 50


def why_unmeasurable(parallel: ParallelModel) -> str | None:
    """Return the reason why this job's steps cannot be broken down, if there is one."""
    device = parallel.world.device.type
    if device == "xla":
        return "XLA runs a pass as one graph, whose parts cannot be timed"
    if device not in ("cpu", "cuda"):
        return f"the {device} device has no timing events for measuring a step's parts"
    if parallel.params.overlaps_tensor_parallel:
        return "async_tp waits for other ranks within its matmuls"
    return None


class StepTimer:
    """Adds up this rank's parts of the timed steps, and records their mean over the ranks."""

    def __init__(self, session: Session, parallel: ParallelModel) -> None:
        self._session = session
        self._model = parallel.model
        self._world = session.world
        self._is_on = why_unmeasurable(parallel) is None
        self.timeline = Timeline(self._world.device)
        self._mark_s = self._time_a_mark() if self._is_on else 0.0
        self._watching: ExitStack | None = None
        self._is_sampled = False
        self._timed_steps = 0
        # One in every `interval` timed steps is measured.
        self.interval = 1
        # Each part's share of the last measured step, excluding the wait for data.
        self._shares: dict[str, float] = {}
        self._totals = dict.fromkeys(BREAKDOWN_PARTS, 0.0)
        if self._world.device.type == "cuda":
            session.watchdog.progress.on_pass = self.timeline.mark

    def before_step(self, is_timed: bool) -> None:
        """Decide whether to measure the next step. Call it before the step's clock starts."""
        self._is_sampled = self._is_on and is_timed and self._timed_steps % self.interval == 0
        if not self._is_sampled:
            self.close()
        elif self._watching is None and self._world.size > 1:
            self._watching = ExitStack()
            waits = watch_waits(self.timeline, self._model, self._world.device)
            self._watching.enter_context(waits)

    def data_arrived(self) -> None:
        if self._is_sampled:
            self.timeline.start()

    def after_step(self, step_s: float, data_s: float, is_timed: bool) -> None:
        """Add a step to the totals. An unmeasured step uses the last measured step's shares."""
        self.timeline.stop()
        if not (self._is_on and is_timed):
            return
        if self._is_sampled:
            seconds = self.timeline.seconds()
            total_s = sum(value for part, value in seconds.items() if part != "host")
            self._shares = {part: value / total_s for part, value in seconds.items()}
            marks = len(self.timeline) + (_WRAPPING_MARKS if self._watching else 0)
            cost = marks * self._mark_s / step_s
            # A power of two, so that ranks with different intervals measure the same steps.
            self.interval = 2 ** max(math.ceil(math.log2(cost / _BUDGET)), 0)
        self._timed_steps += 1
        self._totals["data"] += data_s
        for part, share in self._shares.items():
            self._totals[part] += share * (step_s - data_s)

    def record(self, step: int) -> None:
        """Record the steps since the last call. Every rank must call it after the same steps."""
        if not any(self._totals.values()):
            return
        world = self._world
        sums = torch.tensor(
            [*self._totals.values()], device="cpu" if world.control else world.device
        )
        dist.all_reduce(sums, group=world.control)
        means = dict(zip(self._totals, (sums / world.size).tolist(), strict=True))
        self._session.record("step_breakdown", step=step, seconds=means)
        self._totals = dict.fromkeys(BREAKDOWN_PARTS, 0.0)

    def close(self) -> None:
        """Restore torch's original functions."""
        if self._watching is not None:
            self._watching.close()
            self._watching = None

    def _time_a_mark(self) -> float:
        """Return the cost of a mark on this machine, using the fastest of a few trials."""
        trials = []
        for _ in range(3):
            began = time.perf_counter()
            self.timeline.start()
            for _ in range(_TRIAL_MARKS):
                self.timeline.mark()
            self.timeline.stop()
            self.timeline.seconds()
            trials.append(time.perf_counter() - began)
        return _MARK_COST_FACTORS[self._world.device.type] * min(trials) / _TRIAL_MARKS
