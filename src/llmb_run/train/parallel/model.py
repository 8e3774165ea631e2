"""The model in the form in which it trains, whatever wrappers went around it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

from llmb_run.contract.params.training import TrainParams
from llmb_run.train.parallel import collective_tp
from llmb_run.train.world import World


@dataclass(frozen=True)
class ParallelModel:
    """A placed and sharded model, with one interface for DDP, FSDP and tensor parallelism."""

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
        """Wrap a micro-batch's passes, so that gradients are reduced when they should be."""
        defer_sync = not is_last and (self.params.keep_unsharded or isinstance(self.model, DDP))
        with ExitStack() as stack:
            if isinstance(self.model, FSDPModule):
                self.model.set_requires_gradient_sync(not defer_sync)
                self.model.set_reshard_after_backward(is_last or not self.params.keeps_weights)
            elif defer_sync and isinstance(self.model, DDP | FSDP):
                stack.enter_context(self.model.no_sync())
            yield
        if is_last and torch.is_grad_enabled():
            if self.collectives:
                collective_tp.reduce_gradients(self.model, self.collectives)
            if self.replicated:
                _average_gradients(self.replicated, self.world)

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        """Run the forward pass, and return the summed loss of the supervised tokens."""
        with ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(self.world.device.type, self.autocast))
            loss: torch.Tensor = self.model(**batch)
        return loss

    @property
    def data_ranks(self) -> int:
        """The number of data-parallel replicas."""
        return self.world.size // self.params.tensor_parallel

    @property
    def has_flat_shards(self) -> bool:
        """Whether the trained weights are slices of FSDP's flat tensors."""
        return isinstance(self.model, FSDP) and not self.replicated

    def copies(self, parameter: nn.Parameter) -> int:
        """How many ranks hold the same values of this parameter as this one."""
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            shards = math.prod(
                mesh.size(axis)
                for axis, placement in enumerate(parameter.placements)
                if not placement.is_replicate()
            )
            return self.world.size // shards
        if self.has_flat_shards:
            return 1
        return self.data_ranks if collective_tp.split_of(parameter) else self.world.size


def _average_gradients(parameters: Sequence[nn.Parameter], world: World) -> None:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    bucket = torch.cat([gradient.flatten() for gradient in gradients]).div_(world.size)
    dist.all_reduce(bucket)
    parts = bucket.split([gradient.numel() for gradient in gradients])
    torch._foreach_copy_([gradient.view(-1) for gradient in gradients], parts)
