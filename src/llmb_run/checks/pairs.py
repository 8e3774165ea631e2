"""The fabric test: rounds of transfers between pairs of nodes, on all rails at once."""

import statistics
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from llmb_run.checks.node import ports
from llmb_run.contract.errors import UserError
from llmb_run.contract.records.measurement import LINE_RATE, UNREAD, Transfer
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.topology.fabric import Fabric
from llmb_run.topology.rounds import Pair, next_round
from llmb_run.topology.tree import Topology
from llmb_run.train.device import synchronize
from llmb_run.train.numa import pci_address
from llmb_run.train.workload import Workload

# A message's first number says whether more will follow.
_MORE, _LAST = 0, 1
_MIN_MESSAGES = 3


class Pairs(Workload):
    """Rank 0 plans each round from the earlier ones, so suspects are retested in the same job."""

    def run(self) -> int:
        session = self.session
        world = self.world
        session.start(first_step=1, max_steps=0, peak_dtype=self.spec.dtype)
        self._ranks_of: dict[str, list[int]] = {}
        for info in session.ranks:
            self._ranks_of.setdefault(info["host"], []).append(info["rank"])
        if len(self._ranks_of) < 2:
            raise UserError("All ranks are on one node, so there is no pair to test.")
        self._place = self._ranks_of[session.node].index(world.rank)
        ports_before = ports.read_ports()
        own_ports = self._choose_rails(ports_before)
        count = self.spec.params["pair_message_mb"] * 2**20 // 4
        self._pattern = torch.arange(count, dtype=torch.int32, device=world.device)
        self._message = self._pattern.clone()

        transfers: list[Transfer] = []
        number = 0
        while pairs := world.broadcast(None if world.rank else next_round(self._fabric(transfers))):
            number += 1
            for turn in (0, 1):
                directed = [(second, first) for first, second in pairs] if turn else pairs
                transfers += self._turn(number, turn, directed)
            rates = [rate for item in transfers if item.round == number for rate in item.rates]
            if rates:
                session.say(f"round {number}: {min(rates):.4g} to {max(rates):.4g} GB/s")
        self._report_ports(ports_before, own_ports)
        if world.rank == 0:
            self._report_rates(self._fabric(transfers))
        return 0 if session.complete() else 1

    def _fabric(self, transfers: Sequence[Transfer]) -> Fabric:
        params = self.spec.params
        return Fabric(
            Topology.parse(params["topology"]),
            list(self._ranks_of),
            transfers,
            params["pair_tolerance"] or None,
            params["known_gb_per_s"],
            on_cpu=self.world.device.type == "cpu",
        )

    def _choose_rails(self, found: Sequence[ports.Port]) -> list[ports.Port]:
        """Choose which ranks of each node take part, one per port. Return this rank's ports."""
        world = self.world
        per_node = min(map(len, self._ranks_of.values()))
        by_gpu = {}
        if world.device.type == "cuda":
            addresses = [pci_address(index) for index in range(torch.cuda.device_count())]
            by_gpu = ports.rails_of(addresses, found)
        usable = tuple(sorted(gpu for gpu in by_gpu if gpu < per_node))
        # A node that has lost a port must not change the rails of the others.
        proposals = world.gather(usable)
        self._rails = world.broadcast(statistics.mode(proposals) if proposals else ())
        if wanted := self.spec.params["rails"]:
            self._rails = tuple(range(min(wanted, per_node)))
        if not self._rails:
            self._rails = (0,)
            if world.device.type == "cuda" and self._place == 0:
                reason = "no port was found near the GPUs, so only one rail was tested; see `rails`"
                self.session.note(UNREAD, {"the rails": reason})
        return by_gpu.get(self._place, [])

    def _turn(self, number: int, turn: int, pairs: Sequence[Pair]) -> list[Transfer]:
        """Run one direction of every pair. Return the transfers on rank 0, and [] elsewhere."""
        session = self.session
        session.watchdog.expect(f"round {number}", self.spec.params["hang_timeout_s"])
        partner = None
        is_sender = False
        for sender, receiver in pairs:
            if self._place in self._rails and session.node in (sender, receiver):
                is_sender = session.node == sender
                partner = self._ranks_of[receiver if is_sender else sender][self._place]
        if partner is not None:  # a warm-up transfer, since connecting may take seconds
            self._message.copy_(self._pattern)
            (dist.send if is_sender else dist.recv)(self._message, partner)
        self.world.barrier()
        rate = 0.0
        if partner is not None and is_sender:
            self._send(partner)
        elif partner is not None:
            rate = self._receive(partner)
        session.watchdog.advance()
        rates = self.world.all_gather_scalar(rate)
        if self.world.rank != 0:
            return []
        transfers = []
        for sender, receiver in pairs:
            by_rail = [
                float(f"{rates[self._ranks_of[receiver][rail]]:.5g}") for rail in self._rails
            ]
            transfers.append(Transfer(number, turn, sender, receiver, by_rail))
            session.record("pair_transfer", pair_transfer=transfers[-1])
        return transfers

    def _send(self, partner: int) -> None:
        """Send for a fixed time, so that slow and fast pairs load the uplinks equally long."""
        ends_at = time.perf_counter() + self.spec.params["pair_seconds"]
        sent = 0
        while time.perf_counter() < ends_at or sent < _MIN_MESSAGES:
            dist.send(self._message, partner)
            synchronize(self.world.device)
            sent += 1
        self._message[0] = _LAST
        dist.send(self._message, partner)

    def _receive(self, partner: int) -> float:
        """Receive, and return the GB/s from the end of the first message to that of the last."""
        self._message.zero_()
        arrivals = []
        marker = _MORE
        while marker == _MORE:
            dist.recv(self._message, partner)
            marker = int(self._message[0])
            arrivals.append(time.perf_counter())
        if marker != _LAST or not torch.equal(self._message[1:], self._pattern[1:]):
            sender = self.session.ranks[partner]["host"]
            self.session.flag(
                "wrong_transfer",
                f"{self.session.node}: data received from {sender} differs from what was sent.",
                part="link",
                action="Data is being corrupted. Check both nodes' adapters, cables and memory.",
            )
        return (len(arrivals) - 1) * self._message.nbytes / (arrivals[-1] - arrivals[0]) / 1e9

    def _report_ports(self, before: Sequence[ports.Port], own: Sequence[ports.Port]) -> None:
        rises = ports.new_errors(before, ports.read_ports())
        if self._place == 0:
            ports.flag_new_errors(rises, self.session)
        if own and self._place in self._rails:
            errors = {name: rise for port in own for name, rise in rises.get(port.name, {}).items()}
            facts = {
                "port": " and ".join(port.name for port in own),
                LINE_RATE: f"{sum(port.gbit_per_s for port in own):g}",
                "new errors": ports.errors_text(errors),
            }
            self.session.note(PAIR_BANDWIDTH, facts, f"rail {self._rails.index(self._place)}")

    def _report_rates(self, fabric: Fabric) -> None:
        """Report each node's slowest lane in the result. `accept` uses the raw transfers."""
        lowest: dict[str, float] = {}
        for lane, rate in fabric.best.items():
            lowest[lane.owner] = min(rate, lowest.get(lane.owner, rate))
        for node, rate in lowest.items():
            self.session.measure(PAIR_BANDWIDTH, rate, "GB/s", "higher", node=node)
