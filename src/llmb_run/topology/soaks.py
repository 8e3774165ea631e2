"""Chooses partners for the ports that need another soak."""

import itertools
from collections import Counter

from llmb_run.topology.fabric import Fabric
from llmb_run.topology.uplinks import UPLINK_TOLERANCE, Uplinks

Pair = tuple[str, str]


def soak_pairs(fabric: Fabric, uplinks: Uplinks, is_first: bool) -> list[Pair]:
    """Pair each port that had a dip, or no soak at its full rate yet, with a nearby healthy one.

    Only the first of these rounds sends several flows across an uplink. If all of them dip, the
    uplink may be the cause, and nothing is learnt about the ports.
    """
    steadiness = fabric.port_steadiness
    suspects = {lane.owner for lane in fabric.suspect_ports}
    wanted = [
        node
        for node in fabric.nodes
        if node in steadiness.pending
        or not (node in steadiness.soaked or node in steadiness.unsteady or node in suspects)
    ]
    leaf_of = fabric.topology.leaf_of
    places = {node: place for place, node in enumerate(fabric.nodes)}
    narrow = {
        lane.owner for lane, item in uplinks.lanes.items() if item.efficiency < 1 - UPLINK_TOLERANCE
    }
    # Not even one flow across these can load a port.
    blocked = {
        lane.owner
        for lane, item in uplinks.lanes.items()
        if item.carried < min(fabric.port_limit.floor, (1 - UPLINK_TOLERANCE) * item.demand)
    }
    free = set(fabric.nodes) - steadiness.unsteady - suspects.difference(wanted)
    crossings = Counter[str | None]()

    def may_cross(leaf: str | None) -> bool:
        return not crossings[leaf] or (is_first and leaf not in narrow)

    pairs = []
    # Those with the most dips choose first, since a dip with a healthy partner would settle it.
    wanted.sort(key=lambda node: -len(steadiness.pending.get(node, ())))
    for may_repeat, node in itertools.product((False, True), wanted):
        if node not in free:
            continue
        leaf = leaf_of.get(node)
        met = {other for item in steadiness.dipped.get(node, ()) for other in item.parts}
        # Once it has had dips with several partners, one with a clean soak can still settle it.
        used_up = met - steadiness.soaked if len(met) > 2 else met
        candidates = [
            (
                leaf_of.get(other) in blocked - {leaf},
                other in used_up,
                other in met,
                other in suspects,
                leaf_of.get(other) != leaf,
                leaf_of.get(other) in narrow,
                other in steadiness.pending,
                abs(places[other] - places[node]),
                other,
            )
            for other in free - {node}
            if leaf_of.get(other) == leaf or (may_cross(leaf) and may_cross(leaf_of.get(other)))
        ]
        if not candidates:
            continue
        _, is_used_up, *_, partner = min(candidates)
        # The same partner again tells nothing new, unless there is no other.
        if not is_used_up or (
            may_repeat and met >= set(fabric.nodes) - steadiness.unsteady - suspects
        ):
            pairs.append((node, partner))
            free -= {node, partner}
            if leaf_of.get(partner) != leaf:
                crossings.update([leaf, leaf_of.get(partner)])
    return pairs
