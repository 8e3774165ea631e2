"""A mixture-of-experts layer: routes the tokens and combines the experts' outputs."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from llmb_run.contract.model.architecture import Architecture
from llmb_run.train.models.experts import Experts
from llmb_run.train.models.permutation import Permutation
from llmb_run.train.parallel.plan import shared_weight


class Mixture(nn.Module):
    """Sends each token to its experts, and sums their outputs using the router's weights.

    With balanced routing, tokens are assigned to experts round-robin. The router still supplies the
    weights and is trained, and all rows are still sent, but none need sorting or counting.
    """

    def __init__(self, architecture: Architecture, is_balanced: bool) -> None:
        super().__init__()
        shape = architecture.shape
        self.router = nn.Linear(shape.hidden, shape.experts, bias=False)
        self.experts = Experts(shape)
        self._count = shape.experts
        self._active = shape.active_experts
        self._is_balanced = is_balanced
        self._normalises = architecture.normalises_routing

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, parts, orders, counts = self.dispatch(x)
        return self.combine(self.experts(*parts, counts=counts), orders, weights).view_as(x)

    def dispatch(
        self, x: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor], list[Permutation], torch.Tensor | None]:
        """Copy each token once for each of its experts, in the order that `Experts` takes.

        Returns the router's weights, and for each part its rows, their order and their counts.
        """
        tokens = x.flatten(0, 1)
        weights, chosen = self._route(tokens, length=x.shape[1])
        is_even = self._is_balanced and x.shape[1] * self._active % self._count == 0
        rounds = chosen.numel() // self._count
        # Two halves, so that one's all-to-all overlaps the other's matmuls.
        can_halve = len(tokens) % 2 == 0 and not (is_even and rounds % 2)
        pieces = 2 if self.experts.ranks > 1 and can_halve else 1
        counts = None
        if is_even:
            sizes = (rounds // pieces, self.experts.ranks, self.experts.local_count)
            orders = [Permutation.transposing(*sizes, x.device)] * pieces
        else:
            choices = chosen.view(pieces, -1)
            # Not bincount, which would wait for the device.
            counts = choices.new_zeros(pieces, self._count)
            counts = counts.scatter_add(1, choices, torch.ones_like(choices))
            # A radix sort makes a pass for each byte of its keys.
            keys = choices.to(torch.int16 if self._count <= 2**15 else torch.int32)
            orders = [Permutation.from_sources(part.argsort(stable=True)) for part in keys]
        pairs = zip(orders, tokens.chunk(pieces), strict=True)
        return weights, [order.apply(part, self._active) for order, part in pairs], orders, counts

    def combine(
        self, outputs: Sequence[torch.Tensor], orders: Sequence[Permutation], weights: torch.Tensor
    ) -> torch.Tensor:
        """Return each token's weighted sum of its experts' outputs."""
        mixed = []
        for rows, order, shares in zip(outputs, orders, weights.chunk(len(outputs)), strict=True):
            by_token = order.inverse().apply(rows).unflatten(0, (-1, self._active))
            mixed.append((by_token * shares.to(rows.dtype).unsqueeze(2)).sum(1))
        return torch.cat(mixed)

    def _route(self, tokens: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weights and the indices of each token's experts."""
        logits = functional.linear(tokens, shared_weight(self.router.weight))
        if self._is_balanced:
            turns = torch.arange(length * self._active, device=tokens.device) % self._count
            chosen = turns.view(length, self._active).repeat(len(tokens) // length, 1)
        else:
            chosen = logits.topk(self._active).indices
        if self._normalises:
            return logits.gather(1, chosen).softmax(-1, dtype=torch.float32), chosen
        return logits.softmax(-1, dtype=torch.float32).gather(1, chosen), chosen
