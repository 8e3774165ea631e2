"""Finds slow devices, nodes and links."""

import itertools
import statistics
from collections.abc import Sequence
from functools import partial

from transfers import pair_bandwidth, pairings

from llmb_run.checks.collectives import flag_wrong_answers, run_collective
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json
from llmb_run.contract.records.result import Rank
from llmb_run.contract.records.slow_parts import (
    ALL_REDUCE,
    MATMUL,
    PAIR_BANDWIDTH,
    device_labels,
    slow_link,
)
from llmb_run.topology.fabric import port_limit_of
from llmb_run.topology.pairwise import blame_ends
from llmb_run.train.device import TORCH_DTYPES
from llmb_run.train.entry import main
from llmb_run.train.probe import matmul_rate, rank_limits, relative
from llmb_run.train.workload import Workload


class Nodes(Workload):
    """Times matmuls on every device, all-reduces over all, and transfers between pairs of nodes."""

    def run(self) -> int:
        session = self.session
        round_count = self.spec.params["matmul_rounds"]
        if self.spec.dtype not in TORCH_DTYPES:
            raise UserError(f"Use one of {', '.join(TORCH_DTYPES)} for the matmuls.")
        session.start(first_step=1, max_steps=round_count, peak_dtype=self.spec.dtype)
        rounds = [self._matmul_round(number) for number in range(1, round_count + 1)]
        limits = rank_limits(self.spec)
        speeds = _median_by_rank([relative(rates, limits) for rates in rounds])
        confirmed = limits.confirm(
            limits.slow_among(speeds),
            lambda: relative(self._matmul_rates("a confirming round"), limits),
        )
        slow_ranks = sorted(confirmed)
        all_reduces = self._all_reduces()
        pairs = self._pairs()
        badly_linked, slow_links = blame(pairs, limits.fixed_tolerance, limits.on_cpu)
        with_slow_device = {session.ranks[rank]["host"] for rank in slow_ranks}
        slow_nodes = {*badly_linked, *with_slow_device}
        if self.world.rank == 0:
            self._measure(_median_by_rank(rounds), all_reduces, pairs)
            links = [[node] for node in sorted(slow_nodes - with_slow_device)]
            links += [link for link in slow_links if slow_nodes.isdisjoint(link)]
            for item in map(slow_link, links):
                session.flag(
                    item.check, item.message, part="link", nodes=item.nodes, action=item.action
                )
        if not slow_nodes and not slow_links:
            session.say("No slow device, node or link was found.")
        is_valid = session.complete(
            peak_memory_gb=session.peak_memory_gb(),
            slow_ranks=slow_ranks,
            rank_speeds=[round(speed, 3) for speed in speeds],
        )
        return 0 if is_valid else 1

    def _measure(
        self, flops: Sequence[float], all_reduces: dict[int, float], pairs: Sequence[Json]
    ) -> None:
        """Report every figure. The gate judges only the largest all-reduce, as `busbw_gb_per_s`."""
        measure = partial(self.session.measure, better="higher", judged=False)
        ranks = [Rank(info["rank"], info["host"], info["device"]) for info in self.session.ranks]
        for labels, rate in zip(device_labels(ranks), flops, strict=True):
            measure(MATMUL, rate / 1e12, "TFLOPS", node=labels["node"], device=labels["device"])
        for size, rate in all_reduces.items():
            measure(ALL_REDUCE, rate, "GB/s", node=None, bytes=size)
        for pair in pairs:
            node, peer = pair["nodes"]
            measure(PAIR_BANDWIDTH, pair["gb_per_s"], "GB/s", node=node, peer=peer)

    def _matmul_round(self, number: int) -> list[float]:
        """Return each rank's FLOP/s. The round is recorded as a step, so the run reports TFLOPS."""
        seconds = self.spec.params["matmul_seconds"]
        rates = self._matmul_rates(f"matmul round {number}")
        flops = sum(rates) * seconds
        self.session.record("step", step=number, step_time_s=seconds, flops=flops, timed=True)
        self.session.say(
            f"step {number}  {min(rates) / 1e12:.4g} to {max(rates) / 1e12:.4g} TFLOPS"
        )
        return rates

    def _matmul_rates(self, activity: str) -> list[float]:
        size = self.spec.params["matmul_size"]
        seconds = self.spec.params["matmul_seconds"]
        self._expect(activity)
        self.world.barrier()
        rate = matmul_rate(self.world.device, TORCH_DTYPES[self.spec.dtype], size, seconds)
        return self.world.all_gather_scalar(rate)

    def _all_reduces(self) -> dict[int, float]:
        """Return the slowest rank's bus bandwidth by size, and flag a wrong sum."""
        world = self.world
        if world.size == 1:
            return {}
        largest = self.spec.params["max_message_mb"] * 2**20
        # A message holds at least one fp32 value for each rank.
        smaller = [4**power for power in range(5, 18) if 4 * world.size <= 4**power < largest]
        rates = {}
        is_always_right = True
        for size in [*smaller, largest]:
            self._expect(f"the all-reduce of {size} bytes")
            rate, is_right = run_collective(
                ALL_REDUCE, world.device, size, self.spec.params["iterations"]
            )
            rates[size] = min(world.all_gather_scalar(rate))
            is_always_right &= is_right
        flag_wrong_answers(self.session, "all-reduce", is_always_right)
        return rates

    def _pairs(self) -> list[Json]:
        """Time pairs of nodes, device to matching device. A pair's rate is that of its slowest."""
        params = self.spec.params
        ranks_of: dict[str, list[int]] = {}
        for info in self.session.ranks:
            ranks_of.setdefault(info["host"], []).append(info["rank"])
        hosts = list(ranks_of)
        size = params["pair_message_mb"] * 2**20
        measured = []
        for pairing in itertools.islice(pairings(len(hosts)), params["pair_rounds"]):
            self._expect("a transfer between pairs of nodes")
            host_pairs = [(hosts[one], hosts[other]) for one, other in pairing]
            peers = {}
            for first, second in host_pairs:
                for rank, peer in zip(ranks_of[first], ranks_of[second], strict=False):
                    peers[rank] = peer
                    peers[peer] = rank
            rates = pair_bandwidth(
                self.world, peers.get(self.world.rank), size, params["iterations"]
            )
            for first, second in host_pairs:
                slowest = min(rates[rank] for rank in ranks_of[first] if rank in peers)
                measured.append({"nodes": [first, second], "gb_per_s": slowest})
        return measured

    def _expect(self, activity: str) -> None:
        self.session.watchdog.expect(activity, self.spec.params["hang_timeout_s"])


