"""The output layer and its loss, without ever holding all the logits."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial
from torch.nn import functional

from llmb_run.contract.params.training import LOGITS_PER_CHUNK
from llmb_run.train.parallel.plan import local_ids

# Tensor cores want the sides of a half-precision matrix to be multiples of this.
_ALIGNMENT = 8


def chunked_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, compiled: bool = False
) -> torch.Tensor:
    """The sum of cross_entropy(hidden @ weight.T, labels).

    Under tensor parallelism, `hidden` is whole on each rank and `weight` is split by vocabulary.
    """
    group = None
    if isinstance(hidden, DTensor):
        assert isinstance(weight, DTensor)
        group = hidden.device_mesh.get_group()
        hidden, weight = hidden.to_local(grad_placements=[Partial()]), weight.to_local()
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden, weight = hidden.flatten(0, -2).to(dtype), weight.to(dtype)
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    vocabulary = len(weight)
    if dtype != torch.float32 and vocabulary % _ALIGNMENT:
        weight = functional.pad(weight, (0, 0, 0, -vocabulary % _ALIGNMENT))
    loss: torch.Tensor = _ChunkedCrossEntropy.apply(
        hidden, weight, labels.flatten(), _Softmax(vocabulary, group, compiled)
    )
    return loss


class _Softmax:
    """Turns a chunk's logits into its summed loss and the gradient of that."""

    def __init__(self, vocabulary: int, group: dist.ProcessGroup | None, compiled: bool) -> None:
        self._vocabulary, self._group, self._compiled = vocabulary, group, compiled

    def __call__(
        self, logits: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if logits.shape[1] > self._vocabulary:
            logits[:, self._vocabulary :] = -torch.inf
        if self._group is None:
            loss, gradient = self._run(_whole_vocabulary, logits, targets)
            return loss, gradient
        own = self._run(_log_sum_exp, logits)
        parts = [torch.empty_like(own) for _ in range(self._group.size())]
        dist.all_gather(parts, own, self._group)
        log_total = torch.stack(parts).logsumexp(0)
        local, is_here = local_ids(targets, self._vocabulary, self._group.rank())
        loss, gradient = self._run(_part_of_vocabulary, logits, local, is_here, log_total)
        return loss, gradient

    def total(self, loss: torch.Tensor) -> torch.Tensor:
        """A rank has the losses of the labels in its part of the vocabulary."""
        if self._group is not None:
            dist.all_reduce(loss, group=self._group)
        return loss

    def _run(self, function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        if not self._compiled:
            return function(*tensors)
        for tensor in tensors:  # the last chunk has fewer rows
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return _fused(function)(*tensors)


@cache
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)


def _whole_vocabulary(
    logits: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    logs = logits.log_softmax(-1, dtype=torch.float32)
    chosen = logs.gather(1, targets)
    gradient = logs.exp_().to(logits.dtype).scatter_(1, targets, chosen.expm1().to(logits.dtype))
    return -chosen.sum(), gradient


def _log_sum_exp(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().logsumexp(-1, keepdim=True)


def _part_of_vocabulary(
    logits: torch.Tensor, targets: torch.Tensor, is_here: torch.Tensor, log_total: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    logs = logits - log_total
    chosen = logs.gather(1, targets)
    at_target = torch.where(is_here, chosen.expm1(), chosen.exp()).to(logits.dtype)
    return -(chosen * is_here).sum(), logs.exp_().to(logits.dtype).scatter_(1, targets, at_target)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while it has the logits, so none is kept or computed twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        softmax: _Softmax,
    ) -> torch.Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden: list[torch.Tensor] = []
        grad_weight: torch.Tensor | None = None
        rows = max(LOGITS_PER_CHUNK // len(weight) // _ALIGNMENT, 1) * _ALIGNMENT
        for chunk, targets in zip(hidden.split(rows), labels[:, None].split(rows), strict=True):
            chunk_loss, grad_logits = softmax(chunk @ weight.T, targets.clone())
            loss += chunk_loss
            if context.needs_input_grad[0]:
                grad_hidden.append(grad_logits @ weight)
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, chunk)
            elif context.needs_input_grad[1]:
                grad_weight = grad_logits.T @ chunk
            del grad_logits  # or it would outlast the making of the next chunk's
        context.gradients = torch.cat(grad_hidden) if grad_hidden else None, grad_weight
        return softmax.total(loss)

    @staticmethod
    def backward(context: Any, *scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, ()
        return *(None if each is None else each.mul_(scale[0]) for each in gradients), None, None
