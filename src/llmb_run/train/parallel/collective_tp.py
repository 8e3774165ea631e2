"""The same plan as in dtensor_tp, with plain collectives, for XLA, which has no DTensor."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from llmb_run.train.parallel.plan import Plan, local_ids, planned
from llmb_run.train.world import World


@dataclass(frozen=True)
class Groups:
    """A group is None where it would have one member."""

    tensor: dist.ProcessGroup | None
    data: dist.ProcessGroup | None
    index: int
    size: int


@dataclass(frozen=True)
class Split:
    """A parameter is part `index` of `parts` equal ones along `dim`."""

    dim: int
    index: int
    parts: int


def new_groups(world: World, size: int) -> Groups:
    grid = torch.arange(world.size).view(-1, size)
    tensor, data = _own_group(world, grid.tolist()), _own_group(world, grid.T.tolist())
    return Groups(tensor, data, world.rank % size, size)


def _own_group(world: World, rows: list[list[int]]) -> dist.ProcessGroup | None:
    """Every rank takes part in making each row's group."""
    if len(rows[0]) == 1:
        return None
    # XLA compiles one program for all ranks, which must name every group. Only torch_xla's own
    # dist.new_group passes them on; without them, each collective runs over the whole world.
    options = {"xla_pg_options": {"mesh": rows}} if world.backend == "xla" else None
    own: Any = None
    for row in rows:
        group = dist.new_group(row, timeout=world.timeout, pg_options=options)
        if world.rank in row:
            own = group
    return cast(dist.ProcessGroup, own)


def split_of(parameter: torch.Tensor) -> Split | None:
    return getattr(parameter, "own_part", None)


def apply_plan(model: nn.Module, plan: Plan, groups: Groups) -> None:
    if groups.tensor is None:
        return
    for module, style in planned(model, plan):
        if style == "gather":
            module.register_forward_pre_hook(lambda _, args: (_Gather.apply(args[0], groups),))
        elif style == "column":
            _split(module, groups, weight=0, bias=0)
        elif style == "row":
            _split(module, groups, weight=1)
            module.forward = partial(_row_forward, module, groups)
        elif style == "lookup":
            _split(module, groups, weight=0)
            module.forward = partial(_lookup_forward, module, groups)
    model.cross_entropy = partial(_cross_entropy, groups)  # type: ignore[assignment]


def reduce_gradients(model: nn.Module, groups: Groups) -> None:
    for parameter in model.parameters():
        assert parameter.grad is not None
        # A whole parameter has seen only this rank's slice of the sequence.
        if groups.tensor and not split_of(parameter):
            dist.all_reduce(parameter.grad, group=groups.tensor)
        if groups.data:
            dist.all_reduce(parameter.grad.div_(groups.data.size()), group=groups.data)


def _split(module: nn.Module, groups: Groups, **dims: int) -> None:
    for name, dim in dims.items():
        if (whole := getattr(module, name, None)) is not None:
            part = nn.Parameter(whole.chunk(groups.size, dim)[groups.index].contiguous())
            part.own_part = Split(dim, groups.index, groups.size)  # type: ignore[attr-defined]
            setattr(module, name, part)


def _row_forward(layer: Any, groups: Groups, x: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = _Scatter.apply(functional.linear(x, layer.weight), groups)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def _lookup_forward(table: Any, groups: Groups, ids: torch.Tensor) -> torch.Tensor:
    own, is_here = local_ids(ids, len(table.weight), groups.index)
    found: torch.Tensor = _Scatter.apply(
        functional.embedding(own, table.weight) * is_here.unsqueeze(-1), groups
    )
    return found


def _cross_entropy(
    groups: Groups, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """Each rank has the logits of its part of the vocabulary, and never sees the others'."""
    logits = functional.linear(hidden, weight).float()
    highest = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(highest, dist.ReduceOp.MAX, groups.tensor)
    logits = logits - highest
    own, is_here = local_ids(labels, len(weight), groups.index)
    target = logits.gather(-1, own.unsqueeze(-1)).squeeze(-1) * is_here
    total, target = _Sum.apply(torch.stack([logits.exp().sum(-1), target]), groups)
    loss: torch.Tensor = (total.log() - target).sum()
    return loss


def _gathered(x: torch.Tensor, groups: Groups) -> torch.Tensor:
    own = x.transpose(0, 1).contiguous()
    whole = own.new_empty(len(own) * groups.size, *own.shape[1:])
    dist.all_gather_into_tensor(whole, own, groups.tensor)
    return whole.transpose(0, 1)


def _scattered(x: torch.Tensor, groups: Groups) -> torch.Tensor:
    whole = x.transpose(0, 1).contiguous()
    own = whole.new_empty(len(whole) // groups.size, *whole.shape[1:])
    dist.reduce_scatter_tensor(own, whole, group=groups.tensor)
    return own.transpose(0, 1)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, groups: Groups) -> torch.Tensor:
        context.groups = groups
        return _gathered(x, groups)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _scattered(gradients[0], context.groups), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, groups: Groups) -> torch.Tensor:
        context.groups = groups
        return _scattered(x, groups)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _gathered(gradients[0], context.groups), None


class _Sum(torch.autograd.Function):
    """Every rank goes on with the same sum, so each already has the whole gradient."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, groups: Groups) -> torch.Tensor:
        total = x.clone()
        dist.all_reduce(total, group=groups.tensor)
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None
