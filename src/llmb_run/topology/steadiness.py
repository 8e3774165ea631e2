"""Finds the ports and uplinks that are slow only some of the time.

A dip is a moment in which a transfer ran well below what its path can carry. Any part on the path
may have caused it, so each is soaked again with other partners. A part is cleared by a longer soak
with no dip. It is unsteady if the dips follow it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from llmb_run.contract.records.measurement import Transfer, high_of

# A transfer has dipped if it lost more than this share of its rate for half a second.
DIP_TOLERANCE = 0.2
# The courses of transfers that ran together may be this many intervals apart.
_SKEW = 3


@dataclass(frozen=True)
class Dip:
    transfer: Transfer
    rail: int
    rate: float
    # What the path had carried at other times.
    usual: float
    # The path's rate over time.
    course: list[float]


@dataclass
class Exposure:
    """One round's load on the parts of one path."""

    round: int
    seconds: float
    parts: frozenset[str]
    # The parts that were given all the load that they can take.
    loaded: set[str]
    dips: list[Dip] = field(default_factory=list)


class Steadiness:
    """Attributes dips to parts. An exposure of at least `soak_s` seconds is a soak."""

    def __init__(self, exposures: Sequence[Exposure], soak_s: float) -> None:
        self._soak_s = soak_s
        self._clean: dict[str, list[Exposure]] = {}
        self.dipped: dict[str, list[Exposure]] = {}
        for exposure in exposures:
            by_part = self.dipped if exposure.dips else self._clean
            for part in exposure.parts if exposure.dips else exposure.loaded:
                by_part.setdefault(part, []).append(exposure)
        self.soaked = {
            part
            for part, clean in self._clean.items()
            if any(exposure.seconds >= soak_s for exposure in clean)
        }
        self._open = {
            part: [item for item in dipped if not self._is_refuted(part, item)]
            for part, dipped in self.dipped.items()
        }
        self.unsteady = set(filter(self._is_unsteady, self.dipped))
        # By part, the dips that are neither explained by another part nor refuted.
        self.pending = {
            part: unexplained
            for part, dipped in self._open.items()
            if (unexplained := [item for item in dipped if self.unsteady.isdisjoint(item.parts)])
        }

    @property
    def refuted(self) -> list[str]:
        """The parts that had a dip with no known cause, and then a longer soak without one."""
        return [
            part
            for part, dipped in self.dipped.items()
            if part not in self.pending
            and any(self.unsteady.isdisjoint(item.parts) for item in dipped)
        ]

    def _is_refuted(self, part: str, dipped: Exposure) -> bool:
        return any(
            clean.round > dipped.round and clean.seconds > dipped.seconds
            for clean in self._clean.get(part, ())
        )

    def _is_unsteady(self, part: str) -> bool:
        """Whether a soak repeated the part's dip with other partners, and it alone is left."""
        for again in self._open[part]:
            rails = {dip.rail for dip in again.dips}
            earlier = [
                item
                for item in self._open[part]
                if item.round < again.round
                and item.parts != again.parts
                and any(dip.rail in rails for dip in item.dips)
            ]
            if earlier and again.seconds >= self._soak_s:
                for item in (*earlier, again):
                    if all(self._is_cleared(other, item, part) for other in item.parts - {part}):
                        return True
        return False

    def _is_cleared(self, part: str, dipped: Exposure, suspect: str) -> bool:
        """Whether a soak has refuted this dip, or one was clean and others explain its dips."""
        own = self._open[part]
        if all(item.round != dipped.round for item in own):
            return True
        if part not in self.soaked:
            return False
        return len({item.round for item in own}) == 1 or (
            suspect not in self.soaked and not any(item.parts <= self.soaked for item in own)
        )


