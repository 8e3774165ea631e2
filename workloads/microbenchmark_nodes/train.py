"""Singles out slow devices, nodes and links."""

import itertools
import statistics
from collections.abc import Sequence

from transfers import all_reduce_bandwidth, pair_bandwidth, pairings

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json
from llmb_run.train.device import TORCH_DTYPES
from llmb_run.train.entry import main
from llmb_run.train.probe import SLOW_BELOW, matmul_rate, relative
from llmb_run.train.workload import Workload

# Healthy links differ more than healthy devices do: some pairs share a switch and some do not.
_SLOW_LINK_BELOW = 0.5


class Nodes(Workload):
    def run(self) -> int:
        session, params = self.session, self.spec.params
        if self.spec.dtype not in TORCH_DTYPES:
            raise UserError(f"Use one of {', '.join(TORCH_DTYPES)} for the matmuls.")
        session.start(1, params["matmul_rounds"], self.spec.dtype)
        rounds = [self._matmul_round(number + 1) for number in range(params["matmul_rounds"])]
        speeds = [statistics.median(own) for own in zip(*map(relative, rounds), strict=True)]
        slow_ranks = [rank for rank, speed in enumerate(speeds) if speed < SLOW_BELOW]
        all_reduce, pairs = self._all_reduces(), self._pairs()
        badly_linked, slow_links = blame(pairs)
        slow_nodes = sorted({*badly_linked, *(session.ranks[rank]["host"] for rank in slow_ranks)})
        checks = {
            "matmul_tflops": [statistics.median(own) / 1e12 for own in zip(*rounds, strict=True)],
            "all_reduce": all_reduce,
            "pairs": pairs,
            "slow_nodes": slow_nodes,
            "slow_links": [link for link in slow_links if not set(link) & set(slow_nodes)],
        }
        is_valid = session.complete(
            peak_memory_gb=session.peak_memory_gb(),
            slow_ranks=slow_ranks,
            rank_speeds=[round(speed, 3) for speed in speeds],
            node_checks=checks,
        )
        return 0 if is_valid else 1

    def _matmul_round(self, number: int) -> list[float]:
        size, seconds = self.spec.params["matmul_size"], self.spec.params["matmul_seconds"]
        self._expect(f"matmul round {number}")
        self.world.barrier()
        own = matmul_rate(self.world.device, TORCH_DTYPES[self.spec.dtype], size, seconds)
        rates = self.world.numbers(own)
        flops = sum(rates) * seconds
        self.session.record("step", step=number, step_time_s=seconds, flops=flops, timed=True)
        self.session.say(
            f"step {number}  {min(rates) / 1e12:.4g} to {max(rates) / 1e12:.4g} TFLOPS"
        )
        return rates

    def _all_reduces(self) -> list[Json]:
        largest, measured = self.spec.params["max_message_mb"] * 2**20, []
        sizes = {largest, *(4**power for power in range(5, 18) if 4**power < largest)}
        for size in sorted(sizes) if self.world.size > 1 else ():
            self._expect(f"the all-reduce of {size} bytes")
            measured.append(all_reduce_bandwidth(self.world, size, self.spec.params["iterations"]))
        return measured

    def _pairs(self) -> list[Json]:
        """Each device talks to its opposite number, and a pair is as fast as its slowest two."""
        params, ranks_of, measured = self.spec.params, dict[str, list[int]](), []
        for rank in self.session.ranks:
            ranks_of.setdefault(rank["host"], []).append(rank["rank"])
        hosts, size = list(ranks_of), params["pair_message_mb"] * 2**20
        for pairs in itertools.islice(pairings(len(hosts)), params["pair_rounds"]):
            self._expect("a transfer between pairs of nodes")
            links = {
                (hosts[a], hosts[b]): list(
                    zip(ranks_of[hosts[a]], ranks_of[hosts[b]], strict=False)
                )
                for a, b in pairs
            }
            peers = {a: b for own in links.values() for link in own for a, b in (link, link[::-1])}
            rates = pair_bandwidth(
                self.world, peers.get(self.world.rank), size, params["iterations"]
            )
            measured += [
                {"nodes": list(nodes), "gb_per_s": min(rates[rank] for rank, _ in own)}
                for nodes, own in links.items()
            ]
        return measured

    def _expect(self, activity: str) -> None:
        self.session.watchdog.expect(activity, self.spec.params["hang_timeout_s"])


def blame(pairs: Sequence[Json]) -> tuple[list[str], list[list[str]]]:
    """The nodes that are slow with every partner, and all slow pairs."""
    speeds = relative([pair["gb_per_s"] for pair in pairs]) if pairs else []
    slow, verdicts = [], dict[str, list[bool]]()
    for pair, speed in zip(pairs, speeds, strict=True):
        slow += [pair["nodes"]] * (speed < _SLOW_LINK_BELOW)
        for node in pair["nodes"]:
            verdicts.setdefault(node, []).append(speed < _SLOW_LINK_BELOW)
    return [node for node, own in verdicts.items() if len(own) > 1 and all(own)], slow


if __name__ == "__main__":
    main(Nodes)
