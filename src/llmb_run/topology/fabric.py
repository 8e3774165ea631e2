"""Finds slow ports from the transfers between pairs of nodes.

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
from llmb_run.topology.peers import Limit, limit_of
from llmb_run.topology.steadiness import (
    DIP_TOLERANCE,
    Steadiness,
    port_exposures,
)
from llmb_run.topology.tree import Topology

PORT_TOLERANCE = 0.10
# A part had spare capacity if it carried this share more at another time.
SPARE_SHARE = 0.1
# In GB/s. Above this, the rate between CPU ranks depends more on CPU load than on the link.
CPU_BOUND_RATE = 0.125
# If at most this share of the nodes is sending, unknown uplinks are assumed not to be saturated.
_QUIET_SHARE = 0.25

Direction = Literal["out", "in"]
DIRECTIONS: tuple[Direction, ...] = ("out", "in")
# A round, and which of its two directions.
Turn = tuple[int, int]


class Lane(NamedTuple):
    """One direction of one rail, of a node's port or of a switch's uplink."""

    owner: str
    rail: int
    direction: Direction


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
    """One job's transfers, their paths, and what they show about the ports.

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
        self._pairs_in = Counter(map(turn_of, transfers))
        self._on_cpu = on_cpu
        self._tolerance = tolerance
        self.dip_tolerance = max(DIP_TOLERANCE, tolerance or 0)
        self._known_rate = known_rate
        self._above = {node: self.topology.above(node) for node in nodes}
        self.of_port: dict[tuple[str, Direction], list[Transfer]] = {}
        self.crossings: dict[tuple[str, Direction], dict[Turn, Crossing]] = {}
        for transfer in transfers:
            self.of_port.setdefault((transfer.sender, "out"), []).append(transfer)
            self.of_port.setdefault((transfer.receiver, "in"), []).append(transfer)
            for uplink in self.path(transfer):
                by_turn = self.crossings.setdefault(uplink, {})
                by_turn.setdefault(turn_of(transfer), Crossing()).transfers.append(transfer)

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
            item.transfers for by_turn in self.crossings.values() for item in by_turn.values()
        ]
        healthy_rate = CPU_BOUND_RATE if self.is_cpu_bound else self.port_limit.typical
        exposures = port_exposures(
            self.transfers, crossings, self._is_local, healthy_rate, self.dip_tolerance
        )
        return Steadiness(exposures, self.soak_s)

    @cached_property
    def faltering(self) -> set[str]:
        """The nodes whose port is unsteady, or has had a dip and may be."""
        ports = self.port_steadiness
        return {*ports.unsteady, *ports.pending, *(ports.dipped.keys() - ports.soaked)}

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

    def _is_local(self, transfer: Transfer) -> bool:
        leaf_of = self.topology.leaf_of
        return transfer.sender in leaf_of and leaf_of[transfer.sender] == leaf_of.get(
            transfer.receiver
        )

    def _proves_slow_port(self, lane: Lane, transfer: Transfer) -> bool:
        if len(self.suspect_ports.intersection(ends(transfer, lane.rail))) > 1:
            return False
        partner = transfer.receiver if lane.direction == "out" else transfer.sender
        if partner in self.faltering:
            return False
        rate = transfer.rates[lane.rail]
        more = SPARE_SHARE * rate
        if not (self._above[transfer.sender] and self._above[transfer.receiver]):
            # If the port was clearly faster before, something else was the bottleneck.
            is_quiet = self._pairs_in[turn_of(transfer)] <= self.quiet_pairs
            return is_quiet and rate + more >= self.best[lane]
        # An uplink that serves only this node is indistinguishable from its port. Blame the port.
        return all(
            self.behind[switch] == [lane.owner]
            or self.had_spare(Lane(switch, lane.rail, direction), turn_of(transfer), more)
            for switch, direction in self.path(transfer)
        )

    def had_spare(self, lane: Lane, turn: Turn, more: float) -> bool:
        turns = self.crossings[lane.owner, lane.direction]
        most = max(self.carried(lane, other) for other in turns)
        return most >= self.carried(lane, turn) + more

    def carried(self, lane: Lane, turn: Turn) -> float:
        return self.crossings[lane.owner, lane.direction][turn].carried[lane.rail]


def ends(transfer: Transfer, rail: int) -> tuple[Lane, Lane]:
    """Return the sender's and the receiver's lane for a transfer on a rail."""
    return Lane(transfer.sender, rail, "out"), Lane(transfer.receiver, rail, "in")


def turn_of(transfer: Transfer) -> Turn:
    return transfer.round, transfer.turn
