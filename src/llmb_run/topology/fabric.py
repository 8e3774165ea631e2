"""What transfers between pairs of nodes prove about each port and each uplink.

A transfer is no faster than the slowest part on its path. So the most that a part has carried
clears it, and a part is at fault only if it was slow on a path whose other parts had room.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from llmb_run.contract.records.observations import Transfer
from llmb_run.topology.peers import Limit, limit_of, upper_quartile
from llmb_run.topology.tree import Topology

PORT_TOLERANCE = 0.10
# Flows share an uplink unevenly, so it is given more than a port.
UPLINK_TOLERANCE = 0.15
# An uplink is loaded when this share of the nodes behind it send across it at once.
FULL_LOAD = 0.75
# A part had room if it has carried this much more at another time.
_ROOM = 0.1
# In GB/s. Beyond it, the rate between CPU ranks follows the processors' load more than the link.
CPU_BOUND_RATE = 0.125
# With no more than this share of the nodes at work, unknown uplinks are taken to have room.
_QUIET = 0.25

Direction = Literal["out", "in"]
DIRECTIONS: tuple[Direction, ...] = ("out", "in")
# A round, and which of its two directions.
_Turn = tuple[int, int]


class Lane(NamedTuple):
    """One direction of one rail, of a node's port or of a switch's uplink."""

    owner: str
    rail: int
    direction: Direction


@dataclass(frozen=True)
class Uplink:
    """The best that one lane of an uplink did while it was loaded."""

    carried: float
    # As a share of what the ports at both ends could have sent.
    efficiency: float
    # The most that they could have sent.
    demand: float = 0
    loadings: int = 0


@dataclass
class _Crossing:
    """The transfers that crossed an uplink together, in one direction."""

    transfers: list[Transfer] = field(default_factory=list)

    @cached_property
    def carried(self) -> list[float]:
        """By rail."""
        return [sum(rates) for rates in zip(*(item.rates for item in self.transfers), strict=True)]


def port_limit_of(
    rates: Sequence[float], fixed: float | None, on_cpu: bool, known_rate: float = 0
) -> Limit:
    """The limit for one of these ports. A `fixed` tolerance holds on CPUs too."""
    limit = limit_of(rates, PORT_TOLERANCE, fixed)
    limit = replace(limit, typical=max(limit.typical, known_rate))
    if on_cpu and not fixed and limit.typical > CPU_BOUND_RATE:
        floor = (1 - PORT_TOLERANCE) * CPU_BOUND_RATE
        return replace(limit, tolerance=1 - floor / limit.typical)
    return limit


class Fabric:
    """The evidence of one job's rounds.

    `known_rate` is what healthy ports reached earlier, for a retest with too few to tell.
    """

    def __init__(
        self,
        topology: Topology,
        nodes: Sequence[str],
        transfers: Sequence[Transfer],
        tolerance: float | None = None,
        known_rate: float = 0,
        on_cpu: bool = False,
    ) -> None:
        self.topology = topology.of(nodes)
        self.nodes = [node for group in self.topology.by_leaf(nodes).values() for node in group]
        self.transfers = transfers
        self.rounds = max((transfer.round for transfer in transfers), default=0)
        self.rails = range(len(transfers[0].rates) if transfers else 0)
        self.behind = self.topology.by_uplink(nodes)
        # The most pairs of a round that leaves room on uplinks which the topology does not show.
        self.quiet_pairs = max(1, int(_QUIET * len(nodes) / 2))
        self._pairs_in = Counter(map(_turn, transfers))
        self._on_cpu = on_cpu
        self._tolerance = tolerance
        self._known_rate = known_rate
        self._above = {node: self.topology.above(node) for node in nodes}
        self.of_port: dict[tuple[str, Direction], list[Transfer]] = {}
        self._crossings: dict[tuple[str, Direction], dict[_Turn, _Crossing]] = {}
        for transfer in transfers:
            self.of_port.setdefault((transfer.sender, "out"), []).append(transfer)
            self.of_port.setdefault((transfer.receiver, "in"), []).append(transfer)
            for uplink in self.path(transfer):
                by_turn = self._crossings.setdefault(uplink, {})
                by_turn.setdefault(_turn(transfer), _Crossing()).transfers.append(transfer)

    def path(self, transfer: Transfer) -> list[tuple[str, Direction]]:
        """The uplinks that a transfer crosses. None are known if the tree lacks either end."""
        upwards = self._above[transfer.sender]
        downwards = self._above[transfer.receiver]
        if not upwards or not downwards:
            return []
        crossed: list[tuple[str, Direction]] = []
        crossed += [(switch, "out") for switch in upwards if switch not in downwards]
        crossed += [(switch, "in") for switch in downwards if switch not in upwards]
        return crossed

    @cached_property
    def best(self) -> dict[Lane, float]:
        """The most that each lane of each port has carried."""
        return {
            Lane(node, rail, direction): max(rates)
            for (node, direction), transfers in self.of_port.items()
            for rail, rates in enumerate(zip(*(item.rates for item in transfers), strict=True))
        }

    @cached_property
    def port_limit(self) -> Limit:
        rates = list(self.best.values())
        return port_limit_of(rates, self._tolerance, self._on_cpu, self._known_rate)

    @cached_property
    def is_cpu_bound(self) -> bool:
        """Whether the processors set the rates, so that only a very slow port shows."""
        return self._on_cpu and not self._tolerance and self.port_limit.typical > CPU_BOUND_RATE

    @cached_property
    def suspect_ports(self) -> set[Lane]:
        """The lanes that have not reached their peers' rate with any partner."""
        return {lane for lane, rate in self.best.items() if rate < self.port_limit.floor}

    @cached_property
    def slow_ports(self) -> set[Lane]:
        """The suspects that were slow with a healthy partner, on a path that had room."""
        return {
            lane
            for lane in self.suspect_ports
            if any(
                self._shows_port(lane, item) for item in self.of_port[lane.owner, lane.direction]
            )
        }

    @cached_property
    def uplinks(self) -> dict[Lane, Uplink]:
        """The lanes that have been loaded."""
        found: dict[Lane, Uplink] = {}
        if self.is_cpu_bound:
            return found
        for switch in sorted(self.behind, key=self.tier):  # each tier builds on those below it
            for direction in DIRECTIONS:
                loadings = self._loadings(switch, direction)
                for rail in self.rails if loadings else ():
                    demands = [self._demand(item, rail, switch, found) for item in loadings]
                    carried = [crossing.carried[rail] for crossing in loadings]
                    # Slow ports at the far end ask so little that any uplink would keep up.
                    efficiency = max(
                        total / demand
                        for total, demand in zip(carried, demands, strict=True)
                        if demand >= FULL_LOAD * max(demands)
                    )
                    found[Lane(switch, rail, direction)] = Uplink(
                        max(carried), efficiency, max(demands), len(loadings)
                    )
        return found

    @cached_property
    def healthy_uplinks(self) -> dict[int, Uplink]:
        """By tier, what a healthy lane does."""
        by_tier: dict[int, list[Uplink]] = {}
        for lane, uplink in self.uplinks.items():
            by_tier.setdefault(self.tier(lane.owner), []).append(uplink)
        return {
            tier: Uplink(
                carried=upper_quartile([uplink.carried for uplink in uplinks]),
                efficiency=min(upper_quartile([uplink.efficiency for uplink in uplinks]), 1),
            )
            for tier, uplinks in by_tier.items()
        }

    @cached_property
    def suspect_uplinks(self) -> set[Lane]:
        """The lanes that are behind their peers both in what they carry and in their efficiency.

        Either alone would blame a switch for having fewer nodes than the others, or more.
        """
        suspects = set()
        for lane, uplink in self.uplinks.items():
            healthy = self.healthy_uplinks[self.tier(lane.owner)]
            share = max(uplink.carried / healthy.carried, uplink.efficiency / healthy.efficiency)
            if share < 1 - UPLINK_TOLERANCE:
                suspects.add(lane)
        return suspects

    @cached_property
    def slow_uplinks(self) -> set[Lane]:
        """The suspects that were slow while the uplinks at the far end had room."""
        return {
            lane
            for lane in self.suspect_uplinks
            if any(
                self._shows_uplink(lane, crossing)
                for crossing in self._loadings(lane.owner, lane.direction)
            )
        }

    def was_bottleneck(self, lane: Lane) -> bool:
        """Whether an uplink has fallen short of its load while those at the far end had room."""
        return any(
            crossing.carried[lane.rail]
            < (1 - UPLINK_TOLERANCE) * self._demand(crossing, lane.rail, lane.owner, self.uplinks)
            and all(self._far_lanes_with_room(lane, crossing).values())
            for crossing in self._loadings(lane.owner, lane.direction)
        )

    def load(self, lane: Lane) -> float:
        """The most that was asked of an uplink, as a share of what its nodes could ask if sound."""
        uplink = self.uplinks.get(lane)
        if uplink is None:
            return 0
        if self.tier(lane.owner):
            return 1  # the leaves below may let no more through
        return uplink.demand / (len(self.behind[lane.owner]) * self.port_limit.typical)

    def tier(self, switch: str) -> int:
        """0 for a leaf, 1 for the switches above the leaves, and so on."""
        return self._above[self.behind[switch][0]].index(switch)

    def slow_paths(self, oversubscription: float = 1) -> Iterator[tuple[Transfer, int]]:
        """Transfers that were slow between healthy ports and crossed no known uplink, by rail."""
        floor = self.port_limit.floor / oversubscription
        best_of_path: dict[tuple[str, str, int], Transfer] = {}
        for transfer in self.transfers:
            for rail in () if self.path(transfer) else self.rails:
                key = (transfer.sender, transfer.receiver, rail)
                if transfer.rates[rail] >= best_of_path.get(key, transfer).rates[rail]:
                    best_of_path[key] = transfer
        for (_, _, rail), transfer in best_of_path.items():
            if transfer.rates[rail] < floor and self.suspect_ports.isdisjoint(ends(transfer, rail)):
                yield transfer, rail

    def _loadings(self, switch: str, direction: Direction) -> list[_Crossing]:
        crossings = self._crossings.get((switch, direction), {}).values()
        needed = FULL_LOAD * len(self.behind[switch])
        return [crossing for crossing in crossings if len(crossing.transfers) >= needed]

    def _demand(
        self, crossing: _Crossing, rail: int, switch: str, lower: dict[Lane, Uplink]
    ) -> float:
        """What would have crossed, had only the ports and the lower tiers set a limit."""
        tier = self.tier(switch)
        demand = 0.0
        for transfer in crossing.transfers:
            share = 1.0
            for other, direction in self.path(transfer) if tier else ():
                uplink = lower.get(Lane(other, rail, direction))
                if uplink and self.tier(other) < tier:
                    share = min(share, uplink.efficiency)
            demand += share * min(self.best[lane] for lane in ends(transfer, rail))
        return demand

    def _shows_port(self, lane: Lane, transfer: Transfer) -> bool:
        if len(self.suspect_ports.intersection(ends(transfer, lane.rail))) > 1:
            return False
        rate = transfer.rates[lane.rail]
        more = _ROOM * rate
        if not (self._above[transfer.sender] and self._above[transfer.receiver]):
            # If the port has done clearly better before, something else held it back.
            is_quiet = self._pairs_in[_turn(transfer)] <= self.quiet_pairs
            return is_quiet and rate + more >= self.best[lane]
        # An uplink that serves this node alone cannot be told from its port, the smaller part.
        return all(
            self.behind[switch] == [lane.owner]
            or self._had_room(Lane(switch, lane.rail, direction), _turn(transfer), more)
            for switch, direction in self.path(transfer)
        )

    def _shows_uplink(self, lane: Lane, crossing: _Crossing) -> bool:
        demand = self._demand(crossing, lane.rail, lane.owner, self.uplinks)
        usual = self.healthy_uplinks[self.tier(lane.owner)].efficiency * demand
        if crossing.carried[lane.rail] >= (1 - UPLINK_TOLERANCE) * usual:
            return False
        return all(
            had_room or (far in self.uplinks and far not in self.suspect_uplinks)
            for far, had_room in self._far_lanes_with_room(lane, crossing).items()
        )

    def _far_lanes_with_room(self, lane: Lane, crossing: _Crossing) -> dict[Lane, bool]:
        """The other uplinks of its tier that a crossing used, and whether each had room."""
        turn = _turn(crossing.transfers[0])
        far_lanes = {
            Lane(switch, lane.rail, direction)
            for transfer in crossing.transfers
            for switch, direction in self.path(transfer)
            if switch != lane.owner and self.tier(switch) == self.tier(lane.owner)
        }
        return {
            far: self._had_room(far, turn, _ROOM * self._carried(far, turn)) for far in far_lanes
        }

    def _had_room(self, lane: Lane, turn: _Turn, more: float) -> bool:
        turns = self._crossings[lane.owner, lane.direction]
        most = max(self._carried(lane, other) for other in turns)
        return most >= self._carried(lane, turn) + more

    def _carried(self, lane: Lane, turn: _Turn) -> float:
        return self._crossings[lane.owner, lane.direction][turn].carried[lane.rail]


def ends(transfer: Transfer, rail: int) -> tuple[Lane, Lane]:
    """The two ports' lanes that a transfer used on a rail."""
    return Lane(transfer.sender, rail, "out"), Lane(transfer.receiver, rail, "in")


def _turn(transfer: Transfer) -> _Turn:
    return transfer.round, transfer.turn
