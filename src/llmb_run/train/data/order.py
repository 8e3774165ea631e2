"""Data order as a function of the seed and a sample's place in the run, and of nothing else."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_ROUNDS = 6
_ODD_CONSTANT = np.uint64(0x9E3779B97F4A7C15)


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "big")


def samples_at(seed: int, count: int, start: int, length: int) -> Indices:
    """The samples at these places. Each epoch visits all `count` once, in an order of its own."""
    epochs, places = np.divmod(np.arange(start, start + length), count)
    for epoch in np.unique(epochs).tolist():
        keys = [derived_seed(seed, "order", epoch, number) for number in range(_ROUNDS)]
        places[epochs == epoch] = _permuted(places[epochs == epoch], count, keys)
    return places


def balanced_share(lengths: Indices, hands: int, own: Sequence[int]) -> list[Indices]:
    """Deal the places, longest first and back and forth, so that hands get about equal tokens."""
    rounds = np.argsort(-lengths, kind="stable").reshape(-1, hands)
    rounds[1::2] = rounds[1::2, ::-1].copy()
    return [rounds[:, hand] for hand in own]


def _permuted(places: Indices, count: int, keys: Sequence[int]) -> Indices:
    """A Feistel network, since a stored permutation of a large corpus takes gigabytes a rank."""
    bits = np.uint64((count.bit_length() + 1) // 2)
    values, pending = places.astype(np.uint64), np.ones(len(places), np.bool_)
    while pending.any():
        left, right = np.divmod(values[pending], np.uint64(1) << bits)
        for key in keys:
            mixed = (right + np.uint64(key)) * _ODD_CONSTANT
            mixed = (mixed ^ (mixed >> np.uint64(29))) * _ODD_CONSTANT
            left, right = right, left ^ (mixed >> (np.uint64(64) - bits))
        values[pending] = (left << bits) | right
        # The network permutes a larger range. Going on until back in ours permutes that.
        pending = values >= count
    return values.astype(np.int64)
