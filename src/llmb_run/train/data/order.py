"""A step's data and its order, which depend only on the seed and a sample's position in the run."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_ROUNDS = 6
_ODD_CONSTANT = np.uint64(0x9E3779B97F4A7C15)
# Keyword arguments for the model, which returns the summed loss of the supervised tokens.
MicroBatch = dict[str, Any]


def derived_seed(*parts: object) -> int:
    """Return a seed that depends only on `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "big")


def samples_at(seed: int, count: int, start: int, length: int) -> Indices:
    """Return `length` sample indices from position `start`. Each epoch reshuffles all `count`."""
    epochs, indices = np.divmod(np.arange(start, start + length), count)
    for epoch in np.unique(epochs).tolist():
        keys = [derived_seed(seed, "order", epoch, number) for number in range(_ROUNDS)]
        in_epoch = epochs == epoch
        indices[in_epoch] = _permuted(indices[in_epoch], count, keys)
    return indices


def balanced_bins(lengths: Indices, bins: int, wanted: Sequence[int]) -> list[Indices]:
    """Split samples into bins of about equal tokens, and return the indices in the wanted bins.

    The samples are dealt longest first, in rounds that alternate in direction.
    """
    rounds = np.argsort(-lengths, kind="stable").reshape(-1, bins)
    rounds[1::2] = rounds[1::2, ::-1].copy()
    return [rounds[:, number] for number in wanted]


def _permuted(indices: Indices, count: int, keys: Sequence[int]) -> Indices:
    """Permute with a Feistel network. Storing a large corpus's order takes gigabytes per rank."""
    bits = np.uint64((count.bit_length() + 1) // 2)
    values = indices.astype(np.uint64)
    pending = np.ones(len(indices), np.bool_)
    while pending.any():
        left, right = np.divmod(values[pending], np.uint64(1) << bits)
        for key in keys:
            mixed = (right + np.uint64(key)) * _ODD_CONSTANT
            mixed = (mixed ^ (mixed >> np.uint64(29))) * _ODD_CONSTANT
            left, right = right, left ^ (mixed >> (np.uint64(64) - bits))
        values[pending] = (left << bits) | right
        # Cycle walking: the network permutes a larger range, so repeat until back within ours.
        pending = values >= count
    return values.astype(np.int64)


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
