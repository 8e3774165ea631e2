"""Timing transfers between pairs of nodes."""

import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from llmb_run.train.device import synchronize
from llmb_run.train.world import World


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
    best = min(_seconds(world, there_and_back) for _ in range(iterations))
    return world.all_gather_scalar(2 * size / best / 1e9)


def pairings(count: int) -> Iterator[list[tuple[int, int]]]:
    """Yield the rounds of a round robin. No node appears twice in a round, and no pair repeats."""
    seats = list(range(count + count % 2))
    for _ in seats[1:]:
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield [(min(pair), max(pair)) for pair in facing if count not in pair]
        seats.insert(1, seats.pop())


def _seconds(world: World, work: Callable[[], object]) -> float:
    synchronize(world.device)
    began = time.perf_counter()
    work()
    synchronize(world.device)
    return time.perf_counter() - began
