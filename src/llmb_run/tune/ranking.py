"""Ranks candidates by their trials, and chooses the next trials."""

import statistics
from collections.abc import Mapping, Sequence

from llmb_run.tune.pairs import PairedRatio, TrialSample, compare

# The number of paired trials for every candidate, for the top two, and for close candidates.
# Results are only tested at these counts, since each test is another chance of a false winner.
FIRST_RUNS = 2
CONFIRMING_RUNS = 3
CLOSE_RUNS = 6
# The most trials for a candidate that is still undecided, because of noise or too few pairs.
MAX_RUNS = 12
# The lead that weaker evidence must prove: trials on different nodes, or a repeated test.
_MIN_LEAD_ON_WEAK_EVIDENCE = 1.015
# Trials stop early only if the whole confidence interval is above this lead.
_CLEAR_LEAD = 1.02
# A few nodes may all be slow by chance.
_CLEAR_LEAD_ON_OTHER_NODES = 1.2
# Two pairs say little about the noise, so each must also show this lead by itself.
_CLEAR_LEAD_OF_ONE_PAIR = 1.05


class Ranking:
    """Ranks candidates, given by number, from the samples of one or more trials each."""

    def __init__(self, samples: Mapping[int, Sequence[TrialSample]]) -> None:
        self._samples = samples
        self._comparisons: dict[tuple[int, int], PairedRatio] = {}
        # The fastest first.
        self.order = self._order()

    def lead_over(self, number: int) -> PairedRatio:
        """Return the fastest candidate's rate divided by this candidate's."""
        return self._compare(self.order[0], number)

    def leaders(self) -> list[int]:
        """Return the fastest candidate, and those that have not been shown to be slower."""
        return [*self.order[:1], *(n for n in self.order[1:] if not self._is_slower(n))]

    def next_round(self) -> dict[int, int]:
        """Return the new trial count for each candidate that needs more. Empty once settled."""
        more = {number: extra for number in self.order[1:] if (extra := self._pairs_needed(number))}
        if more:
            more[self.order[0]] = max(more.values())
        return {number: len(self._samples[number]) + extra for number, extra in more.items()}

    def _compare(self, first: int, second: int) -> PairedRatio:
        if (first, second) not in self._comparisons:
            self._comparisons[first, second] = compare(self._samples[first], self._samples[second])
        return self._comparisons[first, second]

    def _order(self) -> list[int]:
        """Sort by mean rate, which nodes may distort, then promote any that beat the leader."""
        order = sorted(
            self._samples, key=lambda n: -statistics.fmean(each.rate for each in self._samples[n])
        )
        tried = set()
        while len(order) > 1:
            first = order[0]
            tried.add(first)
            others = sorted(order[1:], key=lambda number: self._compare(first, number).ratio)
            faster = [n for n in others if n not in tried and self._compare(first, n).ratio < 1]
            if not faster:
                return [first, *others]
            order.remove(faster[0])
            order.insert(0, faster[0])
        return order

    def _is_slower(self, number: int) -> bool:
        lead = self.lead_over(number)
        is_late = len(lead.pairs) >= (CLOSE_RUNS + MAX_RUNS) / 2
        min_lead = _MIN_LEAD_ON_WEAK_EVIDENCE if is_late or not lead.on_same_nodes else 1
        if len(lead.pairs) >= CLOSE_RUNS and lead.exceeds(min_lead):
            return True
        # A winner is always measured against a runner-up that has been confirmed.
        if number == self.order[1] and len(lead.pairs) < CONFIRMING_RUNS:
            return False
        # Any faster candidate will do, so that the leader's bad luck does not keep everyone in.
        faster = self.order[: self.order.index(number)]
        return any(_is_clear(self._compare(other, number)) for other in faster)

    def _pairs_needed(self, number: int) -> int:
        """Return how many more pairs with the leader are needed before the next test."""
        lead = self.lead_over(number)
        count = len(lead.pairs)
        if self._is_slower(number) or _is_close(lead):
            return 0
        looks = (CONFIRMING_RUNS, CLOSE_RUNS, MAX_RUNS)
        wanted = next((look for look in looks if look > count), count)
        fewest = min(len(self._samples[each]) for each in (self.order[0], number))
        return max(min(wanted - count, MAX_RUNS - fewest), 0)


def in_turns(have: Mapping[int, int], wanted: Mapping[int, int]) -> list[list[int]]:
    """Return the missing trials as turns, in running order. A turn has no candidate twice.

    Every second turn reverses the one before, so that drift cancels out. The order then rotates,
    so that a scheduler that assigns nodes round-robin does not always give a candidate the same.
    """
    turns: dict[int, list[tuple[int, int, int]]] = {}
    for number, count in have.items():
        peers = [other for other in wanted if wanted[other] == wanted[number]]
        for trial in range(count, wanted[number]):
            place = 1 + (peers.index(number) - trial // 2) % len(peers)
            sign = -1 if trial % 2 else 1
            turns.setdefault(trial - wanted[number], []).append(
                (sign * place, sign * number, number)
            )
    return [[number for *_, number in sorted(turns[turn])] for turn in sorted(turns)]


def _is_close(lead: PairedRatio) -> bool:
    """Whether the median pair differs by too little to be worth more trials."""
    if len(lead.pairs) < CLOSE_RUNS or lead.interval is None:
        return False
    return 1 / _CLEAR_LEAD < statistics.median(pair.ratio for pair in lead.pairs) < _CLEAR_LEAD


def _is_clear(lead: PairedRatio) -> bool:
    """Whether more trials would be wasted on the slower of the two."""
    count = len(lead.pairs)
    if lead.outlier and count < CLOSE_RUNS:  # another pair must show that it does not recur
        return False
    if count >= CLOSE_RUNS:
        return lead.exceeds(_CLEAR_LEAD)
    if not lead.on_same_nodes:
        return count >= CONFIRMING_RUNS and lead.exceeds(_CLEAR_LEAD_ON_OTHER_NODES)
    if not lead.exceeds(_CLEAR_LEAD):
        return False
    if count >= CONFIRMING_RUNS:
        return all(pair.ratio > 1 for pair in lead.pairs)
    earlier, later = lead.pairs
    # One slow spell may have covered both trials of the slower, if they ran between the other's.
    is_enclosed = (
        earlier.first.order < earlier.second.order < later.second.order < later.first.order
    )
    return not is_enclosed and min(earlier.ratio, later.ratio) > _CLEAR_LEAD_OF_ONE_PAIR
