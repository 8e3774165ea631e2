"""Times each rank's compute in real steps, to find slowness that the matmul probe misses.

Only the blocks' forward passes are timed. They run between FSDP's waits for weights, so a rank is
not charged for waiting on another. For the same reason, a block with experts is timed only up to
the experts, and nothing is timed under context parallelism, where attention waits for others.
"""

import time
from typing import Any

import torch
from torch import nn

from llmb_run.topology.ranks import ComputeTimes, RankLimits
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.world import World

# Ranks exchange their times only once per this many steps, so that steps do not wait for it.
_WINDOW_STEPS = 100


class ComputeTimer:
    """Times the blocks with device events, and has rank 0 compare the ranks."""

    def __init__(self, world: World, parallel: ParallelModel, limits: RankLimits) -> None:
        self._world = world
        self._times = ComputeTimes(world.size, limits)
        # Each block's start and end in turn: events on a GPU, and otherwise times.
        self._marks: list[Any] = []
        self._elements = 0
        # For each step: this rank's compute time and work per block (pipeline ranks have different
        # numbers of blocks), and the step time.
        self._window: list[tuple[float, float, float]] = []
        self._total_s = 0.0
        self._steps = 0
        # XLA only records a graph in the forward pass, and Neuron has no such events.
        has_clock = world.device.type in ("cpu", "cuda")
        self._blocks = 0
        if world.size == 1 or not has_clock or parallel.layout.cp > 1:
            return
        self._blocks = len(parallel.blocks)
        for block in parallel.blocks:
            block.register_forward_pre_hook(self._before_block)
            if not parallel.mixtures:
                block.register_forward_hook(self._after_block, prepend=True)
        for mixture in parallel.mixtures:
            mixture.register_forward_pre_hook(self._before_experts)

    def end_step(self, step_s: float, is_timed: bool) -> None:
        """Record a step. Call this on every rank once the device is idle."""
        spans = zip(self._marks[::2], self._marks[1::2], strict=False)
        if is_timed and self._blocks:
            if self._world.device.type == "cuda":
                seconds = sum(start.elapsed_time(end) for start, end in spans) / 1000
            else:
                seconds = sum(end - start for start, end in spans)
            self._window.append((seconds / self._blocks, self._elements / self._blocks, step_s))
            self._total_s += seconds
            self._steps += 1
        self._marks = []
        self._elements = 0
        if len(self._window) == _WINDOW_STEPS:
            self._exchange()

    def finish(self) -> tuple[list[float] | None, dict[int, tuple[float, str]]]:
        """Return each rank's mean seconds per step and, on rank 0, the slow ranks. Collective."""
        if not self._steps:
            return None, {}
        self._exchange()
        means = self._world.all_gather_scalar(self._total_s / self._steps)
        return [float(f"{mean:.4g}") for mean in means], self._times.slow_ranks()

    def _exchange(self) -> None:
        by_rank = self._world.gather(self._window)
        self._window = []
        for step_by_rank in zip(*by_rank, strict=True):
            seconds, elements, step_times = zip(*step_by_rank, strict=True)
            if len(set(elements)) == 1:  # compare only steps with equal work on all ranks
                self._times.add_step(seconds, step_times[0])

    def _before_block(self, block: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled():  # not in an evaluation
            self._mark()

    def _after_block(self, block: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            self._mark()
            self._elements += (output[0] if isinstance(output, tuple) else output).numel()

    def _before_experts(self, mixture: nn.Module, inputs: Any) -> None:
        if len(self._marks) % 2:  # not when the backward pass recomputes the block
            self._mark()
            self._elements += inputs[0].numel()

    def _mark(self) -> None:
        if self._world.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append(event)
        else:
            self._marks.append(time.perf_counter())
