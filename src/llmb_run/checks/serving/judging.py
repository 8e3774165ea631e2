"""Turns the servers' figures into the job's measurements and findings."""

import statistics
from collections.abc import Mapping, Sequence

from llmb_run.checks.serving.figures import LoadFigures
from llmb_run.contract.kinds import serving as names
from llmb_run.contract.params.serving import VLLM, ServingParams
from llmb_run.contract.records.measurement import Reporter
from llmb_run.contract.records.result import DEVICE_SPEED
from llmb_run.contract.records.spec import JobSpec
from llmb_run.topology.ranks import RankLimits

# A server's node and devices.
Replica = tuple[str, str]
Round = Mapping[Replica, LoadFigures]

_LATENCIES = ("ttft_p50", "ttft_p99", names.MEDIAN_TPOT, "tpot_p99")
# NVIDIA's AI Cluster Runtime measured 108,790 output tokens/s on 8 H100s with these settings:
# recipes/overlays/h100-eks-ubuntu-inference-dynamo.yaml in NVIDIA/aicr. Its requests repeat 100
# prompts with vLLM's prefix cache on, which spares most of their prefill. So it is not a limit.
_PUBLISHED_RATE = 108_790 / 8
_PUBLISHED_ON = ("h100", "bf16")
_PUBLISHED_PARAMS = {
    "model": "Qwen/Qwen3-8B",
    "engine": VLLM,
    "engine_args": "none",
    "tp": 1,
    "input_tokens": 128,
    "output_tokens": 128,
    "concurrency": 256,
}


class ServingJudge:
    """Reports for the whole job. Only each server's throughput is left for the gate to judge."""

    def __init__(self, reporter: Reporter, spec: JobSpec) -> None:
        self._reporter = reporter
        self._spec = spec
        self._params = ServingParams.of(spec.params)
        self._peers = RankLimits(not spec.hardware.is_gpu, self._params.slow_tolerance)

    def per_device(self, figures: Round) -> float:
        return statistics.fmean(own.tokens_per_s for own in figures.values()) / self._params.tp

    def report_level(self, users: int, figures: Round) -> None:
        """Report the servers' mean throughput, and the worst of their latencies."""
        labels = {names.CONCURRENCY: users}
        self._show(names.LEVEL_THROUGHPUT, self.per_device(figures), names.PER_DEVICE, labels)
        for name in _LATENCIES:
            self._show(name, _worst(figures, name), "ms", labels, is_cost=True)

    def slow_among(self, figures: Round) -> dict[Replica, float]:
        """Return the servers that are slower than their peers, with their relative speeds."""
        limit = self._peers.of([own.tokens_per_s for own in figures.values()])
        return {
            replica: own.tokens_per_s / limit.typical
            for replica, own in figures.items()
            if own.tokens_per_s < limit.floor
        }

    def report_servers(self, rounds: Sequence[Round]) -> None:
        """Report the highest concurrency. A server is slow if it was in all of these rounds."""
        tp = self._params.tp
        for figures in rounds:
            for (node, device), own in figures.items():
                rate, unit = own.tokens_per_s / tp, names.PER_DEVICE
                self._reporter.measure(
                    names.OUTPUT_THROUGHPUT, rate, unit, "higher", node=node, device=device
                )
            mean = self.per_device(figures)
            self._show("total_output_throughput", mean * self._spec.scale, "tokens/s", {})
            if self._is_published_work():
                self._show("share_of_published", mean / _PUBLISHED_RATE, "share", {})
            self._show("client_busy", _worst(figures, "client_busy"), "share", {}, is_cost=True)
        slow = list(map(self.slow_among, rounds))
        for replica in dict.fromkeys(replica for found in slow for replica in found):
            self._flag_slow(replica, [found[replica] for found in slow if replica in found], rounds)

    def report_limits(self, levels: Mapping[int, Sequence[Round]]) -> None:
        """Report the highest rate at which every server met the user's limits, if there are any."""
        given = {"ttft": self._params.max_ttft_ms, "tpot": self._params.max_tpot_ms}
        limits = {name: limit for name, limit in given.items() if limit}
        if not limits:
            return

        def worst(users: int, name: str) -> float:
            return max(_worst(figures, f"{name}_p99") for figures in levels[users])

        met = [
            (statistics.fmean(map(self.per_device, rounds)), users)
            for users, rounds in levels.items()
            if all(worst(users, name) <= limit for name, limit in limits.items())
        ]
        rate, users = max(met, default=(0, 0))
        labels = {f"{name}_ms": limit for name, limit in limits.items()}
        self._show("throughput_within_limits", rate, names.PER_DEVICE, labels)
        self._show("concurrency_within_limits", users, "requests", labels)
        if not met:
            lowest = min(levels)
            missed = " and ".join(
                f"the p99 {name.upper()} was {worst(lowest, name):,.1f} ms against {limit:,}"
                for name, limit in limits.items()
                if worst(lowest, name) > limit
            )
            self._reporter.flag(
                "latency_limits",
                f"No level met the latency limits: at concurrency {lowest}, {missed}",
                kind="slow",
                nodes=[],
                action="Try a lower concurrency, a higher tp or another engine.",
            )

    def _flag_slow(self, replica: Replica, shares: list[float], rounds: Sequence[Round]) -> None:
        node, device = replica
        is_confirmed = len(shares) == len(rounds)
        message = f"{node} {device} served at {statistics.fmean(shares):.0%} of the others' speed"
        self._reporter.flag(
            DEVICE_SPEED if is_confirmed else "steady_serving",
            f"Slow: {message}" if is_confirmed else f"{message} in one of {len(rounds)} rounds",
            severity="fail" if is_confirmed else "warn",
            part="device",
            kind="slow" if is_confirmed else "unsteady",
            nodes=node,
            action="Test the node with `llmb-run accept`." if is_confirmed else "Run it again.",
        )

    def _is_published_work(self) -> bool:
        spec = self._spec
        is_same_device = (spec.gpu_type, spec.dtype) == _PUBLISHED_ON
        return is_same_device and _PUBLISHED_PARAMS.items() <= spec.params.items()

    def _show(
        self, name: str, value: float, unit: str, labels: Mapping[str, int], is_cost: bool = False
    ) -> None:
        self._reporter.measure(
            name, value, unit, "lower" if is_cost else "higher", judged=False, node=None, **labels
        )


def _worst(figures: Round, name: str) -> float:
    return float(max(getattr(own, name) for own in figures.values()))
