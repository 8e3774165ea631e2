"""Splits a step's device time into compute, communication and the optimizer."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import torch

# If a GPU reaches a mark this soon after Python queued it, its queue was empty.
_EMPTY_QUEUE_S = 0.0005


class _TimelineMark(NamedTuple):
    # The part that the time until the next mark is attributed to.
    part: str
    queued_at: float
    # On a GPU, the event that records when the stream reached the mark.
    event: Any


class Timeline:
    """Marks the boundaries between a step's parts, without waiting for the device."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream() if device.type == "cuda" else None
        self._marks: list[_TimelineMark] = []
        # None between steps, where nothing is marked.
        self._work: str | None = None
        self._open_waits = 0

    def __len__(self) -> int:
        return len(self._marks)

    def start(self) -> None:
        """Begin a step. The device must be idle, as this mark aligns its clock with the host's."""
        self._marks = []
        self._work = "compute"
        self.mark()

    def switch_to(self, work: str) -> None:
        if self._work:
            self._work = work
            self.mark()

    def begin_wait(self) -> None:
        self._open_waits += 1
        if self._open_waits == 1:
            self.mark()

    def end_wait(self) -> None:
        self._open_waits -= 1
        if self._open_waits == 0:
            self.mark()

    def mark(self) -> None:
        """Add a mark. More marks within a part show more precisely where a GPU was starved."""
        if self._work is None:
            return
        event = None
        if self._stream is not None:
            event = torch.cuda.Event(enable_timing=True)
            event.record(self._stream)
        part = "communication" if self._open_waits else self._work
        self._marks.append(_TimelineMark(part, time.perf_counter(), event))

    def stop(self) -> None:
        self.mark()
        self._work = None

    def seconds(self) -> dict[str, float]:
        """Return the time of each part of the last step.

        `host` is the part of compute and optimizer time in which the GPU was waiting for Python.
        """
        first = self._marks[0]
        queued = [mark.queued_at - first.queued_at for mark in self._marks]
        reached = queued
        if self._stream is not None:
            self._marks[-1].event.synchronize()
            reached = [first.event.elapsed_time(mark.event) / 1000 for mark in self._marks]
        seconds: dict[str, float] = defaultdict(float)
        for index, (began, ended) in enumerate(pairwise(reached)):
            part = self._marks[index].part
            seconds[part] += ended - began
            # Check both ends, since reading a tensor also empties a busy GPU's queue.
            lag = max(began - queued[index], ended - queued[index + 1])
            if self._stream is not None and part != "communication" and lag < _EMPTY_QUEUE_S:
                seconds["host"] += ended - began
        return dict(seconds)
