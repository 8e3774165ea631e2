"""Tensor, sequence and loss parallelism by DTensor."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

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
    modules = dict(model.named_modules())
    for pattern, style in plan.items():
        names = [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"The plan's '{pattern}' matches no module.")
        yield from ((modules[name], style) for name in names)


def apply_plan(model: nn.Module, plan: Plan, mesh: DeviceMesh) -> None:
    for module, style in planned(model, plan):
        parallelize_module(module, mesh, _torch_style(style), src_data_rank=None)
        if style == "lookup":
            module.forward = partial(_lookup_forward, module)


def own_part_of(ids: torch.Tensor, count: int, index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids within part `index` of a table, and which really fall in it. Shapes stay static."""
    own = ids - index * count
    return own.clamp(0, count - 1), (own >= 0) & (own < count)


def _lookup_forward(table: Any, ids: DTensor) -> DTensor:
    """torch's own makes a gradient for the whole table on every rank, and then cuts it."""
    mesh, weight = ids.device_mesh, table.weight.to_local()
    own, is_here = own_part_of(ids.to_local(), len(weight), mesh.get_local_rank())
    found = functional.embedding(own, weight) * is_here.unsqueeze(-1)
    # Finished here: a compiled block that is given a transfer under way drops its gradient.
    return DTensor.from_local(found, mesh, [Partial()]).redistribute(placements=[Shard(1)])


def _torch_style(style: Style) -> ParallelStyle:
    if style == "gather":
        return PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    if style == "column":
        return ColwiseParallel()
    if style == "sequence":
        return SequenceParallel(use_local_output=True)
    whole_input = Replicate() if style == "lookup" else None
    return RowwiseParallel(input_layouts=whole_input, output_layouts=Shard(1))
