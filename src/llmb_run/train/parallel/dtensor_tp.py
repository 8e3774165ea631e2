"""Tensor, sequence and loss parallelism by DTensor."""

from functools import partial
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from llmb_run.train.parallel.plan import Plan, Style, embed_in_shard, planned


def apply_plan(model: nn.Module, plan: Plan, mesh: DeviceMesh) -> None:
    """Split the model's modules over the mesh, as the plan says."""
    for module, style in planned(model, plan):
        if style == "shared":
            distribute(module, mesh, Replicate())
        else:
            parallelize_module(module, mesh, _torch_style(style), src_data_rank=None)
        if style == "lookup":
            module.forward = partial(_lookup_forward, module)


def distribute(module: nn.Module, mesh: DeviceMesh, placement: Placement) -> None:
    """Distribute all of a module's weights with this placement. Its inputs are unchanged."""
    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False)):
            placed = distribute_tensor(weight, mesh, [placement], src_data_rank=None)
            owner.register_parameter(name, nn.Parameter(placed))


def _lookup_forward(table: Any, ids: DTensor) -> DTensor:
    """Look ids up in this rank's shard. torch would allocate a gradient for the whole table."""
    mesh = ids.device_mesh
    embedded = embed_in_shard(ids.to_local(), table.weight.to_local(), mesh.get_local_rank())
    # Finish the transfer here: a compiled block that gets a pending one drops its gradient.
    return DTensor.from_local(embedded, mesh, [Partial()]).redistribute(placements=[Shard(1)])


def _torch_style(style: Style) -> ParallelStyle:
    if style == "gather":
        return PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    if style == "column":
        return ColwiseParallel()
    if style == "sequence":
        return SequenceParallel(use_local_output=True)
    input_layout = Replicate() if style == "lookup" else None
    return RowwiseParallel(input_layouts=input_layout, output_layouts=Shard(1))
