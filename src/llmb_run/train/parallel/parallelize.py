"""Turning a plain model into the one that trains. The order of the steps matters."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from llmb_run.contract.libraries import release
from llmb_run.contract.params.training import TrainParams
from llmb_run.train.device import TORCH_DTYPES
from llmb_run.train.mpi.setup import reduce_bucket
from llmb_run.train.parallel import collective_tp, compiling, dtensor_tp
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.parallel.plan import Plan
from llmb_run.train.world import World

# An earlier FSDP2 takes every weight for a float, so there QLoRA's packed ones stay whole.
_SHARDS_BYTES_SINCE = (2, 13)


class ModelBuilder(Protocol):
    """A model whose weights are not yet on the device, with any adapters already in it."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def blocks(self) -> nn.ModuleList: ...

    @property
    def plan(self) -> Plan: ...

    def use_fp8(self) -> None: ...

    def compile(self, block: nn.Module, recompute: bool) -> None: ...

    def place(self, part: nn.Module) -> None:
        """Bring a block, or at last the whole model, to the device. It is sharded next."""

    def initialise(self) -> None:
        """Called when all is sharded."""


def parallelize(
    builder: ModelBuilder, params: TrainParams, dtype: str, world: World
) -> ParallelModel:
    model, blocks = builder.model, builder.blocks
    compute = TORCH_DTYPES[params.compute_dtype(dtype)]
    if params.compile:
        compiling.check_compiler(world.device)
    if dtype == "fp8":
        builder.use_fp8()

    groups, mesh = None, None
    if params.plain_collectives:
        groups = collective_tp.new_groups(world, params.tensor_parallel)
        collective_tp.apply_plan(model, builder.plan, groups)
    elif params.strategy == "fsdp2":
        mesh = _mesh(world, params.tensor_parallel)
        if params.tensor_parallel > 1:
            dtensor_tp.apply_plan(model, builder.plan, mesh["tp"])
        if params.overlaps_tensor_parallel:
            compiling.overlap_tensor_parallel(mesh["tp"])

    shard, replicated, plain_blocks = None, [], list(blocks)
    if mesh:
        shard = partial(_shard_by_fsdp2, params=params, compute=compute, mesh=mesh["dp"])
    # With one rank there is nothing to shard, and FSDP fails on tied, frozen weights.
    elif params.strategy == "fsdp" and world.size > 1:
        shard = partial(_shard_by_fsdp, params=params, compute=compute, world=world)
        replicated = _adapters(model)

    # The first blocks are recomputed, since they would hold their activations the longest.
    recomputed = params.recomputed(len(blocks))
    # Block by block, so that no rank ever holds more than one of them whole.
    for index, block in enumerate(blocks):
        builder.place(block)
        if params.compile:
            builder.compile(block, recompute=index < recomputed)
        elif index < recomputed:
            block.forward = compiling.recomputed(block.forward)
        blocks[index] = shard(block) if shard else block
    builder.place(model)
    model = shard(model) if shard else model
    builder.initialise()

    if params.strategy == "ddp" and world.size > 1 and not groups:
        model = _replicated(model, world)
    # FSDP casts the weights that it shards.
    is_mixed = compute != torch.float32 and params.master_weights and (replicated or not shard)
    autocast = compute if is_mixed else None
    return ParallelModel(model.train(), params, world, autocast, groups, plain_blocks, replicated)


def _mesh(world: World, tp: int) -> DeviceMesh:
    mesh = init_device_mesh(world.device.type, (world.size // tp, tp), mesh_dim_names=("dp", "tp"))
    for group in mesh.get_all_groups():
        world.lend_timeout(group)
    return mesh


def _shard_by_fsdp2(
    part: nn.Module, params: TrainParams, compute: torch.dtype, mesh: DeviceMesh
) -> nn.Module:
    packed = {parameter for parameter in part.parameters() if not parameter.is_floating_point()}
    sharded: nn.Module = cast(Callable[..., nn.Module], fully_shard)(
        part,
        mesh=mesh,
        mp_policy=MixedPrecisionPolicy(
            compute, torch.float32 if params.master_weights else compute
        ),
        reshard_after_forward=False if params.keeps_weights else None,
        ignored_params=None if release(torch.__version__) >= _SHARDS_BYTES_SINCE else packed,
    )
    return sharded


def _shard_by_fsdp(
    part: nn.Module, params: TrainParams, compute: torch.dtype, world: World
) -> nn.Module:
    adapters, precision = _adapters(part), None
    if compute != torch.float32:
        reduce = torch.float32 if params.master_weights else compute
        precision = MixedPrecision(compute, reduce, cast_forward_inputs=True)
    return FSDP(
        part,
        device_id=world.device,
        use_orig_params=True,
        mixed_precision=precision,
        ignored_states=adapters or None,
    )


def _adapters(part: nn.Module) -> list[nn.Parameter]:
    """The trained weights of a model that is otherwise frozen.

    An FSDP unit has one dtype, and a gradient for all of itself if any of it trains. A unit for
    each adapter would mean hundreds of tiny collectives, so they stay out of FSDP.
    """
    trained = [parameter for parameter in part.parameters() if parameter.requires_grad]
    return [] if len(trained) == len(list(part.parameters())) else trained


def _replicated(model: nn.Module, world: World) -> DDP:
    # Every rank has loaded or seeded the same weights, so none need be sent.
    replicated = DDP(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)
    if dist.get_backend() == "mpi":  # torch's own
        replicated.register_comm_hook(None, reduce_bucket)
    return replicated
