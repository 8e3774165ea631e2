"""Timing all-reduces over all ranks, and transfers between pairs of nodes."""

import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from llmb_run.contract.files import Json
from llmb_run.train.device import synchronize
from llmb_run.train.world import World


def all_reduce_bandwidth(world: World, size: int, iterations: int) -> Json:
    """Time an all-reduce, and return its bandwidths as nccl-tests defines them."""
    data = torch.zeros(size // 4, device=world.device)
    dist.all_reduce(data)
    world.barrier()
    own_seconds = _seconds(world, lambda: dist.all_reduce(data), iterations) / iterations
    seconds = sum(world.all_gather_scalar(own_seconds)) / world.size
    rate = size / seconds / 1e9
    # A ring moves 2(n-1)/n of the message over each link.
    bus_rate = rate * 2 * (world.size - 1) / world.size
    return {"bytes": size, "time_s": seconds, "algbw_gb_per_s": rate, "busbw_gb_per_s": bus_rate}


def pair_bandwidth(world: World, peer: int | None, size: int, iterations: int) -> list[float]:
    """Return each rank's GB/s to and from its peer: the best run, since noise only lowers it."""
    world.barrier()
    if peer is None:
        return world.all_gather_scalar(0)
    data = torch.zeros(size, dtype=torch.uint8, device=world.device)

    def there_and_back() -> None:
        for is_sender in (world.rank < peer, world.rank > peer):
            if is_sender:
                dist.send(data, peer)
            else:
                dist.recv(data, peer)

    there_and_back()
    best = min(_seconds(world, there_and_back, 1) for _ in range(iterations))
    return world.all_gather_scalar(2 * size / best / 1e9)


def pairings(count: int) -> Iterator[list[tuple[int, int]]]:
    """Yield the rounds of a round robin. No node appears twice in a round, and no pair repeats."""
    seats = list(range(count + count % 2))
    for _ in seats[1:]:
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield [(min(pair), max(pair)) for pair in facing if count not in pair]
        seats.insert(1, seats.pop())


def _seconds(world: World, work: Callable[[], object], repeats: int) -> float:
    synchronize(world.device)
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize(world.device)
    return time.perf_counter() - began
