"""Reorders rows with a gather in both passes, since a scatter is far slower on a GPU."""

from typing import Any, NamedTuple

import torch


class Permutation(NamedTuple):
    """An order of rows, with its inverse."""

    # For each new row, the old one that it comes from.
    sources: torch.Tensor
    # For each old row, the new one that it becomes.
    places: torch.Tensor

    @classmethod
    def from_sources(cls, sources: torch.Tensor) -> "Permutation":
        numbers = torch.arange(len(sources), device=sources.device)
        return cls(sources, torch.empty_like(sources).scatter(0, sources, numbers))

    @classmethod
    def transposing(cls, outer: int, middle: int, inner: int, device: Any) -> "Permutation":
        """Return the permutation that swaps the first two of these three axes."""
        numbers = torch.arange(outer * middle * inner, device=device)
        return cls(
            numbers.view(outer, middle, inner).transpose(0, 1).flatten(),
            numbers.view(middle, outer, inner).transpose(0, 1).flatten(),
        )

    def inverse(self) -> "Permutation":
        return Permutation(self.places, self.sources)

    def apply(self, rows: torch.Tensor, repeats: int = 1) -> torch.Tensor:
        """Repeat each row `repeats` times, and reorder the result."""
        moved: torch.Tensor = _Gather.apply(rows, self.sources // repeats, self.places, repeats)
        return moved


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sources: torch.Tensor, places: torch.Tensor, repeats: int
    ) -> torch.Tensor:
        ctx.save_for_backward(places)
        ctx.repeats = repeats
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        [places] = ctx.saved_tensors
        gradient = gradient.index_select(0, places)
        if ctx.repeats > 1:
            gradient = gradient.unflatten(0, (-1, ctx.repeats)).sum(1)
        return gradient, None, None, None
