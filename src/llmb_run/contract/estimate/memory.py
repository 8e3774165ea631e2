"""Estimating a device's peak memory in a training step, without torch.

benchmarks/null_gpu.py checks the estimate against CUDA's allocator, on a simulated device. It is
the same for every torch, though on 2.11 an interleaved pipeline can stay 19% below it.
Each function's `group` is the parameter class of the job's kind.
"""

from collections.abc import Iterator
from dataclasses import replace

from llmb_run.contract.errors import UserError
from llmb_run.contract.estimate.step_memory import FP32_BYTES, HALF_BYTES, Memory, StepMemory
from llmb_run.contract.model.shape import Shape
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec

# Allowances, not measurements, for what a GPU holds outside torch's allocator.
_CONTEXT_GB = 0.6
_NCCL_GB = 1.0


def estimate_gb(spec: JobSpec, group: type[TrainParams]) -> float | None:
    """Return all the memory that a device needs, or None if the model's shape is unknown."""
    memory = peak_memory(spec, group)
    return memory.total if memory else None


def tensors_gb(spec: JobSpec, group: type[TrainParams]) -> float | None:
    """Return the peak of the live tensors alone, which is what torch's allocator counts."""
    memory = peak_memory(spec, group)
    return memory.total - memory.runtime if memory else None


def peak_memory(spec: JobSpec, group: type[TrainParams]) -> Memory | None:
    """Return what the fullest device holds at its peak."""
    peaks = by_pipeline_rank(spec, group).values()
    return max(peaks, key=lambda memory: memory.total, default=None)


def needed_and_reserved_gb(
    spec: JobSpec, group: type[TrainParams]
) -> Iterator[tuple[float, float]]:
    """Yield two estimates for each rank that may be the fullest: without and with idle pools."""
    return ((peak.total, peak.total + step.idle_at(peak)) for step, peak in _peaks(spec, group))


def by_pipeline_rank(spec: JobSpec, group: type[TrainParams]) -> dict[int, Memory]:
    """Return the peak of each pipeline rank that may be the fullest. With no pipeline, rank 0."""
    return {step.pipeline_rank: peak for step, peak in _peaks(spec, group)}


def _peaks(spec: JobSpec, group: type[TrainParams]) -> Iterator[tuple[StepMemory, Memory]]:
    params = group.of(spec.params)
    shape = shape_of(spec)
    if shape is None:
        return
    layout = params.layout_at(spec.scale)
    on_gpu = spec.hardware.is_gpu
    runtime_gb = 0.0
    if on_gpu:
        runtime_gb = _CONTEXT_GB if spec.scale == 1 else _CONTEXT_GB + _NCCL_GB
    for rank in layout.fullest_pipeline_ranks(shape.layers):
        step = StepMemory(
            shape,
            params,
            layout,
            pipeline_rank=rank,
            compute_bytes=FP32_BYTES if params.compute_dtype(spec.dtype) == "fp32" else HALF_BYTES,
            has_fp8=spec.dtype == "fp8",
            on_gpu=on_gpu,
        )
        yield step, replace(step.peak(), runtime=runtime_gb)


def shape_of(spec: JobSpec) -> Shape | None:
    """Return the model's dimensions, or None if its configuration is missing or incomplete."""
    try:
        return Shape.of(spec.architecture) if spec.architecture else None
    except UserError:
        return None


def layers_of(spec: JobSpec) -> int | None:
    """Return the model's number of blocks, or None if its shape is unknown."""
    shape = shape_of(spec)
    return shape.layers if shape else None
