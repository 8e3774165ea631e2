"""One interface for training a model, whatever it is wrapped in."""

import math
from collections.abc import Callable, Iterator, Sequence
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

from llmb_run.contract.model.layout import Layout
from llmb_run.contract.params.training import TrainParams
from llmb_run.train.data.order import MicroBatch, StepData, on_device
from llmb_run.train.device import end_graph
from llmb_run.train.monitoring.progress import RankProgress
from llmb_run.train.parallel.plan import local_shard
from llmb_run.train.world import World


@dataclass(kw_only=True)
class ParallelModel:
    """A placed and sharded model, which runs its own forward and backward passes."""

    model: nn.Module
    params: TrainParams
    world: World
    # This rank's blocks, without their wrappers.
    blocks: Sequence[nn.Module]
    # None if the weights are already in the compute dtype.
    autocast: torch.dtype | None = None
    # Trained weights that FSDP leaves whole on every rank, and whose gradients we reduce.
    replicated: Sequence[nn.Parameter] = ()
    # Each block's mixture of experts, if it has one.
    mixtures: Sequence[Any] = ()

    @property
    def layout(self) -> Layout:
        return self.params.layout_at(self.world.size)

    def accumulate(
        self, step: StepData, scaled: Callable[[torch.Tensor], torch.Tensor], progress: RankProgress
    ) -> torch.Tensor:
        """Accumulate the gradient of the step's mean loss, scaled by `scaled`, in the model.

        Returns this rank's share of the summed loss.
        """
        layout = self.layout
        # Gradients are averaged over ranks, but the mean that we want is over tokens.
        weight = layout.data_ranks * layout.cp / step.supervised_tokens
        total = self._backward_passes(
            step.micro_batches, lambda loss: scaled(loss * weight), progress
        )
        if self.mixtures and layout.ep != layout.tp:
            # The experts' gradients were averaged over tp / ep times as many ranks as the others.
            gradients = [
                local_shard(weight.grad)
                for mixture in self.mixtures
                for weight in mixture.experts.parameters()
            ]
            torch._foreach_mul_(gradients, layout.tp / layout.ep)
        return total / layout.tp

    def evaluate(self, batches: Sequence[MicroBatch], progress: RankProgress) -> torch.Tensor:
        """Return this rank's share of a global batch's summed loss, without dropout."""
        self.model.eval()
        with torch.no_grad():
            total = self._forward_passes(batches, progress)
        self.model.train()
        return total / self.layout.tp

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        """Wrap a micro-batch's passes, so that gradients are reduced when they should be."""
        defer_sync = not is_last and (self.params.keep_unsharded or isinstance(self.model, DDP))
        with ExitStack() as stack:
            if isinstance(self.model, FSDPModule):
                self.model.set_requires_gradient_sync(not defer_sync)
                if self.layout.dp_replicate > 1:
                    self.model.set_requires_all_reduce(is_last)
                self.model.set_reshard_after_backward(is_last or not self.params.keeps_weights)
            elif defer_sync and isinstance(self.model, DDP | FSDP):
                stack.enter_context(self.model.no_sync())
            yield
        if is_last and torch.is_grad_enabled():
            self._reduce_gradients()

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        """Run the forward pass, and return the summed loss of the supervised tokens."""
        with ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(self.world.device.type, self.autocast))
            loss: torch.Tensor = self.model(**batch)
        return loss

    @property
    def has_flat_shards(self) -> bool:
        """Whether the trained weights are slices of FSDP's flat tensors."""
        return isinstance(self.model, FSDP) and not self.replicated

    def copies(self, parameter: nn.Parameter) -> int:
        """Return the number of ranks that hold the same values of this parameter as this one."""
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            shards = math.prod(
                mesh.size(axis)
                for axis, placement in enumerate(parameter.placements)
                if not placement.is_replicate()
            )
            return self.layout.stage_ranks // shards
        return 1 if self.has_flat_shards else self.world.size

    def to_checkpoint(self, values: Any, parameter_name: str | None = None) -> Any:
        """Return tensors in the form in which a checkpoint stores them.

        `values` holds the weights by name, or the optimizer state of the weight `parameter_name`.
        """
        return values

    def from_checkpoint(self, values: Any) -> Any:
        """Undo `to_checkpoint`."""
        return values

    def _reduce_gradients(self) -> None:
        """Average the gradients that DDP and FSDP do not, after a step's last backward pass."""
        if not self.replicated:
            return
        gradients = [weight.grad for weight in self.replicated if weight.grad is not None]
        bucket = torch.cat([gradient.flatten() for gradient in gradients]).div_(self.world.size)
        dist.all_reduce(bucket)
        parts = bucket.split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_([gradient.view(-1) for gradient in gradients], parts)

    def _backward_passes(
        self,
        batches: Sequence[MicroBatch],
        weighted: Callable[[torch.Tensor], torch.Tensor],
        progress: RankProgress,
    ) -> torch.Tensor:
        device = self.world.device
        total = torch.zeros((), device=device)
        for index, batch in enumerate(batches, 1):
            with self.micro_batch(is_last=index == len(batches)):
                loss = self.loss(on_device(batch, device))
                progress.advance()
                weighted(loss).backward()
            total += loss.detach()
            end_graph(device)
            progress.advance()
        return total

    def _forward_passes(
        self, batches: Sequence[MicroBatch], progress: RankProgress
    ) -> torch.Tensor:
        device = self.world.device
        total = torch.zeros((), device=device)
        for batch in batches:
            with self.micro_batch(is_last=True):
                total += self.loss(on_device(batch, device))
            end_graph(device)
            progress.advance()
        return total
