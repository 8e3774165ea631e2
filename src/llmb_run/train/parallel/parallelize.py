"""Prepares a plain model for distributed training. The order of the steps matters."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel as DDP

from llmb_run.contract.model.layout import recomputed_in
from llmb_run.contract.params.training import TrainParams
from llmb_run.train.device import TORCH_DTYPES
from llmb_run.train.mpi.setup import reduce_bucket
from llmb_run.train.parallel import collective_tp, compiling, dtensor_tp
from llmb_run.train.parallel.mesh import context_group, weight_meshes
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.parallel.pipeline import PipelinedModel
from llmb_run.train.parallel.plan import Plan
from llmb_run.train.world import World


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
        """Move a block, or finally the whole model, to the device just before it is sharded."""


class SplittableBuilder(ModelBuilder, Protocol):
    """Our decoder, which tp, cp, ep and pp can split. Other pipeline ranks' blocks are None."""

    @property
    def plan(self) -> Plan: ...

    @property
    def mixtures(self) -> Sequence[Any]:
        """The mixtures of experts of this rank's blocks. Empty in a dense model."""

    @property
    def stages(self) -> Mapping[int, nn.Module]:
        """This rank's stages, by their number."""

    @property
    def activation(self) -> torch.Tensor:
        """A meta tensor like those that pass between this rank's blocks."""

    @property
    def tied_embedding(self) -> nn.Embedding | None:
        """The embedding, if this rank has it and the head is tied to it."""

    def share_sequences(self, group: dist.ProcessGroup | None) -> None:
        """Make attention exchange its heads within this group."""


def parallelize(
    builder: ModelBuilder, params: TrainParams, dtype: str, world: World
) -> ParallelModel:
    """Prepare a model that uses only data parallelism."""
    _convert(builder, params, dtype, world)
    mesh = None
    if params.strategy == "fsdp2":
        mesh, _, _ = weight_meshes(world, params.layout_at(world.size), split=1)
    return _data_parallel(builder, params, dtype, world, mesh)


def parallelize_decoder(
    builder: SplittableBuilder, params: TrainParams, dtype: str, world: World
) -> ParallelModel:
    """Prepare our decoder in any layout.

    The order is FP8; tensor, context and expert parallelism; then for each block placement,
    recomputation, compilation and sharding; and last the pipeline.
    """
    layout = params.layout_at(world.size)
    _convert(builder, params, dtype, world)
    if params.plain_collectives:
        groups = collective_tp.new_groups(world, layout.tp)
        collective_tp.apply_plan(builder.model, builder.plan, groups)
        make = partial(collective_tp.CollectiveModel, groups=groups)
        return _data_parallel(builder, params, dtype, world, mesh=None, make=make)
    if params.strategy != "fsdp2":
        return _data_parallel(builder, params, dtype, world, mesh=None)

    mesh, tensor_mesh, pipeline_group = weight_meshes(world, layout, split=layout.tp)
    if layout.tp > 1:
        dtensor_tp.apply_plan(builder.model, builder.plan, tensor_mesh)
    if params.overlaps_tensor_parallel:
        compiling.overlap_tensor_parallel(tensor_mesh)
    if layout.cp > 1:
        builder.share_sequences(context_group(world, layout))
    compute = TORCH_DTYPES[params.compute_dtype(dtype)]
    shard = partial(_shard_by_fsdp2, params=params, compute=compute)
    if builder.mixtures:
        # The experts are a separate FSDP unit, sharded over the ranks that hold the same experts.
        expert_shards, expert_mesh, _ = weight_meshes(world, layout, split=layout.ep)
        for mixture in builder.mixtures:
            if layout.ep > 1:
                dtensor_tp.distribute(mixture.experts, expert_mesh, Shard(0))
                mixture.experts.spread_over(expert_mesh.get_group())
            shard(mixture.experts, mesh=expert_shards)
    if pipeline_group is None:
        make_with_experts = partial(ParallelModel, mixtures=builder.mixtures)
        return _data_parallel(builder, params, dtype, world, mesh, make_with_experts)

    blocks = _prepare_blocks(builder, params, world, partial(shard, mesh=mesh))
    return PipelinedModel(
        model=builder.model.train(),
        params=params,
        world=world,
        blocks=blocks,
        mixtures=builder.mixtures,
        stages={number: shard(stage, mesh=mesh) for number, stage in builder.stages.items()},
        group=pipeline_group,
        activation=builder.activation,
        tied=builder.tied_embedding,
    )