def port_exposures(
    transfers: Sequence[Transfer],
    crossings: Iterable[Sequence[Transfer]],
    is_local: Callable[[Transfer], bool],
    healthy_rate: float,
    tolerance: float,
) -> list[Exposure]:
    """Return one exposure for each pair of each round.

    `crossings` are the groups of transfers that shared an uplink, and `is_local` says whether a
    transfer is known to have stayed under one switch.
    """
    share = 1 - tolerance
    sends: dict[str, list[float]] = {}
    receives: dict[str, list[float]] = {}
    for item in transfers:
        for capacities, node in ((sends, item.sender), (receives, item.receiver)):
            so_far = map(max, capacities.get(node, item.best_rates), item.best_rates)
            capacities[node] = [min(rate, healthy_rate) for rate in so_far]
    # If all flows across an uplink were slow, that says nothing about their ports. If one was fast,
    # the uplink did not hold back the others.
    held_back: set[tuple[int, int]] = set()
    alone: set[int] = set()
    for flows in crossings:
        if len(flows) == 1:
            alone.add(id(flows[0]))
            continue
        for rail in slow_rails(flows, healthy_rate):
            on_rail = [item for item in flows if item.worst_rail == rail]
            held_back.update((id(item), rail) for item in flows)
            held_back.difference_update(
                (id(item), rail) for item in _fell_alone(on_rail, healthy_rate, tolerance)
            )
    shared = {id(item) for flows in crossings if len(flows) > 1 for item in flows}

    exposures: dict[tuple[int, frozenset[str]], Exposure] = {}
    for item in transfers:
        pair = frozenset((item.sender, item.receiver))
        exposure = exposures.get((item.round, pair))
        if exposure is None:
            exposure = Exposure(item.round, item.seconds, pair, set(pair))
            exposures[item.round, pair] = exposure
        # An uplink that carried nothing else, or an unknown one, may be narrower than the ports.
        may_be_narrow = not is_local(item) and (id(item) in alone or id(item) not in shared)
        rates = (item.worst_rates, item.best_rates, sends[item.sender], receives[item.receiver])
        for rail, (worst, best, can_send, can_receive) in enumerate(zip(*rates, strict=True)):
            if best < share * can_send:
                exposure.loaded.discard(item.sender)
            if best < share * can_receive:
                exposure.loaded.discard(item.receiver)
            usual = min(can_send, can_receive, best if may_be_narrow else healthy_rate)
            if worst < share * usual:
                if (id(item), rail) in held_back:
                    exposure.loaded.clear()
                else:
                    exposure.dips.append(Dip(item, rail, worst, usual, item.course))
    return list(exposures.values())


def _fell_alone(
    flows: Sequence[Transfer], healthy_rate: float, tolerance: float
) -> Iterator[Transfer]:
    """Yield the flows that dipped while their uplink had room, and another kept its full rate."""
    totals = total_course(flows)
    if not totals:
        return
    most = high_of(totals)
    highs = [high_of(item.course) for item in flows]
    full_rate = (1 - DIP_TOLERANCE / 2) * healthy_rate
    for index in range(len(totals) - 1):
        around = slice(max(index - _SKEW, 0), index + 2 + _SKEW)
        if any(min(item.course[around]) >= full_rate for item in flows):
            room = most - (totals[index] + totals[index + 1]) / 2
            for item, high in zip(flows, highs, strict=True):
                loss = high - (item.course[index] + item.course[index + 1]) / 2
                if tolerance * healthy_rate < loss < 2 * room:
                    yield item


def slow_rails(flows: Sequence[Transfer], healthy_rate: float) -> list[int]:
    """Return the rails on which every one of these transfers was slow at some time."""
    by_rail = zip(*(item.worst_rates for item in flows), strict=True)
    return [
        rail
        for rail, rates in enumerate(by_rail)
        if max(rates) < (1 - DIP_TOLERANCE / 2) * healthy_rate
    ]


def total_course(flows: Sequence[Transfer]) -> list[float]:
    return [sum(rates) for rates in zip(*(item.course for item in flows), strict=False)]


def dips_at_once(flows: Sequence[Transfer], tolerance: float) -> Iterator[Dip]:
    """Yield a dip if there was a moment in which all these transfers were below their own rate."""
    if not all(item.course for item in flows):
        return
    highs = [high_of(item.course) for item in flows]
    # Each value is averaged with the next, since a single interval is too noisy.
    windows = (map(sum, zip(item.course, item.course[1:], strict=False)) for item in flows)
    for doubled in zip(*windows, strict=False):
        if all(
            rate < 2 * (1 - tolerance) * high for rate, high in zip(doubled, highs, strict=True)
        ):
            [(rail, _)] = Counter(item.worst_rail for item in flows).most_common(1)
            yield Dip(flows[0], rail, sum(doubled) / 2, sum(highs), total_course(flows))
            return
