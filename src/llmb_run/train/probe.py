"""Finding slow ranks, by a matmul probe and by timing each rank's compute in real steps.

In real steps, only the blocks' forward passes are timed. They run between FSDP's waits for weights,
so a rank is not charged for waiting on another. For the same reason, a block with experts is timed
only up to the experts, and nothing is timed under context parallelism, where attention waits.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from llmb_run.contract.files import Json
from llmb_run.contract.hardware import CPU
from llmb_run.contract.params.ranks import RankParams
from llmb_run.contract.records.spec import JobSpec
from llmb_run.topology.ranks import ComputeTimes, RankLimits
from llmb_run.train.device import end_graph, synchronize
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.session import Session
from llmb_run.train.world import World

# Ranks exchange their times only once per this many steps, so that steps do not wait for it.
_WINDOW_STEPS = 100
_WINDOW_S = 0.2
_CONFIRMING_WINDOW_S = 0.5
_SHARE_OF_RUN = 0.004
# Four such matmuls keep a B200 busy for 3 ms. With smaller ones, the host's wait after them would
# be a large share of the time, and a busy core would read as a slow GPU.
_ACCELERATOR_SIZE = 8192
# The host generates only a tile of this size, since generating random numbers is slow.
_TILE = 2048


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


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int, seconds: float) -> float:
    """Measure FLOP/s over a fixed time, so that a stalled or throttled rank scores lower."""
    # Random values, since constants make a GPU draw less power and throttle less.
    tile = min(size, _TILE)
    matrix = torch.randn(tile, tile, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    repeats = math.ceil(size / tile)
    matrix = matrix.repeat(repeats, repeats)[:size, :size].contiguous()
    product = torch.empty_like(matrix)
    # Warm up twice, since XLA compiles one graph with the inputs in it and one without.
    for _ in range(2):
        torch.mm(matrix, matrix, out=product)
        end_graph(device)
    synchronize(device)
    count = 0
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for _ in range(4):
            torch.mm(matrix, matrix, out=product)
            end_graph(device)
        synchronize(device)
        count += 4
    return 2 * size**3 * count / elapsed


def relative(rates: list[float], limits: RankLimits | None = None) -> list[float]:
    """Return each rate as a share of the healthy ranks'. The default limits are those for GPUs."""
    typical = (limits or RankLimits(on_cpu=False)).typical(rates)
    return [rate / typical for rate in rates]


def rank_limits(spec: JobSpec) -> RankLimits:
    """Return the limits for how far a rank of this job may fall behind the others."""
    return RankLimits(spec.gpu_type == CPU, RankParams.of(spec.params).slow_tolerance)


class Probe:
    """Measures the ranks' speeds between steps, in a small share of the run's time."""

    def __init__(self, session: Session, parallel: ParallelModel) -> None:
        self._session = session
        self._world = session.world
        self._limits = rank_limits(session.spec)
        self.compute = ComputeTimer(session.world, parallel, self._limits)
        self._speed_sums = [0.0] * self._world.size
        self._rounds = 0
        self._slow: dict[int, float] = {}
        self._steps_to_wait: int | None = None

    def after_step(self, step_s: float, force: bool, must_stop: Callable[[], bool]) -> None:
        """Measure the ranks if due or forced. Every rank must call this after the same steps.

        Confirming a slow rank takes seconds, which a preempted job needs for its checkpoint. So
        confirmation ends as soon as `must_stop` is true on any rank.
        """

        def confirming_round() -> list[float] | None:
            is_stopping = any(self._world.all_gather_scalar(must_stop()))
            return None if is_stopping else self._round(_CONFIRMING_WINDOW_S)

        if self._steps_to_wait is not None:
            self._steps_to_wait -= 1
        if self._world.size == 1 or not (force or self._steps_to_wait == 0):
            return
        self._session.expect_setup("measuring the ranks' speeds")
        began = time.perf_counter()
        suspects = self._limits.slow_among(self._round(_WINDOW_S)) - self._slow.keys()
        self._slow |= self._limits.confirm(suspects, confirming_round)
        cost = time.perf_counter() - began
        self._steps_to_wait = self._world.broadcast(int(cost / _SHARE_OF_RUN / step_s) + 1)

    def verdict(self) -> Json:
        """Return the slow ranks and each rank's figures, as fields of rank 0's end event.

        Every rank must call it.
        """
        compute_s, slow_in_steps = self.compute.finish()
        self._slow = {rank: speed for rank, (speed, _) in slow_in_steps.items()} | self._slow
        return {
            "slow_ranks": sorted(self._slow),
            "rank_speeds": [self._speed(rank) for rank in range(self._world.size)],
            "rank_compute_s": compute_s,
            "slow_when": {str(rank): when for rank, (_, when) in slow_in_steps.items()},
        }

    def _speed(self, rank: int) -> float | None:
        if self._rounds == 0:
            return None
        mean = self._speed_sums[rank] / self._rounds
        return round(self._slow.get(rank, mean), 3)

    def _round(self, seconds: float) -> list[float]:
        """Measure all ranks once, and return their relative speeds."""
        device = self._world.device
        if self._session.spec.gpu_type == CPU:
            dtype = torch.float32
            size = 256
        else:
            dtype = torch.float16 if device.type == "cuda" else torch.bfloat16
            size = _ACCELERATOR_SIZE
        self._world.barrier()
        rates = self._world.all_gather_scalar(matmul_rate(device, dtype, size, seconds))
        speeds = relative(rates, self._limits)
        self._speed_sums = [
            total + speed for total, speed in zip(self._speed_sums, speeds, strict=True)
        ]
        self._rounds += 1
        return speeds
