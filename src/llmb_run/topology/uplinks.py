"""Finds slow and unsteady uplinks, from the transfers that loaded them together."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import cached_property

from llmb_run.topology.fabric import (
    DIRECTIONS,
    SPARE_SHARE,
    Crossing,
    Direction,
    Fabric,
    Lane,
    ends,
    turn_of,
)
from llmb_run.topology.peers import upper_quartile
from llmb_run.topology.steadiness import (
    Dip,
    Exposure,
    Steadiness,
    dips_at_once,
    slow_rails,
    total_course,
)

# Flows share an uplink unevenly, so its tolerance is wider than a port's.
UPLINK_TOLERANCE = 0.15
# An uplink is loaded when this share of the nodes behind it send across it at once.
FULL_LOAD = 0.75


@dataclass(frozen=True)
class Uplink:
    """The best performance of one lane of an uplink under load."""

    carried: float
    # As a share of what the ports at both ends could have sent.
    efficiency: float
    # The most that they could have sent.
    demand: float = 0
    loadings: int = 0


class Uplinks:
    """An uplink is judged by what the ports at both ends could have sent across it.

    A slow transfer of one of the `faltering` nodes may be due to its port.
    """

    def __init__(self, fabric: Fabric, faltering: Set[str]) -> None:
        self._fabric = fabric
        self._faltering = faltering

    @cached_property
    def lanes(self) -> dict[Lane, Uplink]:
        """The results of the uplink lanes that have been fully loaded."""
        found: dict[Lane, Uplink] = {}
        if self._fabric.is_cpu_bound:
            return found
        # Each tier builds on those below it.
        for switch in sorted(self._fabric.behind, key=self._fabric.tier):
            for direction in DIRECTIONS:
                loadings = self.loadings(switch, direction)
                for rail in self._fabric.rails if loadings else ():
                    demand = max(self._demand(item, rail, switch, found) for item in loadings)
                    carried = max(crossing.carried[rail] for crossing in loadings)
                    # Keeping up with a smaller load, such as that of slow ports, proves no more.
                    found[Lane(switch, rail, direction)] = Uplink(
                        carried, carried / demand, demand, len(loadings)
                    )
        return found

    @cached_property
    def healthy(self) -> dict[int, Uplink]:
        """The performance of a healthy uplink lane in each tier."""
        by_tier: dict[int, list[Uplink]] = {}
        for lane, uplink in self.lanes.items():
            by_tier.setdefault(self._fabric.tier(lane.owner), []).append(uplink)
        return {
            tier: Uplink(
                carried=upper_quartile([uplink.carried for uplink in uplinks]),
                efficiency=min(upper_quartile([uplink.efficiency for uplink in uplinks]), 1),
            )
            for tier, uplinks in by_tier.items()
        }

    @cached_property
    def suspects(self) -> set[Lane]:
        """The lanes that are below their peers in both throughput and efficiency.

        Either alone would blame a switch for having fewer nodes than the others, or more.
        """
        suspects = set()
        for lane, uplink in self.lanes.items():
            healthy = self.healthy[self._fabric.tier(lane.owner)]
            share = max(uplink.carried / healthy.carried, uplink.efficiency / healthy.efficiency)
            if share < 1 - UPLINK_TOLERANCE:
                suspects.add(lane)
        return suspects

    @cached_property
    def slow(self) -> set[Lane]:
        """The suspects that were slow while the uplinks at the far end had spare capacity."""
        return {
            lane
            for lane in self.suspects
            if any(
                self._proves_slow(lane, crossing)
                for crossing in self.loadings(lane.owner, lane.direction)
            )
        }

    @cached_property
    def unhindered(self) -> dict[Lane, Uplink]:
        """The same as `lanes`, without the demand that a slow uplink at the far end held back."""
        found = dict(self.lanes)
        for lane in self.lanes.keys() - self.slow if self.slow else ():
            demands = []
            for crossing in self.loadings(lane.owner, lane.direction):
                demand = self._demand(crossing, lane.rail, lane.owner, self.lanes)
                kept_up = crossing.carried[lane.rail] >= (1 - UPLINK_TOLERANCE) * demand
                if kept_up or self.slow.isdisjoint(self._spare_by_far_lane(lane, crossing)):
                    demands.append(demand)
            if demands:
                carried = found[lane].carried
                demand = max(carried, *demands)
                found[lane] = replace(found[lane], efficiency=carried / demand, demand=demand)
        return found

    @cached_property
    def steadiness(self) -> Steadiness:
        exposures: dict[tuple[str, int], Exposure] = {}
        suspects = {lane.owner for lane in self.suspects}
        for switch, direction in self._fabric.crossings if self.lanes else ():
            for crossing in self.loadings(switch, direction):
                first = crossing.transfers[0]
                parts = frozenset(
                    name for item in crossing.transfers for name, _ in self._fabric.path(item)
                )
                if suspects.isdisjoint(parts):
                    exposure = Exposure(first.round, first.seconds, parts, {switch})
                    exposure = exposures.setdefault((switch, first.round), exposure)
                    exposure.dips += self._dips(switch, direction, crossing)
        return Steadiness(list(exposures.values()), self._fabric.soak_s)

    def was_bottleneck(self, lane: Lane) -> bool:
        """Whether an uplink fell short of demand while those at the far end had spare capacity."""
        return any(
            crossing.carried[lane.rail]
            < (1 - UPLINK_TOLERANCE) * self._demand(crossing, lane.rail, lane.owner, self.lanes)
            and lane.rail in slow_rails(crossing.transfers, self._fabric.port_limit.typical)
            and all(self._spare_by_far_lane(lane, crossing).values())
            for crossing in self.loadings(lane.owner, lane.direction)
        )

    def load(self, lane: Lane) -> float:
        """Return an uplink's peak demand, as a share of what its nodes could send if healthy."""
        uplink = self.unhindered.get(lane)
        if uplink is None:
            return 0
        if self._fabric.tier(lane.owner):
            return 1  # the leaves below may be the limit
        node_count = len(self._fabric.behind[lane.owner])
        return uplink.demand / (node_count * self._fabric.port_limit.typical)

    def loadings(self, switch: str, direction: Direction) -> list[Crossing]:
        crossings = self._fabric.crossings.get((switch, direction), {}).values()
        needed = FULL_LOAD * len(self._fabric.behind[switch])
        return [
            crossing
            for crossing in crossings
            if len(crossing.transfers) >= needed and not self._may_be_limited_by_ports(crossing)
        ]

    def _may_be_limited_by_ports(self, crossing: Crossing) -> bool:
        """Whether a faltering port's transfer was slow, and no other shows a saturated uplink."""
        fabric = self._fabric
        has_slow = False
        steady = []
        for item in crossing.transfers:
            if self._faltering.isdisjoint((item.sender, item.receiver)):
                steady.append(item)
            else:
                has_slow |= bool(slow_rails([item], fabric.port_limit.typical))
        return has_slow and not any(
            rate < (1 - UPLINK_TOLERANCE) * min(fabric.best[lane] for lane in ends(item, rail))
            for item in steady
            for rail, rate in enumerate(item.rates)
        )

    def _dips(self, switch: str, direction: Direction, crossing: Crossing) -> Iterator[Dip]:
        """Yield the times that all flows were slow at once, for a moment or for the whole turn."""
        rails = slow_rails(crossing.transfers, self._fabric.port_limit.typical)
        if rails:
            yield from dips_at_once(crossing.transfers, self._fabric.dip_tolerance)
        for rail in rails:
            lane = Lane(switch, rail, direction)
            uplink = self.lanes[lane]
            usual = uplink.efficiency * self._demand(crossing, rail, switch, self.lanes)
            floor = (1 - self._fabric.dip_tolerance) * min(usual, uplink.carried)
            is_low = crossing.carried[rail] < floor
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
        tier = self._fabric.tier(switch)
        demand = 0.0
        for transfer in crossing.transfers:
            share = 1.0
            for other, direction in self._fabric.path(transfer) if tier else ():
                uplink = lower.get(Lane(other, rail, direction))
                if uplink and self._fabric.tier(other) < tier:
                    share = min(share, uplink.efficiency)
            demand += share * min(self._fabric.best[lane] for lane in ends(transfer, rail))
        return demand

    def _proves_slow(self, lane: Lane, crossing: Crossing) -> bool:
        demand = self._demand(crossing, lane.rail, lane.owner, self.lanes)
        usual = self.healthy[self._fabric.tier(lane.owner)].efficiency * demand
        if crossing.carried[lane.rail] >= (1 - UPLINK_TOLERANCE) * usual:
            return False
        if lane.rail not in slow_rails(crossing.transfers, self._fabric.port_limit.typical):
            return False  # an uplink slows all the nodes behind it
        return all(
            had_spare or (far in self.lanes and far not in self.suspects)
            for far, had_spare in self._spare_by_far_lane(lane, crossing).items()
        )

    def _spare_by_far_lane(self, lane: Lane, crossing: Crossing) -> dict[Lane, bool]:
        """Map each other uplink of the tier in this crossing to whether it had spare capacity."""
        turn = turn_of(crossing.transfers[0])
        far_lanes = {
            Lane(switch, lane.rail, direction)
            for transfer in crossing.transfers
            for switch, direction in self._fabric.path(transfer)
            if switch != lane.owner and self._fabric.tier(switch) == self._fabric.tier(lane.owner)
        }
        return {
            far: self._fabric.had_spare(far, turn, SPARE_SHARE * self._fabric.carried(far, turn))
            for far in far_lanes
        }
