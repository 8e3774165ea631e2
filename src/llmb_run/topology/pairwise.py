"""Decides which nodes are to blame for the pairs that failed a test."""

import heapq
from collections import defaultdict
from collections.abc import Collection


def blame_ends(
    bad: Collection[tuple[str, str]], tested: Collection[tuple[str, str]]
) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the nodes that explain bad pairs, and the bad pairs that none explains, both sorted.

    Pairs are unordered, and `bad` is a subset of `tested`. A node is blamed if at least two of its
    pairs, and more than half of them, are bad. The node with the highest share goes first, and its
    pairs then no longer count for or against its partners.
    """
    if not bad:
        return [], []
    bad_partners = _partners(bad)
    partners = _partners(tested)
    queue: list[tuple[float, int, str]] = []

    def priority(node: str) -> tuple[float, int, str] | None:
        count = len(bad_partners[node])
        total = len(partners[node])
        return (-count / total, -count, node) if count >= 2 and 2 * count > total else None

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
