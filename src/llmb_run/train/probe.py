"""Finding slow ranks.

Collectives make all ranks finish a step together, so step times cannot tell them apart. Between
steps, all ranks therefore multiply matrices for the same short time, each independently.
"""

import statistics
import time

import torch

from llmb_run.contract.files import Json
from llmb_run.contract.hardware import CPU
from llmb_run.train.device import end_graph, synchronize
from llmb_run.train.session import Session

SLOW_BELOW = 0.75
_WINDOW_S = 0.2
_CONFIRMATIONS = 3
_CONFIRMING_WINDOW_S = 0.5
_SHARE_OF_RUN = 0.004


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int, seconds: float) -> float:
    """Measure FLOP/s over a fixed time, in which a paused or throttled rank gets less done."""
    # Random, since a GPU draws less power, and so throttles less, on constants.
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    product = torch.empty_like(matrix)
    # Twice, as timed, since XLA compiles one graph with the inputs in it and one without.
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


def relative(rates: list[float]) -> list[float]:
    """Each rate as a share of the median."""
    # The high median, so that of two ranks the faster is the reference.
    median = statistics.median_high(rates)
    return [rate / median for rate in rates]


class Probe:
    """Measures the ranks' speeds between steps, in a small share of the run's time."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._world = session.world
        self._speed_sums = [0.0] * self._world.size
        self._rounds = 0
        self._slow: dict[int, float] = {}
        self._steps_to_wait: int | None = None

    def after_step(self, step_s: float, force: bool) -> None:
        """Measure if that is due or forced. Every rank must call this after the same steps."""
        if self._steps_to_wait is not None:
            self._steps_to_wait -= 1
        if self._world.size == 1 or not (force or self._steps_to_wait == 0):
            return
        self._session.expect_setup("measuring the ranks' speeds")
        began = time.perf_counter()
        rounds = [self._round(_WINDOW_S)]
        suspects = {rank for rank, speed in enumerate(rounds[0]) if speed < SLOW_BELOW}
        suspects -= self._slow.keys()
        # Noise passes; a slow device stays slow.
        while suspects and len(rounds) <= _CONFIRMATIONS:
            rounds.append(self._round(_CONFIRMING_WINDOW_S))
            suspects = {rank for rank in suspects if rounds[-1][rank] < SLOW_BELOW}
        self._slow |= {
            rank: statistics.fmean(speeds[rank] for speeds in rounds) for rank in suspects
        }
        cost = time.perf_counter() - began
        self._steps_to_wait = self._world.broadcast(int(cost / _SHARE_OF_RUN / step_s) + 1)

    def verdict(self) -> Json:
        """The slow ranks and each rank's relative speed, as fields of the end event."""
        speeds = [self._speed(rank) for rank in range(self._world.size)]
        return {"slow_ranks": sorted(self._slow), "rank_speeds": speeds}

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
            size = 2048
        self._world.barrier()
        speeds = relative(self._world.all_gather_scalar(matmul_rate(device, dtype, size, seconds)))
        self._speed_sums = [
            total + speed for total, speed in zip(self._speed_sums, speeds, strict=True)
        ]
        self._rounds += 1
        return speeds
