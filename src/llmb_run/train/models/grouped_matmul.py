"""Reordering rows, and multiplying each by its expert's matrix."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from llmb_run.contract.hardware import AMD, NVIDIA, has_grouped_matmul


class Grouping(Protocol):
    """Which rows belong to which expert."""

    def product(self, rows: Tensor, matrices: Tensor, total: Tensor | None = None) -> Tensor:
        """Multiply each row by its expert's matrix, keeping the order of the rows."""

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        """For each expert, multiply its rows of `left`, transposed, by its rows of `right`."""


@dataclass(frozen=True)
class Interleaved:
    """Rows assigned to experts round-robin. A strided batched matmul reads them in place."""

    experts: int

    def product(self, rows: Tensor, matrices: Tensor, total: Tensor | None = None) -> Tensor:
        if total is None:
            total = rows.new_empty(rows.shape[0], matrices.shape[2])
            torch.bmm(self._by_expert(rows), matrices, out=self._by_expert(total))
        else:
            self._by_expert(total).baddbmm_(self._by_expert(rows), matrices)
        return total

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        factors = self._by_expert(left).mT, self._by_expert(right)
        return torch.bmm(*factors) if total is None else total.baddbmm_(*factors)

    def _by_expert(self, rows: Tensor) -> Tensor:
        return rows.view(-1, self.experts, rows.shape[1]).transpose(0, 1)


@dataclass(frozen=True)
class Sorted:
    """Rows sorted by expert. `ends`, on the device, has the end of each expert's rows."""

    ends: Tensor

    @staticmethod
    def has_kernel(rows: Tensor) -> bool:
        """Whether torch has a grouped matmul kernel for these rows.

        Without one, torch would copy `ends` to the host, and wait for the device, in every call.
        """
        if not rows.is_cuda:
            return True
        major, _ = torch.cuda.get_device_capability(rows.device)
        dtype = "bf16" if rows.dtype == torch.bfloat16 else str(rows.dtype)
        return has_grouped_matmul(AMD if torch.version.hip else NVIDIA, major, dtype)

    def product(self, rows: Tensor, matrices: Tensor, total: Tensor | None = None) -> Tensor:
        product = functional.grouped_mm(rows, matrices, offs=self.ends)
        return product if total is None else total.add_(product)

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        return self.product(left.T, right, total)


@dataclass(frozen=True)
class Counted:
    """Rows sorted by expert, with the counts on the host. Each expert gets its own matmul."""

    counts: list[int]

    def product(self, rows: Tensor, matrices: Tensor, total: Tensor | None = None) -> Tensor:
        output = rows.new_empty(rows.shape[0], matrices.shape[2]) if total is None else total
        for out, part, matrix in zip(
            output.split(self.counts), rows.split(self.counts), matrices, strict=True
        ):
            out.addmm_(part, matrix, beta=0 if total is None else 1)
        return output

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        size = (len(self.counts), left.shape[1], right.shape[1])
        output = left.new_empty(size) if total is None else total
        for out, first, second in zip(
            output, left.split(self.counts), right.split(self.counts), strict=True
        ):
            out.addmm_(first.T, second, beta=0 if total is None else 1)
        return output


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
