"""The peak of a device's memory in a training step, worked out without torch.

benchmarks/simulate.py holds it against torch's memory tracker.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llmb_run.contract.files import Json
from llmb_run.contract.params.base import RANDOM
from llmb_run.contract.params.finetune import FinetuneParams
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.contract.params.training import LOGITS_PER_CHUNK, TrainParams
from llmb_run.contract.shape import Shape
from llmb_run.contract.spec import JobSpec

_KINDS: dict[str, type[TrainParams]] = {"finetune": FinetuneParams, "pretrain": PretrainParams}
_NF4_BYTES = 0.516  # four bits, and the twice-quantised scales
# Allowances, not measurements, for what a GPU holds outside torch's allocator.
_CONTEXT_GB, _NCCL_GB = 0.6, 1.0


def estimate_gb(spec: JobSpec) -> float | None:
    """All that a device must hold. None where the job does not train, or its shape is unknown."""
    tensors = tensors_gb(spec)
    if tensors is None or not spec.hardware.is_gpu:
        return tensors
    return tensors + _CONTEXT_GB + (_NCCL_GB if spec.scale > 1 else 0)


def tensors_gb(spec: JobSpec) -> float | None:
    """The live tensors alone, which is what torch's allocator counts."""
    kind, shape = _KINDS.get(spec.workload.split("_")[0]), shape_of(spec)
    if kind is None or shape is None:
        return None
    params = kind.of(spec.params)
    width = 4 if params.compute_dtype(spec.dtype) == "fp32" else 2
    return (
        _Step(shape, params, spec.scale, width, spec.dtype == "fp8", spec.hardware.is_gpu).peak()
        / 1e9
    )


def architecture_of(spec: JobSpec) -> Json | None:
    """That of the model's folder, or else the size's own."""
    model = spec.params.get("model", RANDOM)
    return _saved_configuration(model) if model.startswith("/") else spec.architecture


def shape_of(spec: JobSpec) -> Shape | None:
    architecture = architecture_of(spec)
    try:
        return Shape.of(architecture) if architecture else None
    except KeyError:
        return None


