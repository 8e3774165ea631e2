"""Chooses the pairs of nodes that the reachability test probes."""

# Up to this many nodes, every pair is probed.
MAX_FULL_MESH = 256
_SAMPLED_OFFSETS = 16


def probe_offsets(count: int) -> list[int]:
    """Return how many places further on, in a ring of nodes, each node's targets are.

    In a large cluster the distances grow geometrically, so that every tier of switches is crossed.
    """
    half = count // 2
    if count <= MAX_FULL_MESH:
        return list(range(1, half + 1))
    steps = range(_SAMPLED_OFFSETS)
    return sorted({step + round((half - step) ** (step / steps[-1])) for step in steps})
