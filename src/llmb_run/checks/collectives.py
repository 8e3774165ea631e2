"""Times collectives as nccl-tests does, and verifies their results."""

import itertools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from llmb_run.topology.criteria import COLLECTIVES, MID_SIZE
from llmb_run.train.device import synchronize
from llmb_run.train.session import Session
from llmb_run.train.workload import Workload

# Sums of integers below this are exact in fp32 for up to 100,000 ranks.
_MODULUS = 127
# At this fraction of the largest size, latency matters as much as bandwidth.
_MID_SIZE_DIVISOR = 32


class Collectives(Workload):
    """All-reduce, all-gather, reduce-scatter and all-to-all over all ranks."""

    def run(self) -> int:
        session = self.session
        world = self.world
        params = self.spec.params
        largest = params["collective_mb"] * 2**20
        session.start(first_step=1, max_steps=0, peak_dtype=self.spec.dtype)
        for name, suffix in itertools.product(COLLECTIVES, ("", MID_SIZE)):
            size = largest // _MID_SIZE_DIVISOR if suffix else largest
            session.watchdog.expect(f"the {name}", params["hang_timeout_s"])
            own_rate, is_right = run_collective(name, world.device, size, params["iterations"])
            rate = min(world.all_gather_scalar(own_rate))
            session.say(f"{name}{suffix}: {rate:.4g} GB/s of bus bandwidth")
            if world.rank == 0:
                session.measure(name + suffix, rate, "GB/s", "higher", node=None, bytes=size)
            flag_wrong_answers(session, name, is_right)
            session.store_reports()
        return 0 if session.complete() else 1


def flag_wrong_answers(session: Session, name: str, is_right: bool) -> None:
    """Report it if any rank got a wrong result from a collective. Every rank must call this."""
    answers = zip(session.ranks, session.world.all_gather_scalar(is_right), strict=True)
    wrong = {rank["host"] for rank, answer in answers if not answer}
    if not wrong or session.world.rank != 0:
        return
    # Corruption on the path to one node shows only there. If it spreads, no node is blamed.
    is_local = len(wrong) == 1
    session.flag(
        "collective_answer",
        f"The {name} gave a wrong result on {min(wrong) if is_local else 'several nodes'}.",
        part="host" if is_local else "switch",
        kind="wrong_answer",
        nodes=sorted(wrong) if is_local else [],
        action="Data is being corrupted. Narrow it down with `accept --nodelist` before training.",
    )


def run_collective(
    name: str, device: torch.device, size: int, iterations: int
) -> tuple[float, bool]:
    """Return this rank's bus bandwidth in GB/s, and whether its results were correct."""
    ranks = dist.get_world_size()
    share = max(size // 4 // ranks, 1)
    prepare, work, is_right = _BUILDERS[name](device, dist.get_rank(), ranks, share)
    seconds = []
    wrong = 0
    for _ in range(iterations + 1):
        prepare()
        dist.all_reduce(torch.zeros(1, device=device))  # so that all ranks start together
        synchronize(device)
        began = time.perf_counter()
        work()
        synchronize(device)
        seconds.append(time.perf_counter() - began)
        if not is_right():
            wrong += 1
    # Skip the first run, which opens the connections. The median ignores a late start.
    typical = sorted(seconds[1:])[(iterations - 1) // 2]
    # Each link of a ring carries (n-1)/n of the data, and for an all-reduce twice that.
    factor = (2 if name == "all_reduce" else 1) * (ranks - 1) / ranks
    return 4 * share * ranks * factor / typical / 1e9, wrong == 0


_Steps = tuple[Callable[[], object], Callable[[], object], Callable[[], bool]]


def _pattern(device: torch.device, count: int) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32, device=device).remainder_(_MODULUS).float()


def _offset(rank: int) -> int:
    return rank % 13


def _sum_of_patterns(pattern: torch.Tensor, ranks: int) -> torch.Tensor:
    return pattern * ranks + sum(map(_offset, range(ranks)))


def _all_reduce(device: torch.device, rank: int, ranks: int, share: int) -> _Steps:
    pattern = _pattern(device, share * ranks)
    expected = _sum_of_patterns(pattern, ranks)
    data = torch.empty_like(pattern)
    return (
        lambda: torch.add(pattern, _offset(rank), out=data),
        lambda: dist.all_reduce(data),
        lambda: torch.equal(data, expected),
    )


def _all_gather(device: torch.device, rank: int, ranks: int, share: int) -> _Steps:
    pattern = _pattern(device, share)
    expected = (pattern + torch.arange(ranks, device=device)[:, None]).flatten()
    own = pattern + rank
    data = torch.empty_like(expected)
    # Earlier releases of torch have only the older name.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return data.zero_, lambda: gather(data, own), lambda: torch.equal(data, expected)


def _reduce_scatter(device: torch.device, rank: int, ranks: int, share: int) -> _Steps:
    pattern = _pattern(device, share * ranks)
    expected = _sum_of_patterns(pattern[rank * share : (rank + 1) * share], ranks)
    own = pattern + _offset(rank)
    data = torch.empty_like(expected)
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return data.zero_, lambda: scatter(data, own), lambda: torch.equal(data, expected)


def _all_to_all(device: torch.device, rank: int, ranks: int, share: int) -> _Steps:
    pattern = _pattern(device, share)
    others = torch.arange(ranks, device=device)[:, None]
    # The values depend on both sender and receiver, so a misrouted part is detected.
    own = (pattern + rank + 2 * others).flatten()
    expected = (pattern + others + 2 * rank).flatten()
    data = torch.empty_like(own)
    return (
        data.zero_,
        lambda: dist.all_to_all_single(data, own),
        lambda: torch.equal(data, expected),
    )


_BUILDERS = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
}
