"""Estimating the peak of a device's memory in a training step, without torch.

benchmarks/simulate.py checks the estimate against the tensors of a real step.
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

_FP32_BYTES = 4
_HALF_BYTES = 2
_NF4_BYTES = 0.516  # four bits, and the twice-quantised scales
# A trained weight and AdamW's two moments.
_STATES_PER_WEIGHT = 3
# Allowances, not measurements, for what a GPU holds outside torch's allocator.
_CONTEXT_GB = 0.6
_NCCL_GB = 1.0


def estimate_gb(spec: JobSpec) -> float | None:
    """All that a device must hold. None where the job does not train, or its shape is unknown."""
    tensors = tensors_gb(spec)
    if tensors is None or not spec.hardware.is_gpu:
        return tensors
    if spec.scale == 1:
        return tensors + _CONTEXT_GB
    return tensors + _CONTEXT_GB + _NCCL_GB


def tensors_gb(spec: JobSpec) -> float | None:
    """The peak of the live tensors alone, which is what torch's allocator counts."""
    params = _training_params(spec)
    if params is None:
        return None
    shape = shape_of(spec)
    if shape is None:
        return None
    step = _StepMemory(
        shape,
        params,
        scale=spec.scale,
        compute_bytes=_FP32_BYTES if params.compute_dtype(spec.dtype) == "fp32" else _HALF_BYTES,
        has_fp8=spec.dtype == "fp8",
        on_gpu=spec.hardware.is_gpu,
    )
    return step.peak() / 1e9


def architecture_of(spec: JobSpec) -> Json | None:
    """The configuration of the model to train: that in its folder, or else the size's."""
    model = spec.params.get("model", RANDOM)
    return _saved_configuration(model) if model.startswith("/") else spec.architecture


def shape_of(spec: JobSpec) -> Shape | None:
    """The sizes of the model to train. None if its configuration is missing or lacks one."""
    architecture = architecture_of(spec)
    try:
        return Shape.of(architecture) if architecture else None
    except KeyError:
        return None


def _training_params(spec: JobSpec) -> TrainParams | None:
    """A planned spec has every parameter of its group, which tells what kind of job it is."""
    for group in (FinetuneParams, PretrainParams):
        if group.__dataclass_fields__.keys() <= spec.params.keys():
            return group.of(spec.params)
    return None


