"""Turning a plain model into the one that trains. The order of the steps matters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

from llmb_run.contract.libraries import release
from llmb_run.contract.params.training import TrainParams
from llmb_run.train import collective_tp, compiling, dtensor_tp
from llmb_run.train.device import TORCH_DTYPES
from llmb_run.train.mpi import reduce_bucket
from llmb_run.train.world import World

# An earlier FSDP2 takes every weight for a float, so there QLoRA's packed ones stay whole.
_SHARDS_BYTES_SINCE = (2, 13)


class Blueprint(Protocol):
    """A model whose weights are not yet on the device, with any adapters already in it."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def blocks(self) -> nn.ModuleList: ...

    @property
    def plan(self) -> dtensor_tp.Plan: ...

    def use_fp8(self) -> None: ...

    def compile(self, block: nn.Module, recompute: bool) -> None: ...

    def place(self, part: nn.Module) -> None:
        """Bring a block, or at last the whole model, to the device. It is sharded next."""

    def initialise(self) -> None:
        """Called when all is sharded."""


@dataclass(frozen=True)
class Parallel:
    model: nn.Module
    params: TrainParams
    world: World
    # None where the weights already have the dtype to compute in.
    autocast: torch.dtype | None
    collectives: collective_tp.Groups | None
    # As they were before any wrapper went around them.
    blocks: Sequence[nn.Module]
    # Trained weights that FSDP leaves whole on every rank, and whose gradients we reduce.
    replicated: Sequence[nn.Parameter] = ()

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        """Around the forward and backward passes."""
        defer = not is_last and (self.params.keep_unsharded or isinstance(self.model, DDP))
        with ExitStack() as stack:
            if isinstance(self.model, FSDPModule):
                self.model.set_requires_gradient_sync(not defer)
                self.model.set_reshard_after_backward(is_last or not self.params.keeps_weights)
            elif defer and isinstance(self.model, DDP | FSDP):
                stack.enter_context(self.model.no_sync())
            yield
        if is_last and torch.is_grad_enabled():
            if self.collectives:
                collective_tp.reduce_gradients(self.model, self.collectives)
            if self.replicated:
                _average_gradients(self.replicated, self.world)

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        with ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(self.world.device.type, self.autocast))
            loss: torch.Tensor = self.model(**batch)
        return loss

    @property
    def data_ranks(self) -> int:
        return self.world.size // self.params.tensor_parallel

    @property
    def has_flat_shards(self) -> bool:
        """Whether the trained weights are slices of FSDP's flat tensors."""
        return isinstance(self.model, FSDP) and not self.replicated

    def copies(self, parameter: nn.Parameter) -> int:
        """How many ranks hold the same values of this parameter as this one."""
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            shards = [
                mesh.size(n) for n, p in enumerate(parameter.placements) if not p.is_replicate()
            ]
            return self.world.size // int(torch.Size(shards).numel())
        if self.has_flat_shards:
            return 1
        return self.data_ranks if collective_tp.split_of(parameter) else self.world.size


def parallelize(blueprint: Blueprint, params: TrainParams, dtype: str, world: World) -> Parallel:
    model, blocks = blueprint.model, blueprint.blocks
    compute = TORCH_DTYPES[params.compute_dtype(dtype)]
    if params.compile:
        compiling.check_compiler(world.device)
    if dtype == "fp8":
        blueprint.use_fp8()

    groups, mesh = None, None
    if params.plain_collectives:
        groups = collective_tp.new_groups(world, params.tensor_parallel)
        collective_tp.apply_plan(model, blueprint.plan, groups)
    elif params.strategy == "fsdp2":
        mesh = _mesh(world, params.tensor_parallel)
        if params.tensor_parallel > 1:
            dtensor_tp.apply_plan(model, blueprint.plan, mesh["tp"])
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
        blueprint.place(block)
        if params.compile:
            blueprint.compile(block, recompute=index < recomputed)
        elif index < recomputed:
            block.forward = compiling.recomputed(block.forward)
        blocks[index] = shard(block) if shard else block
    blueprint.place(model)
    model = shard(model) if shard else model
    blueprint.initialise()

    if params.strategy == "ddp" and world.size > 1 and not groups:
        model = _replicated(model, world)
    # FSDP casts the weights that it shards.
    is_mixed = compute != torch.float32 and params.master_weights and (replicated or not shard)
    autocast = compute if is_mixed else None
    return Parallel(model.train(), params, world, autocast, groups, plain_blocks, replicated)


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


def _average_gradients(parameters: Sequence[nn.Parameter], world: World) -> None:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    bucket = torch.cat([gradient.flatten() for gradient in gradients]).div_(world.size)
    dist.all_reduce(bucket)
    parts = bucket.split([gradient.numel() for gradient in gradients])
    torch._foreach_copy_([gradient.view(-1) for gradient in gradients], parts)


def _replicated(model: nn.Module, world: World) -> DDP:
    # Every rank has loaded or seeded the same weights, so none need be sent.
    replicated = DDP(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)
    if dist.get_backend() == "mpi":  # torch's own
        replicated.register_comm_hook(None, reduce_bucket)
    return replicated