def _convert(builder: ModelBuilder, params: TrainParams, dtype: str, world: World) -> None:
    if params.compile:
        compiling.check_compiler(world.device)
    if dtype == "fp8":
        builder.use_fp8()


def _data_parallel(
    builder: ModelBuilder,
    params: TrainParams,
    dtype: str,
    world: World,
    mesh: DeviceMesh | None,
    make: Callable[..., ParallelModel] = ParallelModel,
) -> ParallelModel:
    """Prepare the blocks, then the whole model. Use FSDP2 with a mesh, otherwise FSDP or DDP."""
    model = builder.model
    compute = TORCH_DTYPES[params.compute_dtype(dtype)]
    shard = None
    replicated = []
    if mesh:
        shard = partial(_shard_by_fsdp2, params=params, compute=compute, mesh=mesh)
    # With one rank there is nothing to shard, and FSDP fails on tied, frozen weights.
    elif params.strategy == "fsdp" and world.size > 1:
        shard = partial(_shard_by_fsdp, params=params, compute=compute, world=world)
        replicated = _adapters(model)

    blocks = _prepare_blocks(builder, params, world, shard)
    builder.place(model)
    if shard:
        model = shard(model)
    if params.strategy == "ddp" and world.size > 1 and not params.plain_collectives:
        model = _wrap_in_ddp(model, world)

    # FSDP casts the weights that it shards, unless some of them are packed bytes.
    has_uncast_weights = shard is None or len(replicated) > 0 or params.has_packed_weights
    needs_autocast = compute != torch.float32 and params.master_weights and has_uncast_weights
    return make(
        model=model.train(),
        params=params,
        world=world,
        blocks=blocks,
        autocast=compute if needs_autocast else None,
        replicated=replicated,
    )


def _prepare_blocks(
    builder: ModelBuilder,
    params: TrainParams,
    world: World,
    shard: Callable[[nn.Module], nn.Module] | None,
) -> list[nn.Module]:
    """Prepare and return the blocks one by one, so that no rank holds two unsharded at once."""
    layout = params.layout_at(world.size)
    layers = len(builder.blocks)
    unwrapped = []
    for stage in layout.stages_of(layout.pipeline_rank(world.rank), layers).values():
        recomputed = recomputed_in(stage, params.recomputed(layers), layers)
        for index in stage:
            block = builder.blocks[index]
            unwrapped.append(block)
            builder.place(block)
            if params.compile:
                builder.compile(block, recompute=index in recomputed)
            elif index in recomputed:
                block.forward = compiling.recomputed(block.forward)
            if shard:
                builder.blocks[index] = shard(block)
    return unwrapped


def _shard_by_fsdp2(
    part: nn.Module, params: TrainParams, compute: torch.dtype, mesh: DeviceMesh
) -> nn.Module:
    reduce_dtype = torch.float32 if params.master_weights else compute
    sharded: nn.Module = cast(Callable[..., nn.Module], fully_shard)(
        part,
        mesh=mesh,
        mp_policy=MixedPrecisionPolicy(
            None if params.has_packed_weights else compute, reduce_dtype
        ),
        reshard_after_forward=False if params.keeps_weights else None,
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
    """Return the trained weights of a partly frozen model, or [] if all weights are trained.

    An FSDP unit has one dtype, and allocates gradients for all its weights if any is trained. One
    unit per adapter would mean hundreds of tiny collectives, so adapters stay out of FSDP.
    """
    trained = [parameter for parameter in part.parameters() if parameter.requires_grad]
    return [] if len(trained) == len(list(part.parameters())) else trained


def _wrap_in_ddp(model: nn.Module, world: World) -> DDP:
    # Every rank has loaded or seeded the same weights, so none need be sent.
    wrapped = DDP(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)
    if dist.get_backend() == "mpi":  # torch's backend; ours is `mpi4py`
        wrapped.register_comm_hook(None, reduce_bucket)
    return wrapped
