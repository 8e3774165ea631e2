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

# Tensor cores need the dimensions of a half-precision matrix to be multiples of this.
_ALIGNMENT = 8


def chunked_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, compiled: bool = False
) -> torch.Tensor:
    """Return the sum of cross_entropy(hidden @ weight.T, labels).

    Under tensor parallelism, `hidden` is whole on each rank and `weight` is split by vocabulary.
    """
    group = None
    if isinstance(hidden, DTensor):
        assert isinstance(weight, DTensor)
        group = hidden.device_mesh.get_group()
        hidden = hidden.to_local(grad_placements=[Partial()])
        weight = weight.to_local()
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden = hidden.flatten(0, -2).to(dtype)
    weight = weight.to(dtype)
    if not torch.is_grad_enabled():
        hidden = hidden.detach()
        weight = weight.detach()
    vocabulary = len(weight)
    if dtype != torch.float32 and vocabulary % _ALIGNMENT:
        weight = functional.pad(weight, (0, 0, 0, -vocabulary % _ALIGNMENT))
    loss: torch.Tensor = _ChunkedCrossEntropy.apply(
        hidden, weight, labels.flatten(), _Softmax(vocabulary, group, compiled)
    )
    return loss


class _Softmax:
    """Computes a chunk's summed loss, and its gradient, from the logits."""

    def __init__(self, vocabulary: int, group: dist.ProcessGroup | None, compiled: bool) -> None:
        self._vocabulary = vocabulary
        self._group = group
        self._compiled = compiled

    def __call__(
        self, logits: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if logits.shape[1] > self._vocabulary:
            logits[:, self._vocabulary :] = -torch.inf
        if self._group is None:
            loss, gradient = self._run(_whole_vocabulary, logits, targets)
            return loss, gradient
        local_log_sum = self._run(_log_sum_exp, logits)
        parts = [torch.empty_like(local_log_sum) for _ in range(self._group.size())]
        dist.all_gather(parts, local_log_sum, self._group)
        log_sum = torch.stack(parts).logsumexp(0)
        local_targets, in_shard = local_ids(targets, self._vocabulary, self._group.rank())
        loss, gradient = self._run(_part_of_vocabulary, logits, local_targets, in_shard, log_sum)
        return loss, gradient

    def total(self, loss: torch.Tensor) -> torch.Tensor:
        """Sum over the ranks, each of which has the losses of the labels in its shard."""
        if self._group is not None:
            dist.all_reduce(loss, group=self._group)
        return loss

    def _run(self, function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        if not self._compiled:
            return function(*tensors)
        for tensor in tensors:  # the last chunk has fewer rows
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        fused = _fused(function)
        return fused(*tensors)


@cache
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)


def _whole_vocabulary(
    logits: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    target_log_probs = log_probs.gather(1, targets)
    gradient = (
        log_probs.exp_()
        .to(logits.dtype)
        .scatter_(1, targets, target_log_probs.expm1().to(logits.dtype))
    )
    return -target_log_probs.sum(), gradient


def _log_sum_exp(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().logsumexp(-1, keepdim=True)


def _part_of_vocabulary(
    logits: torch.Tensor, targets: torch.Tensor, in_shard: torch.Tensor, log_sum: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    log_probs = logits - log_sum
    target_log_probs = log_probs.gather(1, targets)
    at_target = torch.where(in_shard, target_log_probs.expm1(), target_log_probs.exp()).to(
        logits.dtype
    )
    loss = -(target_log_probs * in_shard).sum()
    gradient = log_probs.exp_().to(logits.dtype).scatter_(1, targets, at_target)
    return loss, gradient


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that no logits are kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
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
            if ctx.needs_input_grad[0]:
                grad_hidden.append(grad_logits @ weight)
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, chunk)
            elif ctx.needs_input_grad[1]:
                grad_weight = grad_logits.T @ chunk
            del grad_logits  # otherwise two chunks would be in memory at once
        ctx.gradients = (torch.cat(grad_hidden) if grad_hidden else None, grad_weight)
        return softmax.total(loss)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients  # so that they are freed as soon as autograd is done with them
        for gradient in (grad_hidden, grad_weight):
            if gradient is not None:
                gradient.mul_(grad_outputs[0])
        return grad_hidden, grad_weight, None, None
