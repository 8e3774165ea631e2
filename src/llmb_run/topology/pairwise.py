"""Decides which nodes are to blame for the pairs that failed a test."""

import heapq
from collections import defaultdict
from collections.abc import Collection


def blame_ends(
    bad: Collection[tuple[str, str]],
    tested: Collection[tuple[str, str]],
    *,
    every_partner: bool = False,
) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the nodes that explain bad pairs, and the bad pairs that none explains, both sorted.

    Pairs are unordered, and `bad` is a subset of `tested`. A node is blamed if at least two of its
    pairs, and more than half of them, are bad. The node with the highest share goes first, and its
    pairs then no longer count for or against its partners.

    With `every_partner`, all of a node's pairs must be bad. Use it where pairs may share an uplink,
    since a slow one spoils most pairs of the healthy nodes behind it.
    """
    if not bad:
        return [], []
    bad_partners = _partners(bad)
    partners = _partners(tested)
    queue: list[tuple[float, int, str]] = []

    def priority(node: str) -> tuple[float, int, str] | None:
        count = len(bad_partners[node])
        total = len(partners[node])
        needed = total if every_partner else total // 2 + 1
        return (-count / total, -count, node) if count >= max(needed, 2) else None

    def enqueue(nodes: Collection[str]) -> None:
        for entry in filter(None, map(priority, nodes)):
            heapq.heappush(queue, entry)

    enqueue(list(bad_partners))
    blamed = []
    while queue:
        entry = heapq.heappop(queue)
        node = entry[-1]
        if entry != priority(node):  # it has lost pairs since this entry was queued
            continue
        blamed.append(node)
        del bad_partners[node]
        others = partners.pop(node)
        for other in others:
            partners[other].discard(node)
            bad_partners[other].discard(node)
        enqueue(others)
    unexplained = [(a, b) for a, others in bad_partners.items() for b in others if a <= b]
    return sorted(blamed), sorted(unexplained)


def _partners(pairs: Collection[tuple[str, str]]) -> defaultdict[str, set[str]]:
    partners: defaultdict[str, set[str]] = defaultdict(set)
    for one, other in pairs:
        partners[one].add(other)
        partners[other].add(one)
    return partners
