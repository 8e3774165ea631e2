"""Turning a plain model into the one that trains. The order of the steps matters."""

from collections.abc import Callable, Iterator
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
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from llmb_run.contract.training import TrainParams
from llmb_run.train import collective_tp, dtensor_tp
from llmb_run.train.device import TORCH_DTYPES
from llmb_run.train.mpi import reduce_bucket
from llmb_run.train.world import World


class Blueprint(Protocol):
    """A model whose weights are not yet on the device, with any adapters already in it."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def blocks(self) -> nn.ModuleList: ...

    @property
    def plan(self) -> dtensor_tp.Plan: ...

    def use_fp8(self) -> None: ...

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

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        """Around the forward and backward passes."""
        defer = not is_last and (self.params.keep_unsharded or isinstance(self.model, DDP))
        with ExitStack() as stack:
            if isinstance(self.model, FSDPModule):
                self.model.set_requires_gradient_sync(not defer)
                self.model.set_reshard_after_backward(not defer)
            elif defer and isinstance(self.model, DDP | FSDP):
                stack.enter_context(self.model.no_sync())
            if self.params.tensor_parallel > 1 and not self.collectives:
                stack.enter_context(loss_parallel())
            yield
        if is_last and self.collectives and torch.is_grad_enabled():
            collective_tp.reduce_gradients(self.model, self.collectives)

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        with ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(self.world.device.type, self.autocast))
            loss: torch.Tensor = self.model(**batch)
        return loss

    @property
    def data_ranks(self) -> int:
        return self.world.size // self.params.tensor_parallel

    def copies(self, parameter: nn.Parameter) -> int:
        """How many ranks hold the same values of this parameter as this one."""
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            shards = [
                mesh.size(n) for n, p in enumerate(parameter.placements) if not p.is_replicate()
            ]
            return self.world.size // int(torch.Size(shards).numel())
        if isinstance(self.model, FSDP):
            return 1
        return self.data_ranks if collective_tp.split_of(parameter) else self.world.size


def parallelize(blueprint: Blueprint, params: TrainParams, dtype: str, world: World) -> Parallel:
    model, blocks = blueprint.model, blueprint.blocks
    compute = TORCH_DTYPES[params.compute_dtype(dtype)]
    if dtype == "fp8":
        blueprint.use_fp8()

    groups, mesh = None, None
    if params.plain_collectives:
        groups = collective_tp.new_groups(world, params.tensor_parallel)
        collective_tp.apply_plan(model, blueprint.plan, groups)
    elif params.strategy == "fsdp2":
        shape = (world.size // params.tensor_parallel, params.tensor_parallel)
        mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("dp", "tp"))
        if params.tensor_parallel > 1:
            dtensor_tp.apply_plan(model, blueprint.plan, mesh["tp"])

    # Block by block, so that no rank ever holds more than one of them whole.
    shard = _sharder(params, compute, world, mesh)
    for index, block in enumerate(blocks):
        blueprint.place(block)
        if params.gradient_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if params.compile:
            block.forward = torch.compile(block.forward)
        blocks[index] = shard(block) if shard else block
    blueprint.place(model)
    model = shard(model) if shard else model
    blueprint.initialise()

    if params.strategy == "ddp" and world.size > 1 and not groups:
        model = _replicated(model, world)
    mixed = compute != torch.float32 and params.master_weights and not shard
    return Parallel(model.train(), params, world, compute if mixed else None, groups)


def _sharder(
    params: TrainParams, compute: torch.dtype, world: World, mesh: DeviceMesh | None
) -> Callable[[nn.Module], nn.Module] | None:
    reduce = torch.float32 if params.master_weights else compute
    if mesh:
        return partial(
            cast(Callable[..., nn.Module], fully_shard),
            mesh=mesh["dp"],
            mp_policy=MixedPrecisionPolicy(compute, reduce),
            reshard_after_forward=False if params.keep_unsharded else None,
        )
    # With one rank there is nothing to shard, and FSDP fails on tied, frozen weights.
    if params.strategy == "ddp" or world.size == 1:
        return None
    mixed = MixedPrecision(compute, reduce, cast_forward_inputs=True)
    precision = mixed if compute != torch.float32 else None
    unit = partial(FSDP, device_id=world.device, use_orig_params=True, mixed_precision=precision)

    def shard(part: nn.Module) -> nn.Module:
        if not all(parameter.requires_grad for parameter in part.parameters()):
            _wrap_adapters(part, unit)
        return unit(part)

    return shard


def _wrap_adapters(part: nn.Module, unit: Callable[[nn.Module], nn.Module]) -> None:
    """An FSDP unit has one dtype, and keeps a gradient for all of itself if any of it trains."""
    for name, child in part.named_children():
        if isinstance(child, FSDP):
            continue
        if any(parameter.requires_grad for parameter in child.parameters(recurse=False)):
            part.add_module(name, unit(child))
        else:
            _wrap_adapters(child, unit)


def _replicated(model: nn.Module, world: World) -> DDP:
    # Every rank has loaded or seeded the same weights, so none need be sent.
    replicated = DDP(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)
    if world.backend == "mpi" and dist.is_mpi_available():
        replicated.register_comm_hook(None, reduce_bucket)
    return replicated
