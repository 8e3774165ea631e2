"""Multiplying each row by its own expert's matrix, for each way in which the rows can lie.

Autograd does not follow these. With `total`, a product is added to that in place.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional


class Grouping(Protocol):
    """Which rows belong to which expert."""

    def product(self, rows: Tensor, matrices: Tensor, total: Tensor | None = None) -> Tensor:
        """Each row times its expert's matrix, in the order of the rows."""

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        """For each expert, its rows of `left`, transposed, times its rows of `right`."""


@dataclass(frozen=True)
class Interleaved:
    """The rows take the experts in turn. A strided batched matmul reads them where they lie."""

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
    """The rows are sorted by expert, and `ends` says, on the device, where each one's end."""

    ends: Tensor

    @staticmethod
    def has_kernel(rows: Tensor) -> bool:
        """torch has one only for bf16 on Hopper and Blackwell.

        On other GPUs it would read `ends` back, and so wait for the device, in every call.
        """
        if not rows.is_cuda:
            return True
        major, _ = torch.cuda.get_device_capability(rows.device)
        return rows.dtype == torch.bfloat16 and major in (9, 10) and not torch.version.hip

    def product(self, rows: Tensor, matrices: Tensor, total: Tensor | None = None) -> Tensor:
        product = functional.grouped_mm(rows, matrices, offs=self.ends)
        return product if total is None else total.add_(product)

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        return self.product(left.T, right, total)


@dataclass(frozen=True)
class Counted:
    """The rows are sorted by expert, and the host knows how many each has. Each gets a matmul."""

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
