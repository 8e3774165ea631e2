"""The all-to-all of context and expert parallelism."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_to_all_single_autograd


def start_all_to_all(
    rows: torch.Tensor,
    group: dist.ProcessGroup | None,
    received: list[int] | None,
    sent: list[int] | None,
) -> Callable[[], torch.Tensor]:
    """Start sending the rows to the ranks, in equal parts or in parts of the given sizes.

    Returns a function that waits for the incoming rows. Autograd does not track them.
    """
    if group is None:
        return lambda: rows
    arriving = rows.new_empty(len(rows) if received is None else sum(received), rows.shape[1])
    rows = rows.contiguous()
    work: Any = dist.all_to_all_single(arriving, rows, received, sent, group, async_op=True)

    def wait() -> torch.Tensor:
        work.wait()
        return arriving

    return wait


def to_whole_sequence(heads: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Exchange a sequence slice with all heads for the whole sequence with some (Ulysses).

    Both have the shape (batch, position, head, channel). Where there are too few key-value heads
    for each rank to get its own, they are repeated.
    """
    ranks = group.size()
    repeats = ranks // math.gcd(heads.shape[2], ranks)
    if repeats > 1:
        heads = heads.repeat_interleave(repeats, 2)
    by_rank = heads.unflatten(2, (ranks, -1)).movedim(2, 0)
    return _all_to_all(by_rank, group).movedim(0, 1).flatten(1, 2)


def to_all_heads(heads: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Undo `to_whole_sequence`."""
    by_rank = heads.unflatten(1, (group.size(), -1)).movedim(1, 0)
    return _all_to_all(by_rank, group).movedim(0, 2).flatten(2, 3)


def _all_to_all(by_rank: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Run an all-to-all that autograd and torch.compile can trace."""
    arrived: torch.Tensor = all_to_all_single_autograd(by_rank.contiguous(), None, None, group)
    return arrived
