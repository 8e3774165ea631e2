"""The data of one optimizer step."""

from dataclasses import dataclass
from typing import Any

import torch

# Keyword arguments for the model, which returns the summed loss of the supervised tokens.
MicroBatch = dict[str, Any]


@dataclass(frozen=True)
class StepData:
    """This rank's micro-batches, and counts over all ranks."""

    micro_batches: list[MicroBatch]
    samples: int
    tokens: int
    supervised_tokens: int
    padded_tokens: int
    flops: int

    def pinned(self) -> "StepData":
        """Move the tensors to pinned memory, from which a GPU copies them asynchronously."""
        for batch in self.micro_batches:
            for name, value in batch.items():
                if isinstance(value, torch.Tensor):
                    batch[name] = value.pin_memory()
        return self


def on_device(batch: MicroBatch, device: torch.device) -> MicroBatch:
    """Return the micro-batch with its tensors moved to the device."""
    return {
        name: value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
        for name, value in batch.items()
    }
