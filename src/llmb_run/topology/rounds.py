"""Chooses the pairs for the fabric test's next round from the results so far.

In a round, the first node of every pair sends to the second, and then the second to the first. The
first round is a soak, long enough to catch a link that is bad only now and then. Short rounds then
find the slow parts, and further soaks follow up on dips.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llmb_run.topology.fabric import Fabric, Lane
from llmb_run.topology.soaks import Pair, soak_pairs
from llmb_run.topology.uplinks import FULL_LOAD, UPLINK_TOLERANCE, Uplinks

# More than six rounds are needed only if several faults hide each other.
MAX_ROUNDS = 9
# Even a healthy cluster gets this many rounds, so that every node has several partners.
_MIN_ROUNDS = 4
# With this few switches, two slow ones make every path slow and hide a healthy one.
_FEW_SWITCHES = 4
# An uplink that got a lower share of its possible load is retested with other partners.
_MIN_LOAD_SHARE = 0.85
# An uplink's best rate so far is only a lower bound, so it is given a little more load.
_HEADROOM = 1.1
MAX_EXTRA_SOAKS = 3
# A soak can only refute a dip in a shorter transfer.
SOAK_GROWTH = 1.2


@dataclass(frozen=True)
class PlannedRound:
    pairs: list[Pair]
    # For each direction.
    seconds: float


class RoundPlanner:
    """Plans one job's rounds. A soak is never shorter than an ordinary round."""

    def __init__(self, pair_s: float, soak_s: float) -> None:
        self._pair_s = pair_s
        self._soak_s = max(soak_s, pair_s)
        self._extra_soaks = 0
        self._short_rounds = 1

    def next_round(self, fabric: Fabric) -> PlannedRound | None:
        """Return the next round, or None once all is decided or the rounds are used up."""
        if len(fabric.nodes) < 2:
            return None
        if fabric.rounds == 0:
            return PlannedRound(_neighbours(fabric), self._soak_s)
        # Ports with an unexplained dip are soaked last. Until then, the search must get on.
        uplinks = Uplinks(fabric, fabric.port_steadiness.unsteady)
        if self._short_rounds < MAX_ROUNDS and (pairs := _search(fabric, uplinks)):
            self._short_rounds += 1
            return PlannedRound(pairs, self._pair_s)
        if self._extra_soaks == MAX_EXTRA_SOAKS:
            return None
        pairs = soak_pairs(fabric, uplinks, is_first=not self._extra_soaks)
        pending = fabric.port_steadiness.pending
        if not pairs:
            pending = uplinks.steadiness.pending
            planned = _Round(fabric, uplinks)
            planned.soak_uplinks()
            pairs = planned.pairs
        if not pairs:
            return None
        self._extra_soaks += 1
        longest_s = max((item.seconds for dips in pending.values() for item in dips), default=0)
        return PlannedRound(pairs, max(self._soak_s, round(SOAK_GROWTH * longest_s, 3)))


def ring_rounds(fabric: Fabric) -> list[list[Pair]]:
    """Return rounds in which each node meets both its neighbours, under its switch if possible.

    Nodes with a suspect port are left out, since they would spoil their neighbours' results.
    """
    suspects = {lane.owner for lane in fabric.suspect_ports} | fabric.faltering
    nodes = [node for node in fabric.nodes if node not in suspects]
    if len(nodes) < 2:
        nodes = fabric.nodes
    rings = [group for group in fabric.topology.by_leaf(nodes).values() if len(group) > 2]
    placed = {node for ring in rings for node in ring}
    rest = [node for node in nodes if node not in placed]
    if len(rest) == 1:
        rings[0].append(rest.pop())
    rounds: list[list[Pair]] = [[], [], []]
    for ring in (*rings, rest):
        for index in range(len(ring) - 1):
            rounds[index % 2].append((ring[index], ring[index + 1]))
        if len(ring) > 2:
            rounds[1 + len(ring) % 2].append((ring[-1], ring[0]))
    return [pairs for pairs in rounds if pairs]


