"""Detects when a rank's computation waits for other ranks.

torch has no hook for this, so we wrap the few calls that all its waits go through. None of them is
in code that torch.compile traces, and a compiled graph calls the wait operators as usual.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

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
