"""Splitting a step's device time into compute, waits for other ranks, and the optimizer.

torch has no hook for those waits, so we wrap the few calls that they all go through. None of them
is in code that torch.compile traces, and a compiled graph calls the wait operators as usual.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

# If a GPU reaches a mark this soon after Python queued it, its queue was empty.
_EMPTY_QUEUE_S = 0.0005
# Process group methods. Each torch release has some of them. On NCCL they run on the caller's
# stream, with no `Work.wait`.
_COLLECTIVES = (
    *("allreduce", "broadcast", "allgather", "all_gather_single", "_allgather_base"),
    *("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"),
    *("alltoall", "all_to_all_single", "alltoall_base"),
)
# DTensor's collectives end in these, and so do the all-to-alls and those of compiled blocks.
_WAIT_OPERATORS = ("wait_tensor", "wait_tensors")
# The dispatch key of torch's own kernels for them. A device-specific kernel takes precedence.
_ANY_DEVICE = torch._C.DispatchKey.CompositeExplicitAutograd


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


class WaitListener(Protocol):
    """Receives the start and end of each wait. Waits may be nested."""

    def begin_wait(self) -> None: ...

    def end_wait(self) -> None: ...


@contextmanager
def watch_waits(listener: WaitListener, model: nn.Module, device: torch.device) -> Iterator[None]:
    """Report waits to the listener: on a GPU those of the current stream, on a CPU all."""
    compute_stream = torch.cuda.current_stream() if device.type == "cuda" else None

    def timed(function: Callable[..., Any], waits_itself: bool = False) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if compute_stream is not None:
                stream = args[0] if waits_itself else torch.cuda.current_stream()
                if stream != compute_stream:  # FSDP's streams overlap the computation
                    return function(*args, **kwargs)
            listener.begin_wait()
            try:
                return function(*args, **kwargs)
            finally:
                listener.end_wait()

        return call

    with ExitStack() as stack:

        def wrap(owner: Any, name: str, waits_itself: bool = False) -> None:
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, timed(getattr(owner, name), waits_itself))

        # Do not wrap `dist.all_reduce` and similar: torch.compile would trace the wrappers.
        for name in _COLLECTIVES:
            if name in vars(dist.ProcessGroup):
                wrap(dist.ProcessGroup, name)
        # A pipeline's sends and receives, and whatever else was started to be awaited later.
        wrap(dist.Work, "wait")
        if compute_stream is not None:
            # How FSDP awaits its own streams. `wait_stream` calls it too.
            wrap(torch.cuda.Stream, "wait_event", waits_itself=True)
        if mpi := sys.modules.get("llmb_run.train.mpi.backend"):
            # DDP calls this from C++ during the backward pass, and it blocks until done.
            wrap(mpi.MpiGroup, "allreduce")
        if isinstance(model, DDP):
            stack.enter_context(model.register_forward_hook(partial(_watch_reducer, listener)))

        library = torch.library.Library("_c10d_functional", "IMPL")
        stack.callback(library._destroy)
        for name in _WAIT_OPERATORS:
            if operator := getattr(torch.ops._c10d_functional, name, None):
                # Not `torch.library.get_kernel`, whose call keeps the GIL while it waits. gloo's
                # threads need that to free a tensor, so the ranks would hang.
                kernel = partial(operator.default._op_dk, _ANY_DEVICE)
                library.impl(name, timed(kernel), device.type.upper())
        yield


def _watch_reducer(listener: WaitListener, model: DDP, inputs: Any, loss: torch.Tensor) -> None:
    """Time DDP's wait for its buckets, which is in a C++ callback queued late in the pass.

    Callbacks run in order after the backward pass, so we queue one on each side of DDP's.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def before_reducer() -> None:
        listener.begin_wait()
        queue(listener.end_wait)

    if loss.requires_grad and model.require_backward_grad_sync:
        loss.register_hook(lambda gradient: queue(before_reducer))
