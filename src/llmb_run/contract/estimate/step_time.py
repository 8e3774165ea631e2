"""A rough model of a training step's time. It ranks layouts, and `estimate` predicts with it.

benchmarks/layout_model.py compares it with published runs.
"""

from dataclasses import dataclass

from llmb_run.contract.model.layout import Layout
from llmb_run.contract.model.shape import Shape

# The share of the peak that large matmuls reach, and the number of rows at which a matmul reaches
# half of that.
_EFFICIENCY = 0.65
_HALF_SPEED_ROWS = 256
# The latency that each rank of a ring adds to a collective.
_LATENCY_S = 3e-6
# The share of their time that overlapped transfers still cost, as they take cores from matmuls.
_OVERLAP_COST = 0.2
_GRADIENT_BYTES = 4
# The FLOPs that a device can do in the time it moves one byte of its memory, as on an H100.
_FLOPS_PER_BYTE = 400
# A cast to FP8 reads a tensor for its maximum, reads it again, and writes it in two layouts.
_CAST_BYTES = 6
# The kernels of one forward pass through a compiled block, and the host's time for each.
_DENSE_LAUNCHES, _FP8_LAUNCHES, _EXPERT_LAUNCHES = 17, 25, 32
_LAUNCH_S = 60e-6
# A host that needs more than this share of the device's time makes the device wait now and then.
_HOST_SHARE = 0.5