@cache
def _saved_configuration(folder: str) -> Json | None:
    try:
        return dict(json.loads(Path(folder, "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


@dataclass(frozen=True)
class _Step:
    """All in bytes. Every sequence is taken to be seq_len long."""

    shape: Shape
    params: TrainParams
    scale: int
    # Of a number in the dtype that is computed in.
    width: int
    has_fp8: bool
    on_gpu: bool

    def peak(self) -> float:
        """The highest of a few moments, on top of what is there all the time."""
        params, shape = self.params, self.shape
        recomputed = params.recomputed(shape.layers)
        block = self._block_activations()
        activations = (shape.layers - recomputed) * block + recomputed * self._block_input()
        gradients = self._gradients()
        accumulated = gradients if params.grad_accum > 1 else 0
        in_head = accumulated + activations + self._head_gradient() + self._logits()
        # The last block's backward pass, or that of the last recomputed one.
        work = self._head_gradient() + self._block_in_transit() + self._block_workspace()
        in_last_block = activations + work + (block if recomputed == shape.layers else 0)
        at_the_end = max(work + block, self._outer_in_transit())
        moments = [in_head, accumulated + in_last_block, gradients + at_the_end]
        if self._has_buckets and params.grad_accum > 1:
            # After the first step DDP makes its buckets anew, while the gradients hold the old.
            moments.append(self._master_width * self._trained())
        return self._resident() + max(moments)

    def _resident(self) -> float:
        """Weights, AdamW's two moments, and whole copies of weights in the compute dtype."""
        shape, params, tp = self.shape, self.params, self.params.tensor_parallel
        trained, frozen = self._trained(), self._frozen_bytes()
        if not self._is_sharded:
            # Autocast keeps its copies for the backward pass.
            copies = self.width * trained if self._master_width != self.width else 0
            buckets = self._master_width * trained if self._has_buckets else 0
            return (3 * self._master_width * trained + frozen + copies + buckets) / tp
        if params.keeps_weights:
            gathered = (self.width * trained + frozen) / tp
        else:
            gathered = self.width * shape.outer_parameters / tp + self._block_weights()
        return (
            3 * self._master_width * trained / self._trained_shards + frozen / self.scale + gathered
        )

    def _gradients(self) -> float:
        if self._has_buckets:
            return 0  # they are the buckets
        if self._is_sharded and self.params.keep_unsharded:
            # The sharded gradients appear only as the whole ones go.
            width = self._master_width if self.params.grad_accum > 1 else self.width
            return width * self._trained() / self.params.tensor_parallel
        return self._master_width * self._trained() / self._trained_shards

    def _block_in_transit(self) -> float:
        """FSDP fetches the next block while this one's gradient is cast and scattered."""
        if not self._is_sharded or self.params.keep_unsharded:
            return 0
        fetched = 0 if self.params.keeps_weights else self._block_weights()
        if self._adapter:
            return fetched
        numbers = self.shape.block_parameters / self.params.tensor_parallel
        return fetched + (self.width + self._master_width) * numbers

    def _outer_in_transit(self) -> float:
        """The same for the embedding and the head, which come last."""
        if not self._is_sharded or self._adapter:
            return 0
        numbers = self.shape.outer_parameters / self.params.tensor_parallel
        return (self.width + self._master_width) * numbers

    def _head_gradient(self) -> float:
        numbers = self.shape.vocabulary * self.shape.hidden / self.params.tensor_parallel
        return 0 if self._adapter else self.width * numbers

    def _logits(self) -> float:
        count = self._tokens * self.shape.vocabulary / self.params.tensor_parallel
        if self.params.plain_collectives or getattr(self.params, "batching", "") == "padded":
            return 12 * count  # with their logarithms and gradients, in fp32
        logarithms = 0 if self.params.compile else 4
        return (logarithms + 2 * self.width) * min(count, LOGITS_PER_CHUNK)

    def _block_input(self) -> float:
        return self._tokens * self.shape.hidden * self._stream_width / self.params.tensor_parallel

    def _block_activations(self) -> float:
        """What one block saves for its backward pass."""
        shape, params, width = self.shape, self.params, self.width
        attention = 2 * shape.hidden + 2 * shape.kv_width
        # The inputs of the activation and of the product. Compiled code redoes the activation.
        mlp = shape.mlp if shape.is_gpt else (2 if params.compile else 3) * shape.mlp
        split = 2 * self._norm_width() * shape.hidden + width * (attention + mlp)
        return self._tokens * (split / params.tensor_parallel + self._inputs_of_trained_layers())

    def _norm_width(self) -> int:
        """What a norm saves for each number. A GPU's own and compiled ones save only the input."""
        is_ours = isinstance(self.params, PretrainParams)
        if self.shape.is_gpt or self.params.compile or (is_ours and self.on_gpu):
            return self._stream_width
        if is_ours:
            return 8
        return 4 if self._adapter else 4 + self._stream_width

    def _inputs_of_trained_layers(self) -> float:
        """For each token. A frozen layer does not save its input."""
        shape, width = self.shape, self.width
        if adapter := self._adapter:
            mask = 0
            if adapter.lora_dropout:
                mask = 1 if self.on_gpu or self.params.compile else 4
            return sum((width + mask) * inputs for inputs, _ in self._adapted_layers())
        if self.has_fp8 and self.params.compile:
            return shape.hidden  # one is kept in FP8, and the others are redone with their casts
        # Uncompiled, autocast makes a copy for each layer that reads the norm's output.
        copies = 5 if self._stream_width != width and not self.params.compile else 2
        return width * (copies * shape.hidden + shape.mlp / self.params.tensor_parallel)

    def _block_workspace(self) -> float:
        """The gradients of the widest activations."""
        count = 2 if self.params.compile else 3
        return count * self._tokens * self.width * self.shape.mlp / self.params.tensor_parallel

    def _block_weights(self) -> float:
        numbers = self.shape.block_parameters / self.params.tensor_parallel
        return self._frozen_width * numbers

    def _trained(self) -> float:
        """The number of weights that train."""
        if adapter := self._adapter:
            return self.shape.layers * adapter.lora_r * sum(map(sum, self._adapted_layers()))
        return self.shape.parameters

    def _frozen_bytes(self) -> float:
        if not self._adapter:
            return 0
        matrices = self.shape.layers * self.shape.block_matrices
        return matrices * self._frozen_width + (self.shape.parameters - matrices) * self.width

    def _adapted_layers(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each layer of a block that has an adapter."""
        assert self._adapter
        hidden, mlp, kv_width = self.shape.hidden, self.shape.mlp, self.shape.kv_width
        sizes = {
            "q_proj": (hidden, hidden),
            "k_proj": (hidden, kv_width),
            "v_proj": (hidden, kv_width),
            "o_proj": (hidden, hidden),
            "gate_proj": (hidden, mlp),
            "up_proj": (hidden, mlp),
            "down_proj": (mlp, hidden),
        }
        names = self._adapter.lora_target_modules.replace(",", " ").split()
        if names == ["all-linear"]:
            return list(sizes.values())
        return [sizes.get(name, (hidden, hidden)) for name in names]

    @property
    def _adapter(self) -> FinetuneParams | None:
        is_adapted = isinstance(self.params, FinetuneParams) and self.params.adapter != "none"
        return self.params if is_adapted else None  # type: ignore[return-value]

    @property
    def _is_sharded(self) -> bool:
        strategy = self.params.strategy
        return strategy == "fsdp2" or (strategy == "fsdp" and self.scale > 1)

    @property
    def _has_buckets(self) -> bool:
        return self.params.strategy == "ddp" and self.scale > 1

    @property
    def _trained_shards(self) -> int:
        if not self._is_sharded or (self._adapter and self.params.strategy == "fsdp"):
            return self.params.tensor_parallel
        return self.scale

    @property
    def _master_width(self) -> int:
        return 4 if self.params.master_weights else self.width

    @property
    def _frozen_width(self) -> float:
        is_packed = self._adapter and self._adapter.adapter == "qlora"
        return _NF4_BYTES if is_packed else self.width

    @property
    def _stream_width(self) -> int:
        """Under autocast, a trained embedding in fp32 leaves the residual stream in fp32."""
        return self.width if self._is_sharded or self._adapter else self._master_width

    @property
    def _tokens(self) -> int:
        return self.params.batch_size * self.params.seq_len
