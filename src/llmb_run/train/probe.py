"""Finding slow ranks.

Collectives make all ranks finish a step together, so step times cannot tell them apart. Between
steps, all ranks therefore multiply matrices for the same short time, each on its own.
"""

import statistics
import time

import torch

from llmb_run.contract.files import Json
from llmb_run.train.device import end_graph, synchronize
from llmb_run.train.session import Session

SLOW_BELOW = 0.75
_WINDOW_S = 0.2
_CONFIRMATIONS = 3
_CONFIRMING_WINDOW_S = 0.5
_SHARE_OF_RUN = 0.004


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int, seconds: float) -> float:
    """FLOP/s over a fixed time, in which a rank that is paused or throttled gets less done."""
    # Random, since a GPU draws less power, and so throttles less, on constants.
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    product = torch.empty_like(matrix)
    # Twice, as timed, since XLA compiles one graph with the inputs in it and one without.
    for _ in range(2):
        torch.mm(matrix, matrix, out=product)
        end_graph(device)
    synchronize(device)
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        for _ in range(4):
            torch.mm(matrix, matrix, out=product)
            end_graph(device)
        synchronize(device)
        count += 4
    return 2 * size**3 * count / elapsed


def relative(rates: list[float]) -> list[float]:
    # The high median, so that of two ranks the faster sets the standard.
    standard = statistics.median_high(rates)
    return [rate / standard for rate in rates]


class Probe:
    def __init__(self, session: Session) -> None:
        self._session, self._world = session, session.world
        self._sums, self._rounds = [0.0] * self._world.size, 0
        self._slow: dict[int, float] = {}
        self._steps_to_wait: int | None = None

    def after_step(self, step_s: float, force: bool) -> None:
        if self._steps_to_wait is not None:
            self._steps_to_wait -= 1
        if self._world.size == 1 or not (force or self._steps_to_wait == 0):
            return
        self._session.expect_setup("measuring the ranks' speeds")
        began = time.perf_counter()
        seen = [self._round(_WINDOW_S)]
        suspects = {rank for rank, speed in enumerate(seen[0]) if speed < SLOW_BELOW}
        suspects -= self._slow.keys()
        # Noise passes; a slow device stays slow.
        while suspects and len(seen) <= _CONFIRMATIONS:
            seen.append(self._round(_CONFIRMING_WINDOW_S))
            suspects = {rank for rank in suspects if seen[-1][rank] < SLOW_BELOW}
        self._slow |= {rank: statistics.fmean(speeds[rank] for speeds in seen) for rank in suspects}
        cost = time.perf_counter() - began
        self._steps_to_wait = self._world.broadcast(int(cost / _SHARE_OF_RUN / step_s) + 1)

    def verdict(self) -> Json:
        speeds = [
            round(self._slow.get(rank, total / self._rounds), 3) if self._rounds else None
            for rank, total in enumerate(self._sums)
        ]
        return {"slow_ranks": sorted(self._slow), "rank_speeds": speeds}

    def _round(self, seconds: float) -> list[float]:
        device = self._world.device
        half = torch.float16 if device.type == "cuda" else torch.bfloat16
        dtype, size = (torch.float32, 256) if self._session.spec.gpu_type == "cpu" else (half, 2048)
        self._world.barrier()
        speeds = relative(self._world.all_gather_scalar(matmul_rate(device, dtype, size, seconds)))
        self._sums = [total + speed for total, speed in zip(self._sums, speeds, strict=True)]
        self._rounds += 1
        return speeds
