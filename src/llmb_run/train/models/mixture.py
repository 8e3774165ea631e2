"""A mixture of experts in place of a block's MLP, whose experts may be spread over ranks."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from llmb_run.contract.architecture import Architecture
from llmb_run.contract.shape import Shape
from llmb_run.train.parallel.all_to_all import all_to_all
from llmb_run.train.parallel.plan import shared_weight


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate) * up


class GroupedLinear(nn.Module):
    """One linear layer for each expert, as a single matmul.

    Their matrices lie one below the other, so they are sharded, drawn and saved as any other is.
    """

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts * outputs, inputs))

    def forward(self, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """`x` is sorted by expert, and `ends` says where each of this rank's experts' rows end."""
        weight = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        return functional.grouped_mm(x, weight.unflatten(0, (len(ends), -1)).mT, offs=ends)


class Experts(nn.Module):
    """The SwiGLU networks of a block's experts, or of this rank's share of them."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate = GroupedLinear(shape.experts, shape.hidden, shape.mlp)
        self.up = GroupedLinear(shape.experts, shape.hidden, shape.mlp)
        self.out = GroupedLinear(shape.experts, shape.mlp, shape.hidden)
        self.activation: Callable[..., torch.Tensor] = swiglu

    def forward(self, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        inner = self.activation(self.gate(x, ends), self.up(x, ends))
        output: torch.Tensor = self.out(inner, ends)
        return output


class Mixture(nn.Module):
    """Sends each token through its experts, and adds their outputs up by the router's weights.

    With balanced routing the tokens take the experts in turn. The router still gives the weights,
    and trains, so only the load differs from learned routing.
    """

    def __init__(self, architecture: Architecture, is_balanced: bool) -> None:
        super().__init__()
        shape = architecture.shape
        self.router = nn.Linear(shape.hidden, shape.experts, bias=False)
        self.experts = Experts(shape)
        # The ranks over which the experts are spread. None where this one has them all.
        self.group: dist.ProcessGroup | None = None
        self._count = shape.experts
        self._active = shape.active_experts
        self._is_balanced = is_balanced
        self._normalises = architecture.normalises_routing

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self._route(tokens, length=x.shape[1])
        choices = chosen.flatten()
        # Not bincount, which would wait for the device.
        counts = choices.new_zeros(self._count).scatter_add_(0, choices, torch.ones_like(choices))
        order = choices.argsort(stable=True)
        routed = tokens.new_empty(len(order), tokens.shape[1])
        routed[order.argsort().view_as(chosen)] = tokens.unsqueeze(1)

        if self.group is None:
            outputs = self.experts(routed, counts)
        else:
            is_even = self._is_balanced and x.shape[1] * self._active % self._count == 0
            outputs = self._on_their_ranks(routed, counts, self.group, is_even)
        by_token = _moved(outputs, order).unflatten(0, (-1, self._active))
        mixed: torch.Tensor = weights.to(x.dtype).unsqueeze(1) @ by_token
        return mixed.view_as(x)

    def _route(self, tokens: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and the numbers of each token's experts."""
        logits = functional.linear(tokens, shared_weight(self.router.weight))
        if self._is_balanced:
            turns = torch.arange(length * self._active, device=tokens.device) % self._count
            chosen = turns.view(length, self._active).repeat(len(tokens) // length, 1)
        else:
            chosen = logits.topk(self._active).indices
        if self._normalises:
            return logits.gather(1, chosen).softmax(-1, dtype=torch.float32), chosen
        return logits.softmax(-1, dtype=torch.float32).gather(1, chosen), chosen

    def _on_their_ranks(
        self, routed: torch.Tensor, counts: torch.Tensor, group: dist.ProcessGroup, is_even: bool
    ) -> torch.Tensor:
        """Send the rows to their experts' ranks, and return the outputs in the same order."""
        ranks = group.size()
        arriving = counts
        sent = received = None
        if not is_even:  # the host must then wait for the counts
            arriving = torch.empty_like(counts)
            dist.all_to_all_single(arriving, counts, group=group)
            sent, received = torch.stack([counts, arriving]).view(2, ranks, -1).sum(-1).tolist()
        rows = all_to_all(routed, group, received, sent)

        # They arrive sorted by rank, and the matmul needs them by expert.
        local_experts = torch.arange(self._count // ranks, device=rows.device).repeat(ranks)
        order = local_experts.repeat_interleave(arriving, output_size=len(rows)).argsort(
            stable=True
        )
        rows = _moved(rows, order.argsort())
        rows = _moved(self.experts(rows, arriving.view(ranks, -1).sum(0)), order)
        return all_to_all(rows, group, sent, received)


def _moved(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Put each row in its place. Unlike a gather's, the backward pass needs no atomic additions."""
    moved = torch.empty_like(rows)
    moved[places] = rows
    return moved
