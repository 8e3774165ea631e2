"""The size of a training job's checkpoint: its trained weights and AdamW's two moments."""

from llmb_run.contract.estimate.memory import shape_of
from llmb_run.contract.estimate.step_memory import FP32_BYTES, HALF_BYTES, MOMENTS, adapter_count
from llmb_run.contract.params.finetune import FinetuneParams
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec


def checkpoint_bytes(spec: JobSpec, group: type[TrainParams]) -> int | None:
    """Return the size, which no layout changes, or None if the model's shape is unknown."""
    shape = shape_of(spec)
    if shape is None:
        return None
    params = group.of(spec.params)
    count = shape.parameters
    if isinstance(params, FinetuneParams) and not params.trains_base_weights:
        count = adapter_count(shape, params)
    is_fp32 = params.master_weights or params.compute_dtype(spec.dtype) == "fp32"
    return count * (1 + MOMENTS) * (FP32_BYTES if is_fp32 else HALF_BYTES)
