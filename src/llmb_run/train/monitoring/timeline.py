"""One step as its device saw it: stretches of compute, communication and the optimizer."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import torch

# A GPU that passes a mark this soon after Python queued it had nothing else left to do.
_EMPTY_QUEUE_S = 0.0005


class _TimelineMark(NamedTuple):
    # What the time up to the next mark goes to.
    part: str
    queued_at: float
    # On a GPU, the event that tells when the stream got there.
    event: Any


class Timeline:
    """Marks where one part of a step gives way to another, without waiting for the device."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream() if device.type == "cuda" else None
        self._marks: list[_TimelineMark] = []
        # None between steps, where nothing is marked.
        self._work: str | None = None
        self._open_waits = 0

    def __len__(self) -> int:
        return len(self._marks)

    def start(self) -> None:
        """Begin a step. The device must be idle, since its clock is set by this first mark."""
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
        """Note this point. More marks within a part show better where a GPU ran out of work."""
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
        """The time of each part of the last step. `host` is the time within compute and the
        optimizer in which a GPU ran each kernel as soon as Python had queued it."""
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
            # At both ends, since a read of a tensor also empties the queue of a busy GPU.
            lag = max(began - queued[index], ended - queued[index + 1])
            if self._stream is not None and part != "communication" and lag < _EMPTY_QUEUE_S:
                seconds["host"] += ended - began
        return dict(seconds)
