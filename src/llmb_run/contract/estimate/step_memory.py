"""One rank's memory in a training step: weights, optimizer state, gradients and activations."""

import math
from dataclasses import dataclass
from functools import cached_property

from llmb_run.contract.model.layout import Layout
from llmb_run.contract.model.shape import Shape
from llmb_run.contract.params.finetune import FinetuneParams
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.contract.params.training import LOGITS_PER_CHUNK, TrainParams

FP32_BYTES = 4
HALF_BYTES = 2
_NF4_BYTES = 0.516  # four bits, and the twice-quantised scales
MOMENTS = 2  # AdamW's, for each trained weight
_GB = 1e9


@dataclass(frozen=True)
class Memory:
    """A device's memory at the peak of a step, in GB."""

    weights: float
    optimizer: float
    gradients: float
    activations: float
    # Logits, and temporary gradients inside a block or being sent to other ranks.
    workspace: float
    # What a GPU holds outside torch's allocator.
    runtime: float = 0.0

    @property
    def total(self) -> float:
        return sum(vars(self).values())


@dataclass(frozen=True)
class StepMemory:
    """Computes one rank's memory in a step, in bytes, if every sequence is seq_len long."""

    shape: Shape
    params: TrainParams
    layout: Layout
    pipeline_rank: int
    # The size of one element in the compute dtype.
    compute_bytes: int
    has_fp8: bool
    on_gpu: bool

    def peak(self) -> Memory:
        """Return the memory that is always in use, plus the highest of the temporary peaks."""
        block = self._block_activations()
        activations = self._activations_in_flight(block)
        gradients = self._gradients()
        accumulates = self.params.grad_accum > 1
        earlier_gradients = gradients if accumulates else 0
        head_gradient = self._head_gradient()
        block_backward = head_gradient + self._block_in_transit() + self._block_workspace()
        # If the last block is recomputed, its activations must be recreated first.
        remade = block if self._recomputed_blocks == self._blocks else 0

        # Each moment's gradients, activations and workspace.
        moments = [
            (earlier_gradients, activations, head_gradient + self._logits()),
            (earlier_gradients, activations + remade, block_backward),
            (gradients, block, block_backward),
            (gradients, 0, self._outer_in_transit()),
        ]
        if self._has_ddp_buckets and accumulates:
            # After the first step DDP rebuilds its buckets, while the gradients hold the old ones.
            moments.append((0, 0, self._master_bytes * self._trained_count))
        gradients, activations, workspace = max(moments, key=sum)
        if self._has_ddp_buckets:
            gradients = self._master_bytes * self._trained_count
        return Memory(
            weights=self._weights() / _GB,
            optimizer=MOMENTS * self._master_bytes * self._held_count / _GB,
            gradients=gradients / _GB,
            activations=activations / _GB,
            workspace=workspace / _GB,
        )

    def idle_at(self, peak: Memory) -> float:
        """Return the GB that CUDA's allocator keeps unused for FSDP's streams at the peak.

        Each stream has a pool of its own, so these bytes cannot hold activations.
        """
        if not (self.on_gpu and self._is_sharded and self.layout.shard_ranks > 1):
            return 0
        gathering = self.compute_bytes * self._outer_count + self._gathered_block()
        reduced = self._held_count
        if self.layout.ep == self.layout.shard_ranks:  # no other rank has these experts
            reduced -= self._blocks * self.shape.expert_parameters / self.layout.ep
        in_use = 0 if self.params.keep_unsharded else peak.gradients * _GB
        return (gathering + max(self._master_bytes * reduced - in_use, 0)) / _GB

    # Weights and gradients

    def _weights(self) -> float:
        """The trained weights, the frozen ones, and unsharded copies in the compute dtype."""
        trained = self._master_bytes * self._held_count
        frozen = self._frozen_weights()
        copies = self.compute_bytes * self._trained_count
        if self.has_fp8 and self.params.keeps_weights:
            # The blocks' matrices in FP8, by rows and by columns.
            trained += 2 * (self._trained_count - (0 if self._lora else self._outer_count))
        if not self._is_sharded:
            is_cast = self._master_bytes != self.compute_bytes
            return trained + frozen + (copies if is_cast else 0)  # autocast keeps its copies
        if self.params.keeps_weights:
            gathered = copies + frozen
        else:
            gathered = self.compute_bytes * self._outer_count + self._gathered_block()
        return trained + frozen / self.layout.shard_ranks + gathered

    def _gradients(self) -> float:
        if self._has_ddp_buckets:
            return 0  # they are views of the buckets
        if self._is_sharded and self.params.keep_unsharded:
            # The sharded gradients appear only as the unsharded ones are freed.
            element = self._master_bytes if self.params.grad_accum > 1 else self.compute_bytes
            return element * self._trained_count
        return self._master_bytes * self._held_count

    def _head_gradient(self) -> float:
        if self._lora or not self._has_head:
            return 0
        return self.compute_bytes * self.shape.vocabulary * self.shape.hidden / self._tp

    def _gathered_block(self) -> float:
        """One block's weights, as FSDP gathers them."""
        return self._base_weight_bytes * self._block_count

    def _block_in_transit(self) -> float:
        """FSDP prefetches the next block while this one's gradient is cast and reduce-scattered."""
        if not self._is_sharded or self.params.keep_unsharded:
            return 0
        prefetched = 0 if self.params.keeps_weights else self._gathered_block()
        if self._lora:
            return prefetched
        return prefetched + self._gradient_in_transit(self._block_count)

    def _outer_in_transit(self) -> float:
        """The gradients of the embedding and the head, which FSDP reduces last."""
        if not self._is_sharded or self._lora:
            return 0
        return self._gradient_in_transit(self._outer_count)

    def _gradient_in_transit(self, count: float) -> float:
        """An unsharded gradient, and its copy in the dtype in which it is reduced."""
        return (self.compute_bytes + self._master_bytes) * count

    @cached_property
    def _block_count(self) -> float:
        return self.shape.block_share(self._tp, self.layout.ep)

    @cached_property
    def _outer_count(self) -> float:
        """The weights of the embedding and the head that this rank computes with."""
        return self.shape.outer_parameters(self.pipeline_rank == 0, self._has_head) / self._tp

    @cached_property
    def _trained_count(self) -> float:
        """The trained weights that this rank computes with."""
        if lora := self._lora:
            return adapter_count(self.shape, lora)
        return self._blocks * self._block_count + self._outer_count

    @cached_property
    def _held_count(self) -> float:
        """The trained weights that this rank updates. FSDP1 leaves adapters unsharded."""
        if not self._is_sharded or (self._lora and self.params.strategy == "fsdp"):
            return self._trained_count
        if self._lora:
            return self._trained_count / self.layout.shard_ranks
        whole = self._blocks * self.shape.block_parameters + self._outer_count * self._tp
        return whole / self.layout.shard_ranks

    def _frozen_weights(self) -> float:
        if not self._lora:
            return 0
        in_matrices = self.shape.layers * self.shape.block_matrices
        others = self.shape.parameters - in_matrices
        return in_matrices * self._base_weight_bytes + others * self.compute_bytes

    # Activations

    def _activations_in_flight(self, block: float) -> float:
        """What the blocks have saved, for all micro-batches that await their backward pass."""
        recomputed = self._recomputed_blocks
        saved = (self._blocks - recomputed) * block + recomputed * self._block_input()
        passes = self.layout.passes_in_flight(self.pipeline_rank, self.params.grad_accum)
        # The interleaved schedule holds each gradient that a stage has sent until the step ends.
        senders = (2 if self.pipeline_rank else 1) if self.layout.interleaved else 0
        sent = senders * self.params.grad_accum * self._block_input()
        return passes * saved / self.layout.stages_per_rank + sent

    def _logits(self) -> float:
        if not self._has_head:
            return 0
        count = self._tokens * self.shape.vocabulary / self._tp
        is_padded = isinstance(self.params, FinetuneParams) and self.params.batching == "padded"
        if self.params.plain_collectives or is_padded:
            # Not chunked: the logits, their log-softmax and their gradient.
            return 3 * FP32_BYTES * count
        per_logit = 2 * self.compute_bytes  # the logit and its gradient
        if not self.params.compile:
            per_logit += FP32_BYTES  # its log-softmax
        return per_logit * min(count, LOGITS_PER_CHUNK)

    def _block_input(self) -> float:
        """The size of a block's input, which is all that a recomputed block saves."""
        return self._tokens * self.shape.hidden * self._residual_bytes / self._tp

    def _block_activations(self) -> float:
        """What one block saves for its backward pass."""
        shape = self.shape
        if shape.experts:
            mlp = self._saved_by_experts()
        elif shape.is_gpt:
            mlp = shape.mlp  # GELU's input
        elif self.params.compile:
            mlp = 2 * shape.mlp  # gate and up; compiled code recomputes the activation
        else:
            mlp = 3 * shape.mlp  # gate, its activation, and up
        norms = 2 * self._saved_by_norm() * shape.hidden
        if shape.qk_norm:
            norms += self._saved_by_norm() * (shape.query_width + shape.kv_width)
        split_by_tp = norms + self.compute_bytes * (self._saved_by_attention() + mlp)
        return self._tokens * (split_by_tp / self._tp + self._inputs_of_trained_layers())

    def _saved_by_attention(self) -> int:
        """The elements that attention saves for each token: query, output, key and value."""
        shape = self.shape
        if self.layout.cp == 1:
            return 2 * shape.query_width + 2 * shape.kv_width
        # Every rank needs a key-value head, and the output is kept as it was before the exchange.
        kv_heads = math.lcm(shape.kv_heads, self._tp * self.layout.cp)
        return 3 * shape.query_width + 2 * kv_heads * shape.head_size

    def _saved_by_experts(self) -> int:
        """The elements saved for each token: the router's input and active experts' tensors."""
        shape = self.shape
        # Each active expert saves its input, output, gate and up.
        return shape.hidden + shape.active_experts * 2 * (shape.hidden + shape.mlp)

    def _saved_by_norm(self) -> int:
        """The bytes saved for each input element. A fused or compiled norm saves only its input."""
        is_our_decoder = isinstance(self.params, PretrainParams)
        if self.shape.is_gpt or self.params.compile or (is_our_decoder and self.on_gpu):
            return self._residual_bytes
        if is_our_decoder:
            return 2 * FP32_BYTES
        if self._lora:
            return FP32_BYTES
        return FP32_BYTES + self._residual_bytes

    def _inputs_of_trained_layers(self) -> float:
        """The bytes of layer inputs that a block saves for each token. Frozen layers save none."""
        shape = self.shape
        compiled = self.params.compile
        if lora := self._lora:
            per_input = self.compute_bytes
            if lora.lora_dropout:  # the mask is bytes, but floats in the CPU's eager kernel
                per_input += 1 if self.on_gpu or compiled else FP32_BYTES
            return per_input * sum(inputs for inputs, _ in _adapted_layers(shape, lora))
        if shape.experts:
            return self.compute_bytes * shape.hidden  # attention's; the experts' are counted above
        if self.has_fp8 and compiled:
            # One is kept in FP8, or both that tp gathers. The others are recomputed and cast again.
            return shape.hidden * (2 if self._tp > 1 else 1)
        # Uncompiled, autocast makes a copy for each of the five layers that read a norm's output.
        has_copies = self._residual_bytes != self.compute_bytes and not compiled
        norm_outputs = 5 if has_copies else 2
        return self.compute_bytes * (norm_outputs * shape.hidden + shape.mlp / self._tp)

    def _block_workspace(self) -> float:
        """The gradients of the MLP's activations, which are the widest."""
        shape = self.shape
        width = (2 if self.params.compile else 3) * shape.mlp
        if shape.experts:
            width = shape.active_experts * max(width, 2 * shape.hidden)
        # A whole sequence's input and gradient, each as it is gathered and in two FP8 layouts.
        gathered = (
            2 * (self.compute_bytes + 2) * shape.hidden if self.has_fp8 and self._tp > 1 else 0
        )
        return self._tokens * (self.compute_bytes * width / self._tp + gathered)

    # The job's settings

    @property
    def _lora(self) -> FinetuneParams | None:
        """The parameters of a job that trains only adapters; None if it trains every weight."""
        if isinstance(self.params, FinetuneParams) and self.params.adapter != "none":
            return self.params
        return None

    @property
    def _tp(self) -> int:
        return self.layout.tp

    @cached_property
    def _blocks(self) -> int:
        return self.layout.blocks_of(self.pipeline_rank, self.shape.layers, recomputed=0)[0]

    @cached_property
    def _recomputed_blocks(self) -> int:
        layers = self.shape.layers
        return self.layout.blocks_of(self.pipeline_rank, layers, self.params.recomputed(layers))[1]

    @property
    def _has_head(self) -> bool:
        return self.pipeline_rank == self.layout.pp - 1

    @property
    def _tokens(self) -> int:
        """The tokens in this rank's part of one micro-batch, after tp has gathered them."""
        return self.params.batch_size * self.params.seq_len // self.layout.cp

    @property
    def _is_sharded(self) -> bool:
        strategy = self.params.strategy
        return strategy == "fsdp2" or (strategy == "fsdp" and self.layout.size > 1)

    @property
    def _has_ddp_buckets(self) -> bool:
        return self.params.strategy == "ddp" and self.layout.size > 1

    @property
    def _master_bytes(self) -> int:
        """The size of a trained weight, and of each of its moments."""
        return FP32_BYTES if self.params.master_weights else self.compute_bytes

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


def adapter_count(shape: Shape, lora: FinetuneParams) -> int:
    """Return the number of weights in all of a model's adapters."""
    features = sum(inputs + outputs for inputs, outputs in _adapted_layers(shape, lora))
    return shape.layers * lora.lora_r * features


def _adapted_layers(shape: Shape, lora: FinetuneParams) -> list[tuple[int, int]]:
    """The input and output features of each layer of a block that has an adapter."""
    hidden = shape.hidden
    features = {
        "q_proj": (hidden, shape.query_width),
        "k_proj": (hidden, shape.kv_width),
        "v_proj": (hidden, shape.kv_width),
        "o_proj": (shape.query_width, hidden),
        "gate_proj": (hidden, shape.mlp),
        "up_proj": (hidden, shape.mlp),
        "down_proj": (shape.mlp, hidden),
    }
    names = lora.lora_target_modules.replace(",", " ").split()
    if names == ["all-linear"]:
        return list(features.values())
    return [features.get(name, (hidden, hidden)) for name in names]