def blame(
    pairs: Sequence[Json], tolerance: float = 0, on_cpu: bool = False
) -> tuple[list[str], list[list[str]]]:
    """Return the nodes that are slow with every partner, and the slow pairs of the other nodes."""
    rates = {(min(pair["nodes"]), max(pair["nodes"])): pair["gb_per_s"] for pair in pairs}
    if not rates:
        return [], []
    best = [max(of_node) for of_node in _by_node(rates).values()]
    limit = port_limit_of(best, tolerance or None, on_cpu)
    bad = [pair for pair, rate in rates.items() if rate < limit.floor]
    slow_nodes, unexplained = blame_ends(bad, rates.keys(), every_partner=True)
    # The best pairs may cross fewer switches than most. So a pair must also be well below what its
    # own two nodes usually reach with healthy partners.
    blamed = set(slow_nodes)
    others = {pair: rate for pair, rate in rates.items() if blamed.isdisjoint(pair)}
    usual = {node: statistics.median_high(of_node) for node, of_node in _by_node(others).items()}
    share = (1 - limit.tolerance) ** 2
    slow_pairs = [[a, b] for a, b in unexplained if rates[a, b] < share * min(usual[a], usual[b])]
    return slow_nodes, slow_pairs


def _by_node(rates: dict[tuple[str, str], float]) -> dict[str, list[float]]:
    by_node: dict[str, list[float]] = {}
    for pair, rate in rates.items():
        for node in pair:
            by_node.setdefault(node, []).append(rate)
    return by_node


def _median_by_rank(rounds: Sequence[list[float]]) -> list[float]:
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


if __name__ == "__main__":
    main(Nodes)
