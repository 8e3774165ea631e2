"""Judges the fabric stage: finds slow ports, nodes and switches, and what is still undecided."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmb_run.accept.evidence import Evidence, JobEvidence, Rules
from llmb_run.accept.model import Conclusions, NodeVerdict, Switch
from llmb_run.accept.references import of_ports
from llmb_run.accept.rules.speeds import Reading, conditions_text, judge_by_reference, record_check
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import LINE_RATE, Finding, Measurement, Severity
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.topology.fabric import DIRECTIONS, FULL_LOAD, UPLINK_TOLERANCE, Fabric, Lane, ends
from llmb_run.topology.hostlist import some_nodes

UPLINK_BANDWIDTH = "uplink_bandwidth"
# If all of a switch's nodes are slow on one rail, and there are this many, the switch is blamed.
_MIN_NODES_TO_BLAME_SWITCH = 3


class Links:
    """Judges each node and each switch by the last job that tested it."""

    def __init__(self, evidence: Evidence, rules: Rules) -> None:
        topology = evidence.topology
        self._nodes = evidence.nodes
        self._topology = topology.of(self._nodes)
        self._rules = rules
        self._behind = self._topology.by_uplink(self._nodes)
        self._sizes = Counter(name for node in topology.leaf_of for name in topology.above(node))
        self._fabric_of: dict[str, Fabric] = {}
        self._fabric_of_switch: dict[str, Fabric] = {}
        self._conditions: dict[tuple[str, str | None], Mapping[str, str]] = {}
        self._verdicts: dict[str, NodeVerdict] = {}
        self._fabrics: list[Fabric] = []
        # The rate of healthy ports.
        self.typical_rate = 0.0
        for job in (job for run in evidence.runs_of("fabric") for job in run.jobs):
            if job.finished and job.transfers:
                self._add(job)

    @property
    def rounds(self) -> int:
        return max((fabric.rounds for fabric in self._fabrics), default=0)

    @property
    def node_line_rate(self) -> float | None:
        """The total line rate of a node's rails, in Gb/s."""
        rate = self._line_rate()
        return rate and rate * len(self._fabrics[-1].rails)

    def judge(self, found: Conclusions) -> None:
        if not self._fabrics:
            return
        for fabric in self._fabrics:
            current = {node for node in fabric.nodes if self._fabric_of[node] is fabric}
            self._judge_ports(fabric, current, found)
            self._judge_unsettled(fabric, current, found)
            self._judge_paths(fabric, current, found)
        self._judge_rates(found)
        if (last := self._fabrics[-1]).is_cpu_bound:
            found.remarks.append(
                "Transfers between these CPU ranks are CPU-bound, so a link only had to reach "
                f"{last.port_limit.floor:.2g} GB/s, and uplinks were not judged. To compare links "
                f"with their peers, set acceptance.tolerance.{PAIR_BANDWIDTH}."
            )
        else:
            self._judge_uplinks(found)

    def switches(self) -> list[Switch]:
        """Return the switch tree, with the verdict that `judge` reached for each uplink."""
        leaves = self._topology.by_leaf(self._nodes)
        names = dict.fromkeys([*filter(None, leaves), *self._topology.parent_of.values()])
        return [
            Switch(
                name=name,
                parent=self._topology.parent_of.get(name),
                nodes=leaves.get(name, []),
                verdict=self._verdicts.get(name, "untested") if name in self._behind else None,
                efficiency=self._worst(name)[1] if name in self._fabric_of_switch else None,
            )
            for name in names
        ]

    def _add(self, job: JobEvidence) -> None:
        fabric = Fabric(
            self._topology,
            job.finished,
            job.transfers,
            self._rules.tolerance.get(PAIR_BANDWIDTH),
            self.typical_rate,
            self._rules.on_cpu,
        )
        self._fabrics.append(fabric)
        self.typical_rate = fabric.port_limit.typical
        self._fabric_of |= dict.fromkeys(fabric.nodes, fabric)
        self._conditions |= {
            (note.node, note.device): note.facts
            for note in job.notes
            if note.topic == PAIR_BANDWIDTH
        }
        for switch in {lane.owner for lane in fabric.uplinks}:
            earlier = self._fabric_of_switch.get(switch)
            # A retest of one node says little about the uplink that it shares with others.
            if earlier is None or len(fabric.behind[switch]) >= len(earlier.behind[switch]):
                self._fabric_of_switch[switch] = fabric

    def _judge_ports(self, fabric: Fabric, current: set[str], found: Conclusions) -> None:
        slow = {lane for lane in fabric.slow_ports if lane.owner in current}
        slow_rails = {(lane.owner, lane.rail) for lane in fabric.suspect_ports}
        for leaf, nodes in fabric.topology.by_leaf(current).items():
            if leaf is None or len(nodes) < _MIN_NODES_TO_BLAME_SWITCH:
                continue
            shared = [
                rail for rail in fabric.rails if all((node, rail) in slow_rails for node in nodes)
            ]
            lanes = {lane for lane in slow if lane.owner in nodes and lane.rail in shared}
            if lanes:
                slow -= lanes
                self._verdicts[leaf] = "fail"
                rate = statistics.median(fabric.best[lane] for lane in lanes)
                share = rate / fabric.port_limit.typical
                message = (
                    f"Switch {leaf}: every port{_where(lanes, fabric)} is slow, at {share:.0%} of "
                    "other switches' ports."
                )
                action = "Check the switch's port speeds, firmware and temperature."
                finding = _switch_fault(leaf, message, rate, fabric.port_limit.typical)
                found.findings.append(replace(finding, action=action))
        for of_node in grouped(sorted(slow), lambda lane: lane.owner):
            self._flag_port(of_node[0].owner, set(of_node), fabric, found)

    def _flag_port(self, node: str, lanes: set[Lane], fabric: Fabric, found: Conclusions) -> None:
        worst = min(sorted(lanes), key=fabric.best.__getitem__)
        rate = fabric.best[worst]
        typical = fabric.port_limit.typical
        partners = {item.receiver for item in fabric.of_port[node, "out"]}
        message = (
            f"{node}: its link{_where(lanes, fabric)} is at {rate / typical:.0%} of its peers "
            f"(best result with {len(partners)} partners)."
        )
        if conditions := self._conditions.get((node, f"rail {worst.rail}")):
            message += f" During the test: {conditions_text(conditions)}."
        leaf = fabric.topology.leaf_of.get(node, "")
        if fabric.behind.get(leaf) == [node]:
            message += f" It was the only node under {leaf}, so the uplink may be at fault instead."
        if len({lane.rail for lane in lanes}) == len(fabric.rails) > 1:
            action = "No single port explains it. Check GPUDirect RDMA, PCIe ACS and the IOMMU."
            found.flag_slow(PAIR_BANDWIDTH, [node], message, rate, typical, action, part="host")
        else:
            found.flag_slow(PAIR_BANDWIDTH, [node], message, rate, typical)

    def _judge_unsettled(self, fabric: Fabric, current: set[str], found: Conclusions) -> None:
        """Report suspect ports that had no healthy path to test on. Either end may be slow."""
        named = {lane.owner for lane in fabric.slow_ports}
        unsettled = {
            lane
            for lane in fabric.suspect_ports
            if lane.owner in current
            and lane.owner not in named
            and self._verdicts.get(fabric.topology.leaf_of.get(lane.owner, "")) != "fail"
        }
        pairs: dict[tuple[str, ...], float] = {}
        for lane in sorted(unsettled):
            found.untested[lane.owner] = (
                "its link was slow, but no healthy path was available to confirm it"
            )
            for transfer in fabric.of_port[lane.owner, lane.direction]:
                if unsettled.issuperset(ends(transfer, lane.rail)) and not fabric.path(transfer):
                    pair = tuple(sorted((transfer.sender, transfer.receiver)))
                    pairs.setdefault(pair, transfer.rates[lane.rail])
        typical = fabric.port_limit.typical
        for pair, rate in pairs.items():
            found.undecided.update(pair)
            message = (
                f"{' and '.join(pair)}: the link between them is at {rate / typical:.0%} of its "
                "peers. Either port may be at fault."
            )
            action = "Fix the other faults or add a healthy node, and then use --retest."
            found.flag_slow(PAIR_BANDWIDTH, list(pair), message, rate, typical, action)

    def _judge_paths(self, fabric: Fabric, current: set[str], found: Conclusions) -> None:
        slow = [
            (transfer, transfer.rates[rail])
            for transfer, rail in fabric.slow_paths(self._rules.oversubscription or 1)
            if current.issuperset((transfer.sender, transfer.receiver))
        ]
        if slow:
            nodes = {node for item, _ in slow for node in (item.sender, item.receiver)}
            share = min(rate for _, rate in slow) / fabric.port_limit.typical
            found.failed_stages.add("fabric")
            found.obstacles.append(
                f"Some paths among {some_nodes(nodes)} reach only {share:.0%} of the port rate, "
                "although the ports are healthy and no known uplink is on the path. Describe the "
                "switches in Slurm's topology, or set acceptance.oversubscription."
            )

    def _judge_rates(self, found: Conclusions) -> None:
        """Compare the ports that passed the peer comparison with the line rate."""
        readings = []
        cleared = []
        for node, fabric in self._fabric_of.items():
            for rail in fabric.rails:
                lanes = [Lane(node, rail, direction) for direction in DIRECTIONS]
                rate = min(fabric.best.get(lane, 0) for lane in lanes)
                item = Measurement(
                    PAIR_BANDWIDTH, rate, "GB/s", "higher", {"node": node, "rail": rail}
                )
                readings.append(Reading(item, 0, self._conditions.get((node, f"rail {rail}"))))
                if fabric.suspect_ports.isdisjoint(lanes):
                    cleared.append(readings[-1])
        line_rate = self._line_rate()
        reference = self._rules.expect.get(PAIR_BANDWIDTH)
        if reference is None and line_rate:
            reference = of_ports(PAIR_BANDWIDTH, line_rate)
        largest = max(self._fabrics, key=lambda fabric: len(fabric.best))
        # Two ports that are only tested against each other always get the same rate.
        limit = largest.port_limit if len(readings) > 2 else None
        record_check(readings, "ports", limit, reference, self._rules, found)
        if reference:
            judge_by_reference(cleared, reference, found)

    def _judge_uplinks(self, found: Conclusions) -> None:
        if unplaced := [node for node in self._fabric_of if node not in self._topology.leaf_of]:
            found.remarks.append(
                f"No topology is known for {some_nodes(unplaced)}, so switches were not judged."
            )
        unloaded = []
        short = []
        for switch in self._behind:
            fabric = self._fabric_of_switch.get(switch)
            if self._verdicts.get(switch) == "fail":
                continue
            if fabric is None:
                unloaded.append(switch)
            elif lanes := {lane for lane in fabric.slow_uplinks if lane.owner == switch}:
                self._flag_uplink(switch, lanes, fabric, found)
            elif self._worst(switch)[1] < (1 - UPLINK_TOLERANCE) * self._expected_efficiency:
                short.append(switch)
            elif self._load(switch, fabric) < FULL_LOAD:
                unloaded.append(switch)
            else:
                self._verdicts[switch] = "pass"
        if short:
            self._judge_short_uplinks(short, found)
        if unloaded:
            found.remarks.append(
                f"Too few healthy nodes were tested to saturate the uplink of "
                f"{some_nodes(unloaded)}."
            )

    def _flag_uplink(
        self, switch: str, lanes: set[Lane], fabric: Fabric, found: Conclusions
    ) -> None:
        self._verdicts[switch] = "fail"
        uplink = min((fabric.uplinks[lane] for lane in lanes), key=lambda item: item.efficiency)
        expected = fabric.healthy_uplinks[fabric.tier(switch)].efficiency * uplink.demand
        message = (
            f"Switch {switch}: its uplink{_where(lanes, fabric)} is at "
            f"{uplink.carried / expected:.0%} of its peers, with {len(fabric.behind[switch])} "
            "nodes sending across it at once. The nodes are not at fault."
        )
        found.findings.append(_switch_fault(switch, message, uplink.carried, expected))

    def _judge_short_uplinks(self, switches: Sequence[str], found: Conclusions) -> None:
        """Judge uplinks that carry less than their nodes can send, but have no faster peer."""
        switch = min(switches, key=lambda name: self._worst(name)[1])
        fabric = self._fabric_of_switch[switch]
        lane, efficiency = self._worst(switch)
        uplink = fabric.uplinks[lane]
        text = (
            f"The uplinks of {some_nodes(switches)} carry as little as {efficiency:.0%} of what "
            "their nodes can send"
        )
        is_to_blame = len(switches) == 1 and fabric.was_bottleneck(lane)
        if fabric.slow_uplinks and not is_to_blame:
            found.failed_stages.add("fabric")
            found.obstacles.append(
                f"{text}, but a slow switch was on the path. Fix it, and then use --retest."
            )
            return
        severity: Severity = "fail"
        if self._rules.oversubscription is None:
            found.failed_stages.add("fabric")
            found.obstacles.append(
                f"{text}, which may be by design. Set acceptance.oversubscription, to 1 if the "
                "fabric is non-blocking."
            )
            if not is_to_blame:
                return
            severity = "warn"
        else:
            self._verdicts |= dict.fromkeys(switches, "fail")
        parents = {self._topology.parent_of.get(name) for name in switches}
        blamed = parents.pop() if len(parents) == 1 else None
        message = f"{text}, and the slow paths do not point to a single one of them."
        if is_to_blame:
            blamed = switch
            message = (
                f"Switch {switch}: its uplink carries {efficiency:.0%} of what its nodes can send. "
                "No other uplink was loaded as heavily."
            )
        expected = uplink.demand * self._expected_efficiency
        finding = _switch_fault(blamed, message, uplink.carried, expected)
        found.findings.append(replace(finding, severity=severity))

    @property
    def _expected_efficiency(self) -> float:
        return 1 / (self._rules.oversubscription or 1)

    def _worst(self, switch: str) -> tuple[Lane, float]:
        uplinks = self._fabric_of_switch[switch].uplinks
        lanes = [lane for lane in self._lanes(switch) if lane in uplinks]
        lane = min(lanes, key=lambda lane: uplinks[lane].efficiency)
        return lane, uplinks[lane].efficiency

    def _load(self, switch: str, fabric: Fabric) -> float:
        """Return the load on the uplink, as a fraction of what all of its nodes could send."""
        present = len(fabric.behind[switch]) / self._sizes[switch]
        return present * min(map(fabric.load, self._lanes(switch)))

    def _lanes(self, switch: str) -> list[Lane]:
        rails = self._fabric_of_switch[switch].rails
        return [Lane(switch, rail, direction) for rail in rails for direction in DIRECTIONS]

    def _line_rate(self) -> float | None:
        """Return the median line rate, so that a degraded port is not judged by its own rate."""
        rates = [facts[LINE_RATE] for facts in self._conditions.values() if LINE_RATE in facts]
        return statistics.median_high(map(float, rates)) if rates else None


def _switch_fault(switch: str | None, message: str, measured: float, expected: float) -> Finding:
    action = "Check its uplinks' state, counters and cables, and the routing across them."
    return Finding(
        "fail", "switch", [], switch, UPLINK_BANDWIDTH, measured, expected, "GB/s", message, action
    )


def _where(lanes: set[Lane], fabric: Fabric) -> str:
    """Return text such as ` on rail 3, sending only,`. Empty for a single rail, slow both ways."""
    rails = sorted({lane.rail for lane in lanes})
    text = ""
    if len(fabric.rails) > 1:
        text = " on all rails"
        if len(rails) < len(fabric.rails):
            text = f" on rail {', '.join(map(str, rails))}"
    directions = {lane.direction for lane in lanes}
    if len(directions) == 1:
        text += ", sending only," if "out" in directions else ", receiving only,"
    return text
