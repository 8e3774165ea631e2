"""Data order as a function of the seed and a sample's place in the run, and of nothing else."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "big")


def samples_at(seed: int, count: int, start: int, length: int) -> Indices:
    """The samples at these places. Each epoch visits all `count` once, in an order of its own."""
    epochs, places = np.divmod(np.arange(start, start + length), count)
    chosen = np.empty(length, np.int64)
    for epoch in np.unique(epochs):
        chosen[epochs == epoch] = _shuffled(seed, int(epoch), count)[places[epochs == epoch]]
    return chosen


def balanced_share(lengths: Indices, hands: int, own: Sequence[int]) -> list[Indices]:
    """Deal the places, longest first and back and forth, so that hands get about equal tokens."""
    rounds = np.argsort(-lengths, kind="stable").reshape(-1, hands)
    rounds[1::2] = rounds[1::2, ::-1].copy()
    return [rounds[:, hand] for hand in own]


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> Indices:
    # RandomState's stream is frozen, so a run resumed under another NumPy sees the same order.
    return np.random.RandomState([seed, epoch]).permutation(count)
