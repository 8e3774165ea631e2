"""Seeing each place where a rank's computation waits for other ranks.

torch has no hook for that, so the few calls through which all its waits pass are wrapped. None of
them is in code that torch.compile traces, and a compiled graph calls the wait operators as usual.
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

# A process group's methods, of which each release of torch has some. On NCCL they run on the
# caller's stream, with no `Work.wait`.
_COLLECTIVES = (
    *("allreduce", "broadcast", "allgather", "all_gather_single", "_allgather_base"),
    *("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"),
    *("alltoall", "all_to_all_single", "alltoall_base"),
)
# DTensor's collectives end in these, and so do the all-to-alls and those of compiled blocks.
_WAIT_OPERATORS = ("wait_tensor", "wait_tensors")
# The key of torch's own kernels for them. One for a single kind of device takes precedence.
_ANY_DEVICE = torch._C.DispatchKey.CompositeExplicitAutograd


class WaitListener(Protocol):
    """Is told of each wait, which may lie within another."""

    def begin_wait(self) -> None: ...

    def end_wait(self) -> None: ...


@contextmanager
def watch_waits(listener: WaitListener, model: nn.Module, device: torch.device) -> Iterator[None]:
    """Tell the listener of the waits of the calling thread's stream, or on a CPU of all waits."""
    compute_stream = torch.cuda.current_stream() if device.type == "cuda" else None

    def timed(function: Callable[..., Any], waits_itself: bool = False) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if compute_stream is not None:
                stream = args[0] if waits_itself else torch.cuda.current_stream()
                if stream != compute_stream:  # one of FSDP's, which run beside the computation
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

        # Not `dist.all_reduce` and its like, since torch.compile would trace our wrappers of those.
        for name in _COLLECTIVES:
            if name in vars(dist.ProcessGroup):
                wrap(dist.ProcessGroup, name)
        # A pipeline's sends and receives, and whatever else was started to be awaited later.
        wrap(dist.Work, "wait")
        if compute_stream is not None:
            # How FSDP awaits its own streams. `wait_stream` calls it too.
            wrap(torch.cuda.Stream, "wait_event", waits_itself=True)
        if mpi := sys.modules.get("llmb_run.train.mpi.backend"):
            # DDP calls it from C++ within the backward pass, and it returns when it is done.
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
    """DDP waits for its buckets in C++, in a callback that it queues late in the backward pass.

    Callbacks run in order once the pass is done, so ours go before and after DDP's.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def before_reducer() -> None:
        listener.begin_wait()
        queue(listener.end_wait)

    if loss.requires_grad and model.require_backward_grad_sync:
        loss.register_hook(lambda gradient: queue(before_reducer))
