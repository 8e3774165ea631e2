"""Tracing the last steps of a run, which then stay out of its rates."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.spec import JobSpec
from llmb_run.train.session import Session


def traced_steps(spec: JobSpec, params: TrainParams, first: int, last: int) -> range:
    """The steps to trace: the last ones, so that the profiler slows no timed step.

    At least one step is left to time. Without profiling, it is an empty range after `last`.
    """
    count = params.profile_steps if spec.profile else 0
    earliest = min(params.timing_warmup_steps + 2, last + 1)
    return range(max(last + 1 - count, earliest, first), last + 1)


@contextmanager
def tracing(session: Session, params: TrainParams) -> Iterator[None]:
    """Profile the enclosed steps, if this rank is one of `profile_ranks`."""
    world = session.world
    if world.rank not in params.traced_ranks(world.size):
        yield
    elif session.spec.profiler == "nsys":
        with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
            yield
    else:
        activities = [torch.profiler.ProfilerActivity.CPU]
        if world.device.type == "cuda":
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
            yield
        folder = session.run_dir / "torch_profile"
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank{world.rank}.pt.trace.json"))
