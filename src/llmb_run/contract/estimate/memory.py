"""Estimating the peak of a device's memory in a training step, without torch.

benchmarks/null_gpu.py checks the estimate against CUDA's allocator, on a stand-in device.
"""

from collections.abc import Iterator
from dataclasses import replace

from llmb_run.contract.errors import UserError
from llmb_run.contract.estimate.step_memory import FP32_BYTES, HALF_BYTES, Memory, StepMemory
from llmb_run.contract.model.shape import Shape
from llmb_run.contract.params.finetune import FinetuneParams
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec

# Allowances, not measurements, for what a GPU holds outside torch's allocator.
_CONTEXT_GB = 0.6
_NCCL_GB = 1.0


def estimate_gb(spec: JobSpec) -> float | None:
    """All that a device must hold. None where the job does not train, or its shape is unknown."""
    memory = memory_by_kind(spec)
    return memory.total if memory else None


def tensors_gb(spec: JobSpec) -> float | None:
    """The peak of the live tensors alone, which is what torch's allocator counts."""
    memory = memory_by_kind(spec)
    return memory.total - memory.runtime if memory else None


def memory_by_kind(spec: JobSpec) -> Memory | None:
    """What the fullest device holds at its peak."""
    return max(by_pipeline_rank(spec).values(), key=lambda memory: memory.total, default=None)


def needed_and_reserved_gb(spec: JobSpec) -> Iterator[tuple[float, float]]:
    """Each possibly fullest rank's estimate, without and with the allocator's idle pools."""
    return ((peak.total, peak.total + step.idle_at(peak)) for step, peak in _peaks(spec))


def by_pipeline_rank(spec: JobSpec) -> dict[int, Memory]:
    """The peak of each rank of the pipeline that may be the fullest. Without one, that is 0."""
    return {step.pipeline_rank: peak for step, peak in _peaks(spec)}


def _peaks(spec: JobSpec) -> Iterator[tuple[StepMemory, Memory]]:
    params = _training_params(spec)
    shape = shape_of(spec)
    if params is None or shape is None:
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
    """The sizes of the model to train. None if its configuration is missing or lacks one."""
    try:
        return Shape.of(spec.architecture) if spec.architecture else None
    except UserError:
        return None


def _training_params(spec: JobSpec) -> TrainParams | None:
    """A planned spec has the parameters of its group, which tell what kind of job it is."""
    if TrainParams.__dataclass_fields__.keys() <= spec.params.keys():
        if "tp_engine" in spec.params:
            return PretrainParams.of(spec.params)
        if "adapter" in spec.params:
            return FinetuneParams.of(spec.params)
    return None
