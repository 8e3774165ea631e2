"""Examples as micro-batches: padded to one length, or joined with no padding at all."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from llmb_run.train.data.step import MicroBatch
from llmb_run.train.finetune.encoding import IGNORED

Stored = tuple[NDArray[np.int32], NDArray[np.bool_]]


def padded(examples: Sequence[Stored], length: int) -> MicroBatch:
    """On the right, where causal attention keeps the padding from every real token."""
    tokens = np.zeros((len(examples), length), np.int64)
    labels = np.full_like(tokens, IGNORED)
    for row, (own, supervised) in enumerate(examples):
        tokens[row, : len(own)] = own
        labels[row, : len(own) - 1] = np.where(supervised, own, IGNORED)[1:]
    return {"tokens": torch.from_numpy(tokens), "labels": torch.from_numpy(labels)}


def joined(examples: Sequence[Stored], multiple: int) -> MicroBatch:
    """One row. Any filler up to a `multiple` is an example of its own, with nothing to learn."""
    if filler := -sum(len(tokens) for tokens, _ in examples) % multiple:
        examples = [*examples, (np.zeros(filler, np.int32), np.zeros(filler, np.bool_))]
    lengths = [len(tokens) for tokens, _ in examples]
    tokens = np.concatenate([tokens for tokens, _ in examples], dtype=np.int64)
    # No example's first token is supervised, so no prediction crosses from one to the next.
    targets = np.flatnonzero(np.concatenate([supervised for _, supervised in examples]))
    boundaries = np.cumsum([0, *lengths], dtype=np.int32)
    positions = np.arange(len(tokens)) - np.repeat(boundaries[:-1], lengths)
    # Beyond its end, an example's slots repeat its last token.
    slots = np.minimum(boundaries[:-1, None] + np.arange(max(lengths)), boundaries[1:, None] - 1)
    places = np.repeat(np.arange(len(lengths)) * max(lengths), lengths) + positions
    return {
        "tokens": torch.from_numpy(tokens)[None],
        "labels": torch.from_numpy(tokens[targets]),
        "predicting": torch.from_numpy(targets - 1),
        "positions": torch.from_numpy(positions)[None],
        "boundaries": torch.from_numpy(boundaries),
        "slots": torch.from_numpy(slots),
        "places": torch.from_numpy(places),
        "lengths": tuple(lengths),
    }
