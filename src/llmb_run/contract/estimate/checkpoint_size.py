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
    compute_bytes = FP32_BYTES if params.compute_dtype(spec.dtype) == "fp32" else HALF_BYTES
    trained_bytes = FP32_BYTES if params.master_weights else compute_bytes
    if not isinstance(params, FinetuneParams):
        return shape.parameters * (1 + MOMENTS) * trained_bytes
    count, head_bytes = shape.parameters, trained_bytes
    if not params.trains_base_weights:
        count, head_bytes = adapter_count(shape, params), compute_bytes
    # transformers lists a tied matrix again as the head, and torch saves that even if it is frozen.
    head = shape.vocabulary * shape.hidden if shape.tied else 0
    return count * (1 + MOMENTS) * trained_bytes + head * head_bytes
