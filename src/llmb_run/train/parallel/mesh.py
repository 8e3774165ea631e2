"""The device meshes and process groups of a layout. Every rank must make the same calls."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from llmb_run.contract.model.layout import Layout
from llmb_run.train.world import World


def weight_meshes(
    world: World, layout: Layout, split: int
) -> tuple[DeviceMesh, DeviceMesh, dist.ProcessGroup | None]:
    """Create the meshes for weights that tp or ep splits over `split` neighbouring ranks.

    Returns FSDP's mesh over the rest of the stage's ranks, the mesh of those neighbours, and the
    pipeline's group.
    """
    # Each axis needs a communicator, so optional axes of size 1 are omitted.
    outer = {"pp": layout.pp, "replicate": layout.dp_replicate}
    axes = {name: size for name, size in outer.items() if size > 1}
    axes |= {"shard": layout.shard_ranks // split, "split": split}
    mesh = init_device_mesh(world.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    for group in mesh.get_all_groups():
        world.apply_timeout(group)
    data = mesh["replicate", "shard"] if "replicate" in axes else mesh["shard"]
    return data, mesh["split"], mesh.get_group("pp") if "pp" in axes else None


def context_group(world: World, layout: Layout) -> dist.ProcessGroup | None:
    """Return the group of ranks that share this rank's sequences and heads."""
    grid = torch.arange(world.size).view(-1, layout.cp, layout.tp)
    return group_of_rank(world, grid.mT.flatten(0, 1).tolist())


def group_of_rank(world: World, rows: list[list[int]]) -> dist.ProcessGroup | None:
    """Create a group for each row and return this rank's, or None if rows have one rank."""
    if len(rows[0]) == 1:
        return None
    # XLA compiles one program for all ranks, which must name every group. Only torch_xla's
    # dist.new_group passes them on; without them, each collective runs over the whole world.
    options = {"xla_pg_options": {"mesh": rows}} if world.backend == "xla" else None
    rank_group: Any = None
    for row in rows:
        group = dist.new_group(row, timeout=world.timeout, pg_options=options)
        if world.rank in row:
            rank_group = group
    return cast(dist.ProcessGroup, rank_group)
