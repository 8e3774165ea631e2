"""The output layer and its loss, without ever holding all the logits."""

from typing import Any

import torch

from llmb_run.contract.training import LOGITS_PER_CHUNK


def chunked_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """The sum of cross_entropy(hidden @ weight.T, labels)."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden, weight = hidden.flatten(0, -2).to(dtype), weight.to(dtype)
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    loss: torch.Tensor = _ChunkedCrossEntropy.apply(hidden, weight, labels.flatten())
    return loss


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while it has the logits, so none is kept or computed twice."""

    @staticmethod
    def forward(
        context: Any, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        of_hidden: list[torch.Tensor] = []
        of_weight: torch.Tensor | None = None
        rows = max(LOGITS_PER_CHUNK // len(weight), 1)
        for chunk, targets in zip(hidden.split(rows), labels[:, None].split(rows), strict=True):
            logs = (chunk @ weight.T).log_softmax(-1, dtype=torch.float32)
            chosen = logs.gather(1, targets)
            loss -= chosen.sum()
            of_logits = logs.exp_().scatter_(1, targets, chosen.expm1()).to(weight.dtype)
            if context.needs_input_grad[0]:
                of_hidden.append(of_logits @ weight)
            if of_weight is not None:
                of_weight.addmm_(of_logits.T, chunk)
            elif context.needs_input_grad[1]:
                of_weight = of_logits.T @ chunk
        context.gradients = torch.cat(of_hidden) if of_hidden else None, of_weight
        return loss

    @staticmethod
    def backward(context: Any, *scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, ()
        return *(None if each is None else each.mul_(scale[0]) for each in gradients), None
