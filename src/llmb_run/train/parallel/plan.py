"""A tensor-parallel plan: how each module is split, whichever engine then splits it."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal

import torch
from torch import nn

# Between blocks, each rank holds a slice of the sequence.
#   gather    the module's first input becomes the whole sequence
#   column    a linear layer, split by its outputs
#   row       a linear layer, split by its inputs; its output is a slice of the sequence again
#   lookup    an embedding, split by its entries; its output is a slice of the sequence
#   sequence  a norm, whole on every rank, working on that rank's slice
Style = Literal["gather", "column", "row", "lookup", "sequence"]
# Patterns of module names, with * as a wildcard.
Plan = Mapping[str, Style]


def planned(model: nn.Module, plan: Plan) -> Iterator[tuple[nn.Module, Style]]:
    """Each module that the plan names, with its style. Every pattern must match one."""
    modules = dict(model.named_modules())
    for pattern, style in plan.items():
        names = [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"The plan's '{pattern}' matches no module.")
        yield from ((modules[name], style) for name in names)


def local_ids(ids: torch.Tensor, count: int, index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Map ids to rows of shard `index` of a table, where each shard has `count` rows.

    Also returns which ids are in that shard. The others are clamped, so that shapes stay static.
    """
    rows = ids - index * count
    return rows.clamp(0, count - 1), (rows >= 0) & (rows < count)
