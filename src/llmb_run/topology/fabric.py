"""Finds slow ports and uplinks from the transfers between pairs of nodes.

A transfer is no faster than the slowest part on its path. So a part's capacity is its best rate,
and it is slow only if it was so on a path whose other parts had spare capacity. A transfer that
fell short of its path's capacity has a dip, which steadiness.py attributes.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from llmb_run.contract.records.measurement import Transfer
from llmb_run.topology.peers import Limit, limit_of, upper_quartile
from llmb_run.topology.steadiness import (
    DIP_TOLERANCE,
    Dip,
    Exposure,
    Steadiness,
    dips_at_once,
    port_exposures,
    slow_rails,
    total_course,
)
from llmb_run.topology.tree import Topology

PORT_TOLERANCE = 0.10
# Flows share an uplink unevenly, so its tolerance is wider than a port's.
UPLINK_TOLERANCE = 0.15
# An uplink is loaded when this share of the nodes behind it send across it at once.
FULL_LOAD = 0.75
# A part had spare capacity if it carried this share more at another time.
_SPARE_SHARE = 0.1
# In GB/s. Above this, the rate between CPU ranks depends more on CPU load than on the link.
CPU_BOUND_RATE = 0.125
# If at most this share of the nodes is sending, unknown uplinks are assumed not to be saturated.
_QUIET_SHARE = 0.25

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
    """The best performance of one lane of an uplink under load."""

    carried: float
    # As a share of what the ports at both ends could have sent.
    efficiency: float
    # The most that they could have sent.
    demand: float = 0
    loadings: int = 0


@dataclass
class Crossing:
    """The transfers that crossed an uplink together, in one direction."""

    transfers: list[Transfer] = field(default_factory=list)

    @cached_property
    def carried(self) -> list[float]:
        """The total rate on each rail."""
        return [sum(rates) for rates in zip(*(item.rates for item in self.transfers), strict=True)]


def port_limit_of(
    rates: Sequence[float], fixed: float | None, on_cpu: bool, known_rate: float = 0
) -> Limit:
    """Return the limit for a port among these peers. A `fixed` tolerance also applies on CPUs."""
    limit = limit_of(rates, PORT_TOLERANCE, fixed)
    limit = replace(limit, typical=max(limit.typical, known_rate))
    if on_cpu and not fixed and limit.typical > CPU_BOUND_RATE:
        floor = (1 - PORT_TOLERANCE) * CPU_BOUND_RATE
        return replace(limit, tolerance=1 - floor / limit.typical)
    return limit


class Fabric:
    """Analyses the transfers of one job's rounds.

    `known_rate` is the earlier rate of healthy ports, for a retest with too few ports to compare.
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
        # The first round is a soak.
        self.soak_s = transfers[0].seconds if transfers else 0
        self.rails = range(len(transfers[0].rates) if transfers else 0)
        self.behind = self.topology.by_uplink(nodes)
        # The most pairs in a round that will not saturate uplinks missing from the topology.
        self.quiet_pairs = max(1, int(_QUIET_SHARE * len(nodes) / 2))
        self._pairs_in = Counter(map(_turn, transfers))
        self._on_cpu = on_cpu
        self._tolerance = tolerance
        self.dip_tolerance = max(DIP_TOLERANCE, tolerance or 0)
        self._known_rate = known_rate
        self._above = {node: self.topology.above(node) for node in nodes}
        self.of_port: dict[tuple[str, Direction], list[Transfer]] = {}
        self._crossings: dict[tuple[str, Direction], dict[_Turn, Crossing]] = {}
        for transfer in transfers:
            self.of_port.setdefault((transfer.sender, "out"), []).append(transfer)
            self.of_port.setdefault((transfer.receiver, "in"), []).append(transfer)
            for uplink in self.path(transfer):
                by_turn = self._crossings.setdefault(uplink, {})
                by_turn.setdefault(_turn(transfer), Crossing()).transfers.append(transfer)

    def path(self, transfer: Transfer) -> list[tuple[str, Direction]]:
        """Return the uplinks that a transfer crosses, or [] if an end is not in the tree."""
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
        """The best rate of each lane of each port."""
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
        """Whether the CPUs limit the rates, so that only a very slow port can be detected."""
        return self._on_cpu and not self._tolerance and self.port_limit.typical > CPU_BOUND_RATE

    @cached_property
    def suspect_ports(self) -> set[Lane]:
        """The lanes that have not reached their peers' rate with any partner."""
        return {lane for lane, rate in self.best.items() if rate < self.port_limit.floor}

    @cached_property
    def slow_ports(self) -> set[Lane]:
        """The suspects that were slow with a healthy partner, on a path with spare capacity."""
        return {
            lane
            for lane in self.suspect_ports
            if any(
                self._proves_slow_port(lane, item)
                for item in self.of_port[lane.owner, lane.direction]
            )
        }

    @cached_property
    def port_steadiness(self) -> Steadiness:
        crossings = [
            item.transfers for by_turn in self._crossings.values() for item in by_turn.values()
        ]
        healthy_rate = CPU_BOUND_RATE if self.is_cpu_bound else self.port_limit.typical
        exposures = port_exposures(
            self.transfers, crossings, self._is_local, healthy_rate, self.dip_tolerance
        )
        return Steadiness(exposures, self.soak_s)

    @cached_property
    def uplink_steadiness(self) -> Steadiness:
        exposures: dict[tuple[str, int], Exposure] = {}
        suspects = {lane.owner for lane in self.suspect_uplinks}
        for switch, direction in self._crossings if self.uplinks else ():
            for crossing in self.loadings(switch, direction):
                first = crossing.transfers[0]
                parts = frozenset(
                    name for item in crossing.transfers for name, _ in self.path(item)
                )
                if suspects.isdisjoint(parts):
                    exposure = Exposure(first.round, first.seconds, parts, {switch})
                    exposure = exposures.setdefault((switch, first.round), exposure)
                    exposure.dips += self._uplink_dips(switch, direction, crossing)
        return Steadiness(list(exposures.values()), self.soak_s)

    @cached_property
    def uplinks(self) -> dict[Lane, Uplink]:
        """The results of the uplink lanes that have been fully loaded."""
        found: dict[Lane, Uplink] = {}
        if self.is_cpu_bound:
            return found
        for switch in sorted(self.behind, key=self.tier):  # each tier builds on those below it
            for direction in DIRECTIONS:
                loadings = self.loadings(switch, direction)
                for rail in self.rails if loadings else ():
                    demands = [self._demand(item, rail, switch, found) for item in loadings]
                    carried = [crossing.carried[rail] for crossing in loadings]
                    # Slow ports at the far end create so little demand that any uplink keeps up.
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
        """The performance of a healthy uplink lane in each tier."""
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
        """The lanes that are below their peers in both throughput and efficiency.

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
        """The suspects that were slow while the uplinks at the far end had spare capacity."""
        return {
            lane
            for lane in self.suspect_uplinks
            if any(
                self._proves_slow_uplink(lane, crossing)
                for crossing in self.loadings(lane.owner, lane.direction)
            )
        }

    def was_bottleneck(self, lane: Lane) -> bool:
        """Whether an uplink fell short of demand while those at the far end had spare capacity."""
        return any(
            crossing.carried[lane.rail]
            < (1 - UPLINK_TOLERANCE) * self._demand(crossing, lane.rail, lane.owner, self.uplinks)
            and lane.rail in slow_rails(crossing.transfers, self.port_limit.typical)
            and all(self._spare_by_far_lane(lane, crossing).values())
            for crossing in self.loadings(lane.owner, lane.direction)
        )

    def load(self, lane: Lane) -> float:
        """Return an uplink's peak demand, as a share of what its nodes could send if healthy."""
        uplink = self.uplinks.get(lane)
        if uplink is None:
            return 0
        if self.tier(lane.owner):
            return 1  # the leaves below may be the limit
        return uplink.demand / (len(self.behind[lane.owner]) * self.port_limit.typical)

    def tier(self, switch: str) -> int:
        """Return 0 for a leaf, 1 for a switch above the leaves, and so on."""
        return self._above[self.behind[switch][0]].index(switch)

    def slow_paths(self, oversubscription: float = 1) -> Iterator[tuple[Transfer, int]]:
        """Yield each transfer and rail that was slow between healthy ports, on no known uplink."""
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

    def loadings(self, switch: str, direction: Direction) -> list[Crossing]:
        crossings = self._crossings.get((switch, direction), {}).values()
        needed = FULL_LOAD * len(self.behind[switch])
        return [
            crossing
            for crossing in crossings
            if len(crossing.transfers) >= needed
            and not any(map(self._has_faltering_port, crossing.transfers))
        ]

    def _has_faltering_port(self, transfer: Transfer) -> bool:
        """Whether a transfer was slow, and one of its ports is unsteady or may be."""
        ports = self.port_steadiness
        return any(
            node in ports.unsteady or node in ports.pending
            for node in (transfer.sender, transfer.receiver)
        ) and bool(slow_rails([transfer], self.port_limit.typical))

    def _is_local(self, transfer: Transfer) -> bool:
        leaf_of = self.topology.leaf_of
        return transfer.sender in leaf_of and leaf_of[transfer.sender] == leaf_of.get(
            transfer.receiver
        )

    def _uplink_dips(self, switch: str, direction: Direction, crossing: Crossing) -> Iterator[Dip]:
        """Yield the times that all flows were slow at once, for a moment or for the whole turn."""
        rails = slow_rails(crossing.transfers, self.port_limit.typical)
        if rails:
            yield from dips_at_once(crossing.transfers, self.dip_tolerance)
        for rail in rails:
            lane = Lane(switch, rail, direction)
            uplink = self.uplinks[lane]
            usual = uplink.efficiency * self._demand(crossing, rail, switch, self.uplinks)
            is_low = crossing.carried[rail] < (1 - self.dip_tolerance) * min(usual, uplink.carried)
            if is_low and all(self._spare_by_far_lane(lane, crossing).values()):
                yield Dip(
                    crossing.transfers[0],
                    rail,
                    crossing.carried[rail],
                    usual,
                    total_course(crossing.transfers),
                )

    def _demand(
        self, crossing: Crossing, rail: int, switch: str, lower: dict[Lane, Uplink]
    ) -> float:
        """Return the rate to expect if only the ports and the lower tiers limited it."""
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

    def _proves_slow_port(self, lane: Lane, transfer: Transfer) -> bool:
        if len(self.suspect_ports.intersection(ends(transfer, lane.rail))) > 1:
            return False
        rate = transfer.rates[lane.rail]
        more = _SPARE_SHARE * rate
        if not (self._above[transfer.sender] and self._above[transfer.receiver]):
            # If the port was clearly faster before, something else was the bottleneck.
            is_quiet = self._pairs_in[_turn(transfer)] <= self.quiet_pairs
            return is_quiet and rate + more >= self.best[lane]
        # An uplink that serves only this node is indistinguishable from its port. Blame the port.
        return all(
            self.behind[switch] == [lane.owner]
            or self._had_spare(Lane(switch, lane.rail, direction), _turn(transfer), more)
            for switch, direction in self.path(transfer)
        )

    def _proves_slow_uplink(self, lane: Lane, crossing: Crossing) -> bool:
        demand = self._demand(crossing, lane.rail, lane.owner, self.uplinks)
        usual = self.healthy_uplinks[self.tier(lane.owner)].efficiency * demand
        if crossing.carried[lane.rail] >= (1 - UPLINK_TOLERANCE) * usual:
            return False
        if lane.rail not in slow_rails(crossing.transfers, self.port_limit.typical):
            return False  # an uplink slows all the nodes behind it
        return all(
            had_spare or (far in self.uplinks and far not in self.suspect_uplinks)
            for far, had_spare in self._spare_by_far_lane(lane, crossing).items()
        )

    def _spare_by_far_lane(self, lane: Lane, crossing: Crossing) -> dict[Lane, bool]:
        """Map each other uplink of the tier in this crossing to whether it had spare capacity."""
        turn = _turn(crossing.transfers[0])
        far_lanes = {
            Lane(switch, lane.rail, direction)
            for transfer in crossing.transfers
            for switch, direction in self.path(transfer)
            if switch != lane.owner and self.tier(switch) == self.tier(lane.owner)
        }
        return {
            far: self._had_spare(far, turn, _SPARE_SHARE * self._carried(far, turn))
            for far in far_lanes
        }

    def _had_spare(self, lane: Lane, turn: _Turn, more: float) -> bool:
        turns = self._crossings[lane.owner, lane.direction]
        most = max(self._carried(lane, other) for other in turns)
        return most >= self._carried(lane, turn) + more

    def _carried(self, lane: Lane, turn: _Turn) -> float:
        return self._crossings[lane.owner, lane.direction][turn].carried[lane.rail]


def ends(transfer: Transfer, rail: int) -> tuple[Lane, Lane]:
    """Return the sender's and the receiver's lane for a transfer on a rail."""
    return Lane(transfer.sender, rail, "out"), Lane(transfer.receiver, rail, "in")


def _turn(transfer: Transfer) -> _Turn:
    return transfer.round, transfer.turn
