"""Builds micro-batches from examples: padded to one length, or packed without padding."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from llmb_run.train.data.order import MicroBatch
from llmb_run.train.finetune.encoding import IGNORED

# An example's tokens, and which of them are supervised.
Stored = tuple[NDArray[np.int32], NDArray[np.bool_]]


def padded(examples: Sequence[Stored], length: int) -> MicroBatch:
    """Return one row per example, padded on the right so that causal attention ignores it."""
    tokens = np.zeros((len(examples), length), np.int64)
    labels = np.full_like(tokens, IGNORED)
    for row, (example, supervised) in enumerate(examples):
        tokens[row, : len(example)] = example
        labels[row, : len(example) - 1] = np.where(supervised, example, IGNORED)[1:]
    return {"tokens": torch.from_numpy(tokens), "labels": torch.from_numpy(labels)}


def packed(examples: Sequence[Stored], multiple: int) -> MicroBatch:
    """Pack the examples into one row, with an unsupervised filler up to a `multiple`."""
    total = sum(len(tokens) for tokens, _ in examples)
    if filler := -total % multiple:
        examples = [*examples, (np.zeros(filler, np.int32), np.zeros(filler, np.bool_))]
    lengths = [len(tokens) for tokens, _ in examples]
    longest = max(lengths)
    tokens = np.concatenate([tokens for tokens, _ in examples], dtype=np.int64)
    # No example's first token is supervised, so no prediction crosses from one to the next.
    targets = np.flatnonzero(np.concatenate([supervised for _, supervised in examples]))
    cu_seqlens = np.cumsum([0, *lengths], dtype=np.int32)
    starts, ends = cu_seqlens[:-1], cu_seqlens[1:]
    positions = np.arange(len(tokens)) - np.repeat(starts, lengths)
    # Beyond its end, an example is padded with its last token.
    pad_indices = np.minimum(starts[:, None] + np.arange(longest), ends[:, None] - 1)
    unpad_indices = np.repeat(np.arange(len(lengths)) * longest, lengths) + positions
    return {
        "tokens": torch.from_numpy(tokens)[None],
        "labels": torch.from_numpy(tokens[targets]),
        "logit_indices": torch.from_numpy(targets - 1),
        "positions": torch.from_numpy(positions)[None],
        "cu_seqlens": torch.from_numpy(cu_seqlens),
        "pad_indices": torch.from_numpy(pad_indices),
        "unpad_indices": torch.from_numpy(unpad_indices),
        "lengths": tuple(lengths),
    }
