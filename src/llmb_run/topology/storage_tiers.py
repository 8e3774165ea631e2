"""NVIDIA's guidance for a cluster's shared storage.

The figures are those of the DGX H100 SuperPOD reference architecture, RA-11333-001 V11, table 6.
"""

from itertools import pairwise
from typing import NamedTuple

TIERS = ("good", "better", "best")


class StorageRates(NamedTuple):
    """In GB/s."""

    read: float
    write: float

    def reaches(self, other: "StorageRates") -> bool:
        return self.read >= other.read and self.write >= other.write

    def __str__(self) -> str:
        return f"{self.read:.3g} GB/s read and {self.write:.3g} written"


# By the number of nodes that work at once, for each tier.
_PUBLISHED = {
    1: ((4, 2), (8, 4), (40, 20)),
    32: ((15, 7), (40, 20), (125, 62)),
    128: ((60, 30), (160, 80), (500, 250)),
}


def needed_for(tier: int, nodes: int) -> StorageRates:
    """Return a tier's total: interpolated between the table's sizes, and in proportion beyond."""
    for fewer, more in pairwise(_PUBLISHED):
        if nodes <= more:
            share = (nodes - fewer) / (more - fewer)
            ends = zip(_PUBLISHED[fewer][tier], _PUBLISHED[more][tier], strict=True)
            return StorageRates(*(low + share * (high - low) for low, high in ends))
    return StorageRates(*(rate * nodes / more for rate in _PUBLISHED[more][tier]))


def tiers_reached(alone: StorageRates, total: StorageRates, nodes: int) -> int:
    """Return how many tiers both one node and all nodes together reach."""
    return sum(
        alone.reaches(needed_for(tier, 1)) and total.reaches(needed_for(tier, nodes))
        for tier in range(len(TIERS))
    )


def tier_text(reached: int, nodes: int) -> str:
    """Say which tier that is, and what the next one takes."""
    text = "It reaches none of NVIDIA's SuperPOD tiers"
    if reached:
        text = f"It reaches NVIDIA's SuperPOD tier `{TIERS[reached - 1]}`"
    if reached < len(TIERS):
        text += f"; `{TIERS[reached]}` takes {needed_for(reached, 1)} on one node"
        text += f", and {needed_for(reached, nodes)} on {nodes:,}" if nodes > 1 else ""
    return f"{text}."
