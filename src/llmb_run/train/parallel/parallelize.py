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

    def use_fp8(self) -> None:
        """Convert the blocks' trained linear layers to FP8."""

    def compile(self, block: nn.Module, recompute: bool) -> None:
        """Compile one block, with or without recomputation."""

    def place(self, part: nn.Module) -> None:
        """Bring a block, or finally the whole model, to the device. It is sharded next."""


def parallelize(
    builder: ModelBuilder, params: TrainParams, dtype: str, world: World, plan: Plan | None = None
) -> ParallelModel:
    """Prepare the builder's model for training. Only tensor parallelism needs a `plan`.

    The order is FP8, tensor parallelism, and then for each block placement, recomputation,
    compilation and sharding.
    """
    model = builder.model
    blocks = builder.blocks
    compute = TORCH_DTYPES[params.compute_dtype(dtype)]
    if params.compile:
        compiling.check_compiler(world.device)
    if dtype == "fp8":
        builder.use_fp8()

    groups = None
    mesh = None
    if params.plain_collectives:
        assert plan is not None
        groups = collective_tp.new_groups(world, params.tensor_parallel)
        collective_tp.apply_plan(model, plan, groups)
    elif params.strategy == "fsdp2":
        mesh = _mesh(world, params.tensor_parallel)
        if params.tensor_parallel > 1:
            assert plan is not None
            dtensor_tp.apply_plan(model, plan, mesh["tp"])
        if params.overlaps_tensor_parallel:
            compiling.overlap_tensor_parallel(mesh["tp"])

    shard = None
    replicated = []
    if mesh:
        shard = partial(_shard_by_fsdp2, params=params, compute=compute, mesh=mesh["dp"])
    # With one rank there is nothing to shard, and FSDP fails on tied, frozen weights.
    elif params.strategy == "fsdp" and world.size > 1:
        shard = partial(_shard_by_fsdp, params=params, compute=compute, world=world)
        replicated = _adapters(model)

    unwrapped_blocks = list(blocks)
    # The first blocks are recomputed, since they would hold their activations the longest.
    recomputed = params.recomputed(len(blocks))
    # Block by block, so that no rank ever holds more than one of them unsharded.
    for index, block in enumerate(unwrapped_blocks):
        builder.place(block)
        if params.compile:
            builder.compile(block, recompute=index < recomputed)
        elif index < recomputed:
            block.forward = compiling.recomputed(block.forward)
        if shard:
            blocks[index] = shard(block)
    builder.place(model)
    if shard:
        model = shard(model)
    if params.strategy == "ddp" and world.size > 1 and not groups:
        model = _wrap_in_ddp(model, world)

    # FSDP casts the weights that it shards, so only the others need autocast.
    has_unsharded_weights = shard is None or len(replicated) > 0
    needs_autocast = compute != torch.float32 and params.master_weights and has_unsharded_weights
    autocast = compute if needs_autocast else None
    return ParallelModel(
        model.train(), params, world, autocast, groups, unwrapped_blocks, replicated
    )


def _mesh(world: World, tp: int) -> DeviceMesh:
    mesh = init_device_mesh(world.device.type, (world.size // tp, tp), mesh_dim_names=("dp", "tp"))
    for group in mesh.get_all_groups():
        world.lend_timeout(group)
    return mesh


def _shard_by_fsdp2(
    part: nn.Module, params: TrainParams, compute: torch.dtype, mesh: DeviceMesh
) -> nn.Module:
    ignored = None
    if release(torch.__version__) < _SHARDS_BYTES_SINCE:
        ignored = {weight for weight in part.parameters() if not weight.is_floating_point()}
    reduce_dtype = torch.float32 if params.master_weights else compute
    sharded: nn.Module = cast(Callable[..., nn.Module], fully_shard)(
        part,
        mesh=mesh,
        mp_policy=MixedPrecisionPolicy(compute, reduce_dtype),
        reshard_after_forward=False if params.keeps_weights else None,
        ignored_params=ignored,
    )
    return sharded


def _shard_by_fsdp(
    part: nn.Module, params: TrainParams, compute: torch.dtype, world: World
) -> nn.Module:
    precision = None
    if compute != torch.float32:
        reduce_dtype = torch.float32 if params.master_weights else compute
        precision = MixedPrecision(compute, reduce_dtype, cast_forward_inputs=True)
    return FSDP(
        part,
        device_id=world.device,
        use_orig_params=True,
        mixed_precision=precision,
        ignored_states=_adapters(part) or None,
    )


def _adapters(part: nn.Module) -> list[nn.Parameter]:
    """The trained weights of a model that is otherwise frozen.

    An FSDP unit has one dtype, and a gradient for all of itself if any of it trains. A unit for
    each adapter would mean hundreds of tiny collectives, so they stay out of FSDP.
    """
    trained = [parameter for parameter in part.parameters() if parameter.requires_grad]
    return [] if len(trained) == len(list(part.parameters())) else trained


def _wrap_in_ddp(model: nn.Module, world: World) -> DDP:
    # Every rank has loaded or seeded the same weights, so none need be sent.
    wrapped = DDP(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)
    if dist.get_backend() == "mpi":  # torch's backend; ours is `mpi4py`
        wrapped.register_comm_hook(None, reduce_bucket)
    return wrapped
