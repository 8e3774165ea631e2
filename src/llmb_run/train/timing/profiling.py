"""Profiles the last steps of a run, which are then excluded from its rates."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._C._autograd import DeviceType

from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.records.trace_summary import (
    SUMMARY_SUFFIX,
    TORCH_FOLDER,
    TRACE_SUFFIX,
    Operator,
    TraceSummary,
)
from llmb_run.train.session import Session

_TOP_OPERATORS = 10


def traced_steps(spec: JobSpec, params: TrainParams, first: int, last: int) -> range:
    """Return the steps to trace: the last ones, so that the profiler slows no timed step.

    At least one step is left to time. Without profiling, it is an empty range after `last`.
    """
    count = params.profile_steps if spec.profile else 0
    earliest = min(params.timing_warmup_steps + 2, last + 1)
    return range(max(last + 1 - count, earliest, first), last + 1)


@contextmanager
def tracing(session: Session, params: TrainParams, steps: int) -> Iterator[None]:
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
        folder = session.run_dir / TORCH_FOLDER
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank{world.rank}{TRACE_SUFFIX}"))
        summary = _summary(profiler, steps, on_gpu=world.device.type == "cuda")
        summary.write(folder / f"rank{world.rank}{SUMMARY_SUFFIX}")


def _summary(profiler: torch.profiler.profile, steps: int, on_gpu: bool) -> TraceSummary:
    # Skip kernels, since their time is already counted in the operators that launched them.
    rows = [
        (row.self_device_time_total if on_gpu else row.self_cpu_time_total, row.key, row.count)
        for row in profiler.key_averages()
        if row.device_type == DeviceType.CPU
    ]
    total_us = sum(own_us for own_us, _, _ in rows)
    operators = [
        Operator(name, calls, own_us / 1e6, own_us / total_us)
        for own_us, name, calls in sorted(rows, reverse=True)[:_TOP_OPERATORS]
        if own_us > 0
    ]
    return TraceSummary(steps, "gpu" if on_gpu else "cpu", operators)