def _search(fabric: Fabric, uplinks: Uplinks) -> list[Pair]:
    """Return the pairs that say most about the slow parts, or [] once those are known."""
    has_uplinks = bool(fabric.behind) and not fabric.is_cpu_bound
    if not has_uplinks and fabric.rounds < 3:
        return _new_partners(fabric)
    planned = _Round(fabric, uplinks)
    if has_uplinks:
        planned.load_uplinks(planned.unsettled_switches())
    is_loading = bool(planned.pairs)
    planned.confirm_ports()
    if not is_loading and (quiet := planned.quiet_round()):
        return quiet
    planned.load_uplinks(planned.switches_slow_only_once())
    planned.repeat_slow_paths()
    if planned.pairs or fabric.rounds >= _MIN_ROUNDS:
        return planned.pairs
    return _new_partners(fabric)


def _neighbours(fabric: Fabric) -> list[Pair]:
    """Pair nodes within each leaf, avoiding uplinks. Leftover nodes pair with each other."""
    groups = list(fabric.topology.by_leaf(fabric.nodes).values())
    leftovers = [group[-1] for group in groups if len(group) % 2]
    return [
        pair
        for group in (*groups, leftovers)
        for pair in zip(group[::2], group[1::2], strict=False)
    ]


def _new_partners(fabric: Fabric) -> list[Pair]:
    """Pair distant nodes that have not met. Nodes with the fewest partners so far go first."""
    met = _partners_met(fabric)
    nodes = fabric.nodes
    places = {node: place for place, node in enumerate(nodes)}
    free = set(nodes)
    pairs = []
    for node in sorted(nodes, key=lambda node: len(met[node])):
        if node not in free:
            continue
        opposite = places[node] + len(nodes) // 2
        others = (nodes[(opposite + step) % len(nodes)] for step in range(len(nodes)))
        unmet = (other for other in others if other in free and other not in met[node])
        if partner := next((other for other in unmet if other != node), None):
            pairs.append((node, partner))
            free -= {node, partner}
    return pairs


def _partners_met(fabric: Fabric) -> dict[str, set[str]]:
    met: dict[str, set[str]] = {node: set() for node in fabric.nodes}
    for transfer in fabric.transfers:
        met[transfer.sender].add(transfer.receiver)
    return met


