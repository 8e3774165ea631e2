"""A tensor-parallel plan: how each module is split. Both engines use it."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.nn import functional

# Between blocks, each rank holds a slice of the sequence.
#   gather    the module's first input becomes the whole sequence
#   column    a linear layer, split by its outputs
#   row       a linear layer, split by its inputs; its output is a slice of the sequence again
#   lookup    an embedding, split by its entries; its output is a slice of the sequence
#   sequence  a norm, whole on every rank, working on that rank's slice
#   shared    whole on every rank, and read through `shared_weight`, whatever its input is a part of
Style = Literal["gather", "column", "row", "lookup", "sequence", "shared"]
# Patterns of module names, with * as a wildcard.
Plan = Mapping[str, Style]


def planned(model: nn.Module, plan: Plan) -> Iterator[tuple[nn.Module, Style]]:
    """Yield each module that the plan names, with its style. Every pattern must match."""
    for pattern, style in plan.items():
        modules = matching(model, pattern)
        if not modules:
            raise ValueError(f"The plan's '{pattern}' matches no module.")
        yield from ((module, style) for module in modules)


def matching(model: nn.Module, pattern: str) -> list[nn.Module]:
    return [module for name, module in model.named_modules() if fnmatchcase(name, pattern)]


def shared_weight(weight: torch.Tensor) -> torch.Tensor:
    """Return a `shared` weight as a plain tensor whose gradient is summed over the ranks."""
    if isinstance(weight, DTensor):
        return weight.to_local(grad_placements=[Partial()])
    return weight


def local_shard(tensor: torch.Tensor | None) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor as it is."""
    assert tensor is not None  # a gradient, after the backward pass
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def embed_in_shard(ids: torch.Tensor, weight: torch.Tensor, index: int) -> torch.Tensor:
    """Look the ids up in shard `index` of an embedding. Ids in other shards give zeros."""
    rows, in_shard = local_ids(ids, len(weight), index)
    return functional.embedding(rows, weight) * in_shard.unsqueeze(-1)


def local_ids(ids: torch.Tensor, count: int, index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Map ids to rows of shard `index` of a table, where each shard has `count` rows.

    Also returns which ids are in that shard. The others are clamped, so that shapes stay static.
    """
    rows = ids - index * count
    return rows.clamp(0, count - 1), (rows >= 0) & (rows < count)