@dataclass(frozen=True)
class Machine:
    """The cluster's figures that the model uses. Rates are per device, in one direction."""

    # The peak rate in the dtype of attention and the head.
    flops_per_s: float
    # The number of devices in an NVLink domain, or 1 without NVLink.
    domain: int
    nvlink_bytes_per_s: float
    network_bytes_per_s: float
    # The peak rate of the blocks' linear layers. None unless they run in FP8.
    fp8_flops_per_s: float | None = None

    def memory_s(self, size: float) -> float:
        """Return the time to read or write `size` bytes of device memory."""
        return size * _FLOPS_PER_BYTE / self.flops_per_s

    def ring_s(self, size: float, ranks: int, stride: int) -> float:
        """Return the time to all-gather or reduce-scatter `size` bytes, ranks `stride` apart."""
        near = self._in_one_domain(ranks, stride)
        rate = self.nvlink_bytes_per_s
        if near < ranks:  # each rank in a domain adds its network port
            rate = min(rate, near * self.network_bytes_per_s)
        return size * (ranks - 1) / ranks / rate + (ranks - 1) * _LATENCY_S

    def all_to_all_s(self, size: float, ranks: int, stride: int) -> float:
        """Return the time of an all-to-all in which each rank sends `size` bytes in total."""
        near = self._in_one_domain(ranks, stride)
        over_nvlink = size * (near - 1) / ranks / self.nvlink_bytes_per_s
        over_network = size * (ranks - near) / ranks / self.network_bytes_per_s
        return max(over_nvlink, over_network) + (ranks - 1) * _LATENCY_S

    def _in_one_domain(self, ranks: int, stride: int) -> int:
        return min(ranks, max(self.domain // stride, 1))


@dataclass(frozen=True)
class Schedule:
    """How a step's work is arranged on a layout."""

    layout: Layout
    batch_size: int
    grad_accum: int
    recompute_layers: int
    # Whether FSDP gathers the weights, and reduces the gradients, only once a step.
    keeps_weights: bool
    keeps_gradients: bool


@dataclass(frozen=True)
class StepTime:
    """The parts of a step's time, in seconds."""

    compute: float
    # Transfers that do not overlap with compute.
    traffic: float
    bubble: float
    # Time that the device waits for the host to launch kernels.
    host: float

    @property
    def total(self) -> float:
        return self.compute + self.traffic + self.bubble + self.host


@dataclass(frozen=True)
class StepModel:
    """Estimates the step time of one model and sequence length on one machine."""

    shape: Shape
    seq_len: int
    # The size of an element of the weights and activations that are transferred.
    element_bytes: int
    machine: Machine
    # False with adapters. The model's own weights then get no gradients.
    trains_weights: bool = True

    def time(self, schedule: Schedule) -> StepTime:
        """Return the time of a step. A pipeline runs at the speed of its busiest rank."""
        layout = schedule.layout
        shape = self.shape
        tokens = schedule.batch_size * self.seq_len / layout.cp
        block_s = self._block_s(layout, tokens)
        head_flops = tokens * 2 * shape.vocabulary * shape.hidden / layout.tp
        head_s = _matmul_s(head_flops, tokens, self.machine.flops_per_s)

        # A backward pass costs two forward passes, less one matmul for each frozen weight.
        head_passes = 3 if self.trains_weights else 2
        saved_s = 0 if self.trains_weights else self._linears_s(layout, tokens)

        loads = []
        for rank in layout.fullest_pipeline_ranks(shape.layers):
            blocks, again = layout.blocks_of(rank, shape.layers, schedule.recompute_layers)
            heads = 1 if rank == layout.pp - 1 else 0
            blocks_s = (3 * blocks + again) * block_s - blocks * saved_s
            loads.append((blocks_s + head_passes * heads * head_s, blocks, again))
        compute, blocks, again = max(loads)

        exposed = (2 * blocks + again) * self._in_a_block_s(layout, tokens)
        if layout.pp > 1:
            boundary = tokens * shape.hidden * self.element_bytes / layout.tp
            exposed += 2 * layout.stages_per_rank * boundary / self.machine.network_bytes_per_s
        each_pass, each_step = self._sharding_s(schedule, blocks)
        exposed += self._copying_s(schedule, blocks)
        exposed += max(_OVERLAP_COST * each_pass, each_pass - compute - exposed)
        launching = (3 * blocks + again) * self._launches() * _LAUNCH_S
        host = max(launching - _HOST_SHARE * (compute + exposed), 0)
        passes = schedule.grad_accum
        idle_passes = (layout.pp - 1) / layout.stages_per_rank
        return StepTime(
            compute=passes * compute,
            traffic=passes * exposed + each_step,
            bubble=idle_passes * (compute + exposed + host),
            host=passes * host,
        )

    def _block_s(self, layout: Layout, tokens: float) -> float:
        """The time of one forward pass through a block: its matmuls and other kernels."""
        shape = self.shape
        machine = self.machine
        own_tokens = tokens / layout.tp
        # A causal mask saves half of attention's FLOPs.
        attention = 2 * shape.query_width * self.seq_len
        seconds = _matmul_s(own_tokens * attention, tokens, machine.flops_per_s)
        seconds += self._linears_s(layout, tokens)

        # The elements of a token that the norms, sums, RoPE and the activation read and write.
        elements = 10 * shape.hidden + 2 * shape.query_width
        if shape.experts:  # each of its rows is also written out, and read back to be mixed
            elements += shape.active_experts * (2 * shape.hidden + 3 * shape.mlp)
        else:
            elements += 3 * shape.mlp
        size = elements * self.element_bytes
        if machine.fp8_flops_per_s:
            size += _CAST_BYTES * (3 * shape.hidden + 2 * shape.mlp)
        return seconds + machine.memory_s(own_tokens * size)

    def _linears_s(self, layout: Layout, tokens: float) -> float:
        """The time of a block's matmuls with its weights, in one forward pass."""
        flops = tokens / layout.tp * (2 * self.shape.block_matrices - self._expert_flops())
        rate = self.machine.fp8_flops_per_s or self.machine.flops_per_s
        return _matmul_s(flops, tokens, rate) + self._experts_s(layout, tokens)

    def _expert_flops(self) -> float:
        """The experts' FLOPs for each token in a forward pass."""
        shape = self.shape
        return 2 * shape.expert_parameters * shape.active_experts / (shape.experts or 1)

    def _experts_s(self, layout: Layout, tokens: float) -> float:
        shape = self.shape
        if not shape.experts:
            return 0
        own_tokens = tokens / layout.tp
        halves = 2 if layout.ep > 1 else 1
        rows = own_tokens * shape.active_experts / shape.experts * layout.ep / halves
        return _matmul_s(own_tokens * self._expert_flops(), rows, self.machine.flops_per_s)

    def _launches(self) -> int:
        if self.shape.experts:
            return _EXPERT_LAUNCHES
        return _FP8_LAUNCHES if self.machine.fp8_flops_per_s else _DENSE_LAUNCHES

    def _in_a_block_s(self, layout: Layout, tokens: float) -> float:
        """The time of tp, cp and ep transfers that is not overlapped, in one pass of a block."""
        shape = self.shape
        machine = self.machine
        per_feature = tokens * self.element_bytes
        # Attention, and a dense MLP, each gather the sequence and scatter it again.
        collectives = 2 if shape.experts else 4
        seconds = collectives * machine.ring_s(per_feature * shape.hidden, layout.tp, 1)
        kv_width = max(shape.kv_width, layout.tp * layout.cp * shape.head_size)
        heads = per_feature * 2 * (shape.query_width + kv_width) / layout.tp
        seconds += machine.all_to_all_s(heads, layout.cp, layout.tp)
        routed = per_feature * shape.active_experts * shape.hidden / layout.tp
        both_ways = 2 * machine.all_to_all_s(routed, layout.ep, 1)
        # Sending the first half and returning the second cannot overlap with matmuls.
        overlapped = min(both_ways / 2, self._experts_s(layout, tokens))
        return seconds + both_ways - (1 - _OVERLAP_COST) * overlapped

    def _copying_s(self, schedule: Schedule, blocks: int) -> float:
        """The time of FSDP's weight and gradient copies and of FP8 casts, in one micro-batch."""
        layout = schedule.layout
        weights = blocks * self.shape.block_share(layout.tp, layout.ep)
        # A gradient is read, and written or added in fp32. Each gather reads and writes a weight.
        moved: float = 0
        if self.trains_weights:
            moved += self.element_bytes + _GRADIENT_BYTES * (2 if schedule.keeps_gradients else 1)
        if not schedule.keeps_weights:
            moved += 4 * self.element_bytes
        if self.machine.fp8_flops_per_s:  # weights that are kept are cast only once a step
            moved += _CAST_BYTES * (1 / schedule.grad_accum if schedule.keeps_weights else 2)
        return self.machine.memory_s(weights * moved)

    def _sharding_s(self, schedule: Schedule, blocks: int) -> tuple[float, float]:
        """The time of FSDP's transfers per micro-batch, which compute can hide, and per step."""
        layout = schedule.layout
        shape = self.shape
        ring_s = self.machine.ring_s
        experts = shape.expert_parameters / layout.ep
        others = (shape.block_parameters - shape.expert_parameters) / layout.tp

        def of_all_blocks(element_bytes: int) -> float:
            seconds = ring_s(element_bytes * others, layout.shard_ranks // layout.tp, layout.tp)
            if experts:
                ranks = layout.shard_ranks // layout.ep
                seconds += ring_s(element_bytes * experts, ranks, layout.ep)
            return blocks * seconds

        gather = of_all_blocks(self.element_bytes)
        reduce = of_all_blocks(_GRADIENT_BYTES)
        shard = _GRADIENT_BYTES * shape.block_parameters / layout.shard_ranks
        between_replicas = 2 * blocks * ring_s(shard, layout.dp_replicate, layout.shard_ranks)
        if not self.trains_weights:  # the adapters' gradients are too small to count
            reduce = between_replicas = 0
        if schedule.keeps_gradients:
            each_pass, each_step = 0.0, gather + reduce
        elif schedule.keeps_weights:
            each_pass, each_step = reduce, gather
        else:
            each_pass, each_step = 2 * gather + reduce, 0.0
        return each_pass, each_step + between_replicas


def _matmul_s(flops: float, rows: float, flops_per_s: float) -> float:
    return flops / (flops_per_s * _EFFICIENCY * rows / (rows + _HALF_SPEED_ROWS))