class _Round:
    """Builds one round, adding the most important tests first."""

    def __init__(self, fabric: Fabric, uplinks: Uplinks) -> None:
        self.pairs: list[Pair] = []
        self._fabric = fabric
        self._uplinks = uplinks
        self._free = set(fabric.nodes)
        self._met = _partners_met(fabric)
        self._suspect_nodes = {lane.owner for lane in fabric.suspect_ports}
        self._slow_nodes = {lane.owner for lane in fabric.slow_ports}
        self._suspect_switches = {lane.owner for lane in self._uplinks.suspects}
        self._loadings = {
            lane.owner: uplink.loadings for lane, uplink in self._uplinks.lanes.items()
        }
        # Switches that have not carried all that their nodes can send, which may be by design.
        self._below_demand = {
            lane.owner
            for lane, uplink in self._uplinks.lanes.items()
            if uplink.efficiency < 1 - UPLINK_TOLERANCE
        }
        # Switches that are under test in this round, and must carry no other traffic.
        self._busy_switches: set[str] = set()

    def unsettled_switches(self) -> list[str]:
        """Return the switches that were never loaded, or were slow for an unconfirmed reason."""
        fabric = self._fabric
        unproven = {lane.owner for lane in self._uplinks.suspects - self._uplinks.slow}
        hidden = {
            name
            for name in self._below_demand - self._suspect_switches
            if self._has_few_siblings(name)
        }
        hidden |= {lane.owner for lane in self._uplinks.lanes if self._had_slow_partners(lane)}
        return [
            switch
            for switch in fabric.behind
            if switch not in self._loadings
            or switch in unproven
            or (switch in hidden and self._loadings[switch] < 3)
        ]

    def switches_slow_only_once(self) -> list[str]:
        """Return the slow switches that were tested once. Other jobs may have been the cause."""
        slow = {lane.owner for lane in self._uplinks.slow}
        return [name for name in self._fabric.behind if name in slow and self._loadings[name] < 2]

    def soak_uplinks(self) -> None:
        """Load the uplinks that had a dip, the least tested first, each with a new partner."""
        steadiness = self._uplinks.steadiness
        self._loadings |= {name: len(dips) for name, dips in steadiness.dipped.items()}
        for switch in sorted(steadiness.pending, key=lambda name: (self._loadings[name], name)):
            met = {name for item in steadiness.pending[switch] for name in item.parts}
            if switch not in self._busy_switches:
                unmet = [name for name in self._siblings(switch) if name not in met]
                self._load(switch, unmet or self._siblings(switch))

    def load_uplinks(self, switches: Sequence[str]) -> None:
        """Have all nodes behind each switch send across its uplink at once."""
        fabric = self._fabric
        for switch in sorted(
            switches, key=lambda switch: (fabric.tier(switch), self._loadings.get(switch, 0))
        ):
            if switch not in self._busy_switches:
                self._load(switch, self._siblings(switch))

    def _load(self, switch: str, siblings: Sequence[str]) -> None:
        fabric = self._fabric
        siblings = [name for name in siblings if name not in self._busy_switches]
        pairs = list(
            zip(self._free_behind(switch), self._receivers(switch, siblings), strict=False)
        )
        if len(pairs) >= FULL_LOAD * len(fabric.behind[switch]):
            self._add(pairs)
            receivers = {receiver for _, receiver in pairs}
            self._busy_switches.add(switch)
            self._busy_switches |= {
                name for name in siblings if not receivers.isdisjoint(fabric.behind[name])
            }

    def confirm_ports(self) -> None:
        """Pair each suspect, and each node with too few partners, with the nearest healthy node.

        A node that has met all healthy nodes gets another suspect, which may clear both.
        """
        fabric = self._fabric
        unsettled = {lane.owner for lane in fabric.suspect_ports - fabric.slow_ports}
        places = {node: place for place, node in enumerate(fabric.nodes)}
        leaf_of = fabric.topology.leaf_of
        # A single transfer does not saturate a leaf's uplink, unless the uplink is very slow.
        narrow = {
            lane.owner
            for lane in self._uplinks.suspects
            if self._uplinks.lanes[lane].carried < fabric.port_limit.floor
        }
        crossings = Counter[str | None]()
        by_need = sorted(fabric.nodes, key=lambda node: len(self._met[node]))
        # Nodes for which an informative partner is available choose first.
        for accepts_any, node in itertools.product((False, True), by_need):
            needed = 2 if node in self._suspect_nodes else 1
            is_settled = node not in unsettled and len(self._met[node]) >= needed
            if is_settled or node not in self._free:
                continue
            leaf = leaf_of.get(node)
            may_cross = not crossings[leaf] and leaf not in self._busy_switches
            candidates = [
                (
                    other in self._met[node] or leaf_of.get(other) in narrow - {leaf},
                    other in self._suspect_nodes or other in fabric.faltering,
                    leaf_of.get(other) != leaf,
                    leaf_of.get(other) in self._suspect_switches,
                    crossings[leaf_of.get(other)],
                    abs(places[other] - places[node]),
                    other,
                )
                for other in self._free - self._slow_nodes - {node}
                if leaf_of.get(other) == leaf
                or (may_cross and leaf_of.get(other) not in self._busy_switches)
            ]
            if not candidates:
                continue
            is_uninformative, *_, partner = min(candidates)
            if accepts_any or not is_uninformative:
                self._add([(node, partner)])
                if leaf_of.get(partner) != leaf:
                    crossings.update([leaf, leaf_of.get(partner)])

    def quiet_round(self) -> list[Pair]:
        """Return a few pairs for suspects whose switch is unknown, the least tested first."""
        fabric = self._fabric
        unsettled = {lane.owner for lane in fabric.suspect_ports - fabric.slow_ports}
        unplaced = unsettled.difference(fabric.topology.leaf_of)
        pairs = [pair for pair in self.pairs if pair[0] in unplaced]
        pairs.sort(key=lambda pair: len(fabric.of_port[pair[0], "out"]))
        return pairs[: fabric.quiet_pairs]

    def repeat_slow_paths(self) -> None:
        """Retest the slow paths that no part explains, all at once as in the original round."""
        slow = [transfer for transfer, _ in self._fabric.slow_paths()]
        for transfer in sorted(slow, key=lambda transfer: transfer.round):
            pair = (transfer.sender, transfer.receiver)
            if self._free.issuperset(pair):
                self._add([pair[::-1] if transfer.turn else pair])

    def _had_slow_partners(self, lane: Lane) -> bool:
        fabric = self._fabric
        own_ports = (lane._replace(owner=node) for node in fabric.behind[lane.owner])
        possible = sum(fabric.best.get(port, 0) for port in own_ports)
        return (
            fabric.tier(lane.owner) == 0
            and self._uplinks.lanes[lane].demand < _MIN_LOAD_SHARE * possible
        )

    def _has_few_siblings(self, switch: str) -> bool:
        return len(self._siblings(switch)) < _FEW_SWITCHES

    def _siblings(self, switch: str) -> list[str]:
        """Return the other switches of the same tier, preferring those with the same parent."""
        fabric = self._fabric
        parent_of = fabric.topology.parent_of
        tier = fabric.tier(switch)
        others = [name for name in fabric.behind if name != switch and fabric.tier(name) == tier]
        return [name for name in others if parent_of.get(name) == parent_of.get(switch)] or others

    def _receivers(self, switch: str, siblings: Sequence[str]) -> Iterator[str]:
        """Return the nodes to send to, one whole switch at a time so that each is loaded too.

        If none is known to be healthy, take a few nodes from each, so that none is the bottleneck.
        """
        untested = [name for name in siblings if name not in self._loadings]
        is_first_try = switch not in self._loadings and bool(untested)
        if self._has_few_siblings(switch) and not is_first_try:
            return self._by_spare_capacity(siblings)
        suspects = [name for name in siblings if name in self._suspect_switches]
        healthy = [name for name in siblings if name in self._loadings and name not in suspects]
        if is_first_try:
            ranked = [*untested, *healthy, *suspects]
        elif healthy:
            ranked = [*sorted(healthy, key=self._loadings.__getitem__), *untested, *suspects]
        else:
            spread = itertools.zip_longest(*map(self._free_behind, siblings[:_FEW_SWITCHES]))
            return filter(None, itertools.chain.from_iterable(spread))
        return itertools.chain.from_iterable(map(self._free_behind, ranked))

    def _by_spare_capacity(self, switches: Sequence[str]) -> Iterator[str]:
        """Return the switches' nodes, ordered by the spare capacity of their port and uplink."""
        fabric = self._fabric
        room = dict.fromkeys(switches, math.inf)
        for lane, uplink in self._uplinks.lanes.items():
            if lane.owner in room and uplink.efficiency < 1 - UPLINK_TOLERANCE:
                room[lane.owner] = min(room[lane.owner], _HEADROOM * uplink.carried)
        port_rates = dict.fromkeys(fabric.nodes, fabric.port_limit.typical)
        for lane in fabric.suspect_ports:
            port_rates[lane.owner] = min(port_rates[lane.owner], fabric.best[lane])
        takes = {}
        for switch in sorted(switches, key=lambda name: self._loadings.get(name, 0)):
            for node in self._free_behind(switch):
                takes[node] = min(port_rates[node], room[switch])
                room[switch] -= takes[node]
        return iter(sorted(takes, key=takes.__getitem__, reverse=True))

    def _free_behind(self, switch: str) -> list[str]:
        """Return a switch's free nodes, healthy ones first, rotated to vary the pairs."""
        nodes = [node for node in self._fabric.behind[switch] if node in self._free]
        shift = self._loadings.get(switch, 0) % max(len(nodes), 1)
        return sorted(nodes[shift:] + nodes[:shift], key=self._suspect_nodes.__contains__)

    def _add(self, pairs: Sequence[Pair]) -> None:
        self.pairs += pairs
        self._free.difference_update(*pairs)
