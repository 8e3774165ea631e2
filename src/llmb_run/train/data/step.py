"""The data of one optimizer step."""

from dataclasses import dataclass
from typing import Any

import torch

# The keyword arguments of the model, which gives the sum of the losses of its supervised tokens.
MicroBatch = dict[str, Any]


@dataclass(frozen=True)
class Step:
    """This rank's micro-batches, and counts over all ranks."""

    micro_batches: list[MicroBatch]
    samples: int
    tokens: int
    supervised_tokens: int
    padded_tokens: int
    flops: int

    def pinned(self) -> "Step":
        for batch in self.micro_batches:
            batch |= {k: v.pin_memory() for k, v in batch.items() if isinstance(v, torch.Tensor)}
        return self


def on_device(batch: MicroBatch, device: torch.device) -> MicroBatch:
    return {
        name: value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
        for name, value in batch.items()
    }
