"""Tensor, sequence and loss parallelism by plain collectives, for XLA, which has no DTensor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional

from llmb_run.train.parallel.mesh import group_of_rank
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.parallel.plan import Plan, embed_in_shard, local_ids, local_shard, planned
from llmb_run.train.world import World


@dataclass(frozen=True)
class Groups:
    """This rank's tensor-parallel and data-parallel groups. A group of one rank is None."""

    tensor: dist.ProcessGroup | None
    data: dist.ProcessGroup | None
    # This rank's index in the tensor-parallel group, and that group's size.
    index: int
    size: int


@dataclass(frozen=True)
class Split:
    """How a parameter is split: it is part `index` of `parts` equal ones along `dim`."""

    dim: int
    index: int
    parts: int


def new_groups(world: World, size: int) -> Groups:
    """Make the groups for tensor parallelism over `size` consecutive ranks."""
    grid = torch.arange(world.size).view(-1, size)
    tensor = group_of_rank(world, grid.tolist())
    data = group_of_rank(world, grid.T.tolist())
    return Groups(tensor, data, world.rank % size, size)


def split_of(parameter: torch.Tensor) -> Split | None:
    """Return how `apply_plan` has split this parameter, or None if it has not."""
    return getattr(parameter, "tp_split", None)


def apply_plan(model: nn.Module, plan: Plan, groups: Groups) -> None:
    """Split the model's modules and its loss over the tensor-parallel group, as the plan says."""
    if groups.tensor is None:
        return
    for module, style in planned(model, plan):
        if style == "gather":
            module.register_forward_pre_hook(lambda _, args: (_gather(args[0], groups),))
        elif style == "column":
            _split(module, groups, weight=0, bias=0)
        elif style == "row":
            _split(module, groups, weight=1)
            module.forward = partial(_row_forward, module, groups)
        elif style == "lookup":
            _split(module, groups, weight=0)
            module.forward = partial(_lookup_forward, module, groups)
    model.cross_entropy = partial(_cross_entropy, groups)  # type: ignore[assignment]


@dataclass(kw_only=True)
class CollectiveModel(ParallelModel):
    """A model that `apply_plan` has split. It has no DDP wrapper and reduces its own gradients."""

    groups: Groups

    def copies(self, parameter: nn.Parameter) -> int:
        return self.layout.data_ranks if split_of(parameter) else self.world.size

    def to_checkpoint(self, values: Any, parameter_name: str | None = None) -> Any:
        """Wrap the split tensors as DTensors, so that they can be loaded in another layout."""
        grid = torch.arange(self.world.size).view(-1, self.layout.tp)
        mesh = DeviceMesh("cpu", grid, _init_backend=False)
        parameters = dict(self.model.named_parameters())
        shards = {name: value.cpu() for name, value in values.items()}
        for name, shard in shards.items():
            split = split_of(parameters[parameter_name or name])
            if split and shard.dim() > 0:
                shards[name] = DTensor.from_local(shard, mesh, [Replicate(), Shard(split.dim)])
        return shards

    def from_checkpoint(self, values: Any) -> Any:
        return {name: local_shard(value) for name, value in values.items()}

    def _reduce_gradients(self) -> None:
        """Sum the gradients within the tensor-parallel group, and average them over replicas."""
        groups = self.groups
        for parameter in self.model.parameters():
            assert parameter.grad is not None
            # An unsplit parameter has seen only this rank's slice of the sequence.
            if groups.tensor and not split_of(parameter):
                dist.all_reduce(parameter.grad, group=groups.tensor)
            if groups.data:
                dist.all_reduce(parameter.grad.div_(groups.data.size()), group=groups.data)


def _split(module: nn.Module, groups: Groups, **dims: int) -> None:
    for name, dim in dims.items():
        if (whole := getattr(module, name, None)) is not None:
            part = nn.Parameter(whole.chunk(groups.size, dim)[groups.index].contiguous())
            part.tp_split = Split(dim, groups.index, groups.size)  # type: ignore[attr-defined]
            setattr(module, name, part)


def _row_forward(layer: Any, groups: Groups, x: torch.Tensor) -> torch.Tensor:
    output = _scatter(functional.linear(x, layer.weight), groups)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def _lookup_forward(table: Any, groups: Groups, ids: torch.Tensor) -> torch.Tensor:
    return _scatter(embed_in_shard(ids, table.weight, groups.index), groups)


def _cross_entropy(
    groups: Groups, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """Return the summed loss. Each rank computes only the logits of its vocabulary shard."""
    logits = functional.linear(hidden, weight).float()
    max_logit = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(max_logit, dist.ReduceOp.MAX, groups.tensor)
    logits = logits - max_logit
    rows, in_shard = local_ids(labels, len(weight), groups.index)
    target = logits.gather(-1, rows.unsqueeze(-1)).squeeze(-1) * in_shard
    sums = torch.stack([logits.exp().sum(-1), target])
    # All ranks continue with the same sums, so each already has the whole gradient.
    total, target = _Collective.apply(sums, groups, _all_reduce, lambda gradient, _: gradient)
    loss: torch.Tensor = (total.log() - target).sum()
    return loss


def _gather(x: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Gather the whole sequence from the ranks' slices."""
    whole: torch.Tensor = _Collective.apply(x, groups, _all_gather, _reduce_scatter)
    return whole


def _scatter(x: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Sum the ranks' partial results, and give each rank its slice of the sequence."""
    shard: torch.Tensor = _Collective.apply(x, groups, _reduce_scatter, _all_gather)
    return shard


def _all_gather(x: torch.Tensor, groups: Groups) -> torch.Tensor:
    shard = x.transpose(0, 1).contiguous()
    whole = shard.new_empty(len(shard) * groups.size, *shard.shape[1:])
    dist.all_gather_into_tensor(whole, shard, groups.tensor)
    return whole.transpose(0, 1)


def _reduce_scatter(x: torch.Tensor, groups: Groups) -> torch.Tensor:
    whole = x.transpose(0, 1).contiguous()
    shard = whole.new_empty(len(whole) // groups.size, *whole.shape[1:])
    dist.reduce_scatter_tensor(shard, whole, group=groups.tensor)
    return shard.transpose(0, 1)


def _all_reduce(x: torch.Tensor, groups: Groups) -> torch.Tensor:
    total = x.clone()
    dist.all_reduce(total, group=groups.tensor)
    return total


_Transfer = Callable[[torch.Tensor, Groups], torch.Tensor]


class _Collective(torch.autograd.Function):
    """Runs one collective in the forward pass, and its counterpart in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, groups: Groups, forward: _Transfer, backward: _Transfer
    ) -> torch.Tensor:
        ctx.groups, ctx.counterpart = groups, backward
        return forward(x, groups)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.counterpart(gradients[0], ctx.groups), None, None, None