@cache
def _saved_configuration(folder: str) -> Json | None:
    try:
        return dict(json.loads(Path(folder, "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


@dataclass(frozen=True)
class _StepMemory:
    """What one rank holds during a step, in bytes, if every sequence is seq_len long."""

    shape: Shape
    params: TrainParams
    scale: int
    # The size of one element in the compute dtype.
    compute_bytes: int
    has_fp8: bool
    on_gpu: bool

    def peak(self) -> float:
        """What is resident throughout, plus the highest of the step's transient peaks."""
        layers = self.shape.layers
        recomputed = self.params.recomputed(layers)
        block = self._block_activations()
        activations = (layers - recomputed) * block + recomputed * self._block_input()
        gradients = self._gradients()
        accumulates = self.params.grad_accum > 1
        earlier_gradients = gradients if accumulates else 0
        head_gradient = self._head_gradient()
        block_backward = head_gradient + self._block_in_transit() + self._block_workspace()

        in_loss = earlier_gradients + activations + head_gradient + self._logits()
        at_start_of_backward = earlier_gradients + activations + block_backward
        if recomputed == layers:  # the last block's activations must be made again first
            at_start_of_backward += block
        at_end_of_backward = gradients + max(block_backward + block, self._outer_in_transit())

        peaks = [in_loss, at_start_of_backward, at_end_of_backward]
        if self._has_ddp_buckets and accumulates:
            # After the first step DDP rebuilds its buckets, while the gradients hold the old ones.
            peaks.append(self._master_bytes * self._trained_count())
        return self._resident() + max(peaks)

    # Weights, optimizer state and gradients

    def _resident(self) -> float:
        """Weights, AdamW's two moments, and unsharded copies of weights in the compute dtype."""
        trained = self._trained_count()
        frozen = self._frozen_weights()
        states = _STATES_PER_WEIGHT * self._master_bytes * trained
        if not self._is_sharded:
            total = states + frozen
            if self._master_bytes != self.compute_bytes:
                total += self.compute_bytes * trained  # autocast keeps its copies for backward
            if self._has_ddp_buckets:
                total += self._master_bytes * trained
            return total / self._tp
        if self.params.keeps_weights:
            gathered = (self.compute_bytes * trained + frozen) / self._tp
        else:
            outer = self.compute_bytes * self.shape.outer_parameters / self._tp
            gathered = outer + self._gathered_block()
        return states / self._trained_shards + frozen / self.scale + gathered

    def _gradients(self) -> float:
        if self._has_ddp_buckets:
            return 0  # they are views of the buckets
        if self._is_sharded and self.params.keep_unsharded:
            # The sharded gradients appear only as the unsharded ones are freed.
            element = self._master_bytes if self.params.grad_accum > 1 else self.compute_bytes
            return element * self._trained_count() / self._tp
        return self._master_bytes * self._trained_count() / self._trained_shards

    def _head_gradient(self) -> float:
        if self._lora:
            return 0
        return self.compute_bytes * self.shape.vocabulary * self.shape.hidden / self._tp

    def _gathered_block(self) -> float:
        """One block's weights, as FSDP gathers them."""
        return self._base_weight_bytes * (self.shape.block_parameters / self._tp)

    def _block_in_transit(self) -> float:
        """FSDP prefetches the next block while this one's gradient is cast and reduce-scattered."""
        if not self._is_sharded or self.params.keep_unsharded:
            return 0
        prefetched = 0 if self.params.keeps_weights else self._gathered_block()
        if self._lora:
            return prefetched
        return prefetched + self._gradient_in_transit(self.shape.block_parameters)

    def _outer_in_transit(self) -> float:
        """The gradients of the embedding and the head, which FSDP reduces last."""
        if not self._is_sharded or self._lora:
            return 0
        return self._gradient_in_transit(self.shape.outer_parameters)

    def _gradient_in_transit(self, parameter_count: int) -> float:
        """An unsharded gradient, and its copy in the dtype in which it is reduced."""
        return (self.compute_bytes + self._master_bytes) * (parameter_count / self._tp)

    def _trained_count(self) -> int:
        """The number of weights that train."""
        if lora := self._lora:
            features = sum(inputs + outputs for inputs, outputs in self._adapted_layers(lora))
            return self.shape.layers * lora.lora_r * features
        return self.shape.parameters

    def _frozen_weights(self) -> float:
        if not self._lora:
            return 0
        in_matrices = self.shape.layers * self.shape.block_matrices
        others = self.shape.parameters - in_matrices
        return in_matrices * self._base_weight_bytes + others * self.compute_bytes

    def _adapted_layers(self, lora: FinetuneParams) -> list[tuple[int, int]]:
        """The input and output features of each layer of a block that has an adapter."""
        hidden = self.shape.hidden
        features = {
            "q_proj": (hidden, hidden),
            "k_proj": (hidden, self.shape.kv_width),
            "v_proj": (hidden, self.shape.kv_width),
            "o_proj": (hidden, hidden),
            "gate_proj": (hidden, self.shape.mlp),
            "up_proj": (hidden, self.shape.mlp),
            "down_proj": (self.shape.mlp, hidden),
        }
        names = lora.lora_target_modules.replace(",", " ").split()
        if names == ["all-linear"]:
            return list(features.values())
        return [features.get(name, (hidden, hidden)) for name in names]

    # Activations

    def _logits(self) -> float:
        count = self._tokens * self.shape.vocabulary / self._tp
        is_padded = isinstance(self.params, FinetuneParams) and self.params.batching == "padded"
        if self.params.plain_collectives or is_padded:
            # Not chunked: the logits, their log-softmax and their gradient.
            return 3 * _FP32_BYTES * count
        per_logit = 2 * self.compute_bytes  # the logit and its gradient
        if not self.params.compile:
            per_logit += _FP32_BYTES  # its log-softmax
        return per_logit * min(count, LOGITS_PER_CHUNK)

    def _block_input(self) -> float:
        """All that a recomputed block saves."""
        return self._tokens * self.shape.hidden * self._residual_bytes / self._tp

    def _block_activations(self) -> float:
        """What one block saves for its backward pass."""
        shape = self.shape
        attention = 2 * shape.hidden + 2 * shape.kv_width  # query and output, key and value
        if shape.is_gpt:
            mlp = shape.mlp  # GELU's input
        elif self.params.compile:
            mlp = 2 * shape.mlp  # gate and up; compiled code recomputes the activation
        else:
            mlp = 3 * shape.mlp  # gate, its activation, and up
        norms = 2 * self._saved_by_norm() * shape.hidden
        split_by_tp = norms + self.compute_bytes * (attention + mlp)
        return self._tokens * (split_by_tp / self._tp + self._inputs_of_trained_layers())

    def _saved_by_norm(self) -> int:
        """For each element of its input. A fused or compiled norm saves only that input."""
        is_our_decoder = isinstance(self.params, PretrainParams)
        if self.shape.is_gpt or self.params.compile or (is_our_decoder and self.on_gpu):
            return self._residual_bytes
        if is_our_decoder:
            return 2 * _FP32_BYTES
        if self._lora:
            return _FP32_BYTES
        return _FP32_BYTES + self._residual_bytes

    def _inputs_of_trained_layers(self) -> float:
        """For each token of a block. A frozen layer does not save its input."""
        shape = self.shape
        compiled = self.params.compile
        if lora := self._lora:
            per_input = self.compute_bytes
            if lora.lora_dropout:  # its mask is of bytes, but of floats in the CPU's eager kernel
                per_input += 1 if self.on_gpu or compiled else _FP32_BYTES
            return per_input * sum(inputs for inputs, _ in self._adapted_layers(lora))
        if self.has_fp8 and compiled:
            return shape.hidden  # one is kept in FP8; the others are recomputed with their casts
        # Uncompiled, autocast makes a copy for each of the five layers that read a norm's output.
        has_copies = self._residual_bytes != self.compute_bytes and not compiled
        norm_outputs = 5 if has_copies else 2
        return self.compute_bytes * (norm_outputs * shape.hidden + shape.mlp / self._tp)

    def _block_workspace(self) -> float:
        """The gradients of the MLP's activations, which are the widest."""
        count = 2 if self.params.compile else 3
        return count * self._tokens * self.compute_bytes * self.shape.mlp / self._tp

    # The job's settings

    @property
    def _lora(self) -> FinetuneParams | None:
        """The parameters of a job that trains only adapters; None if it trains every weight."""
        if isinstance(self.params, FinetuneParams) and self.params.adapter != "none":
            return self.params
        return None

    @property
    def _tp(self) -> int:
        return self.params.tensor_parallel

    @property
    def _tokens(self) -> int:
        """In one micro-batch."""
        return self.params.batch_size * self.params.seq_len

    @property
    def _is_sharded(self) -> bool:
        strategy = self.params.strategy
        return strategy == "fsdp2" or (strategy == "fsdp" and self.scale > 1)

    @property
    def _has_ddp_buckets(self) -> bool:
        return self.params.strategy == "ddp" and self.scale > 1

    @property
    def _trained_shards(self) -> int:
        """Over how many ranks a trained weight is split. FSDP1 leaves adapters unsharded."""
        if not self._is_sharded or (self._lora and self.params.strategy == "fsdp"):
            return self._tp
        return self.scale

    @property
    def _master_bytes(self) -> int:
        """The size of a trained weight, and of each of its moments."""
        return _FP32_BYTES if self.params.master_weights else self.compute_bytes

    @property
    def _base_weight_bytes(self) -> float:
        """The size of a weight of a block's matrices, as the forward pass reads it."""
        if self._lora and self._lora.adapter == "qlora":
            return _NF4_BYTES
        return self.compute_bytes

    @property
    def _residual_bytes(self) -> int:
        """The size of an element of the residual stream.

        Under autocast, a trained embedding in fp32 leaves the stream in fp32.
        """
        if self._is_sharded or self._lora:
            return self.compute_bytes
        return self._master_bytes
