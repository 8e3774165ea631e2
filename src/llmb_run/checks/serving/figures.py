"""Reads what AIPerf measured, and refuses a run that was not the work that we asked for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.contract.files import Json
from llmb_run.contract.params.serving import ServingParams
from llmb_run.contract.serving_tools import AIPERF_RELEASE

# Beyond any of these, the figures are the load generator's and not the server's.
_MAX_BUSY = 0.9
_MAX_TAKEN = 0.25
_MIN_IN_FLIGHT = 0.85
# The kernel counts CPU time in steps of 10 ms.
_MIN_SAMPLED_S = 0.15
_MORE_CORES = "Raise cpus_per_node, lower concurrency, or raise output_tokens."


class BadLoad(Exception):
    """Why a run's figures cannot be used."""


@dataclass(frozen=True)
class CpuUse:
    """Samples of one of AIPerf's processes: a time, and its CPU seconds until then."""

    # The others process records afterwards, so they may fall behind.
    times_requests: bool
    samples: list[tuple[float, float]] = field(default_factory=list)

    def share(self, began: float, ended: float) -> float:
        inside = [sample for sample in self.samples if began <= sample[0] <= ended]
        if not inside or inside[-1][0] - inside[0][0] < _MIN_SAMPLED_S:
            return 0
        return (inside[-1][1] - inside[0][1]) / (inside[-1][0] - inside[0][0])


@dataclass(frozen=True)
class LoadFigures:
    """One server's timed requests at one concurrency. Latencies are in ms."""

    tokens_per_s: float
    ttft_p50: float
    ttft_p99: float
    # AIPerf calls this inter-token latency: a reply's time after its first token, for each token.
    tpot_p50: float
    tpot_p99: float
    # The share of a core that the busiest of AIPerf's workers used.
    client_busy: float


def read_figures(
    folder: Path,
    params: ServingParams,
    users: int,
    client: Sequence[CpuUse],
    shared_cores: int,
) -> LoadFigures:
    """`client` has AIPerf's processes. `shared_cores` are those of a server that runs on CPUs."""
    with (folder / "profile_export.jsonl").open() as file:
        requests = [json.loads(line) for line in file]
    _check_requests(requests, params)
    timed = [item["metadata"] for item in requests]
    timed = [item for item in timed if item["benchmark_phase"] == "profiling"]
    if len(timed) != users * params.waves:
        raise BadLoad(f"AIPerf timed {len(timed)} of {users * params.waves} requests.")
    summary = json.loads((folder / "profile_export_aiperf.json").read_bytes())
    if not summary["aiperf_version"].startswith(f"{AIPERF_RELEASE}."):
        raise BadLoad(f"AIPerf is {summary['aiperf_version']}. Install {AIPERF_RELEASE}.")
    spans = [(item["request_start_ns"] / 1e9, item["request_end_ns"] / 1e9) for item in timed]
    began, ended = min(start for start, _ in spans), max(end for _, end in spans)
    busy = max((use.share(began, ended) for use in client if use.times_requests), default=0)
    if busy > _MAX_BUSY:
        raise BadLoad(f"AIPerf could not keep up: a process was {busy:.0%} busy. {_MORE_CORES}")
    taken = sum(use.share(began, ended) for use in client) / shared_cores if shared_cores else 0
    if taken > _MAX_TAKEN:
        raise BadLoad(f"AIPerf took {taken:.0%} of the server's cores. Use a larger model.")
    if (in_flight := _mean_in_flight(spans)) < _MIN_IN_FLIGHT * users:
        raise BadLoad(
            f"AIPerf could not keep up: it had {in_flight:.3g} requests in flight. {_MORE_CORES}"
        )
    ttft, tpot = summary["time_to_first_token"], summary["inter_token_latency"]
    rate = summary["output_token_throughput"]["avg"]
    return LoadFigures(rate, ttft["p50"], ttft["p99"], tpot["p50"], tpot["p99"], busy)


def _check_requests(requests: Sequence[Json], params: ServingParams) -> None:
    """Check every request, those of the warm-up too, by the server's own counts."""
    if errors := [item["error"] for item in requests if item.get("error")]:
        first = " ".join(str(errors[0].get("message")).split())[:300]
        raise BadLoad(f"{len(errors)} of {len(requests)} requests failed, the first with {first}")
    if len({item["metadata"]["conversation_id"] for item in requests}) < len(requests):
        raise BadLoad("AIPerf sent a prompt twice.")
    for request in requests:
        counts = {name: metric["value"] for name, metric in request["metrics"].items()}
        for what, name, wanted in (
            ("prompt", "usage_prompt_tokens", params.input_tokens),
            ("reply", "usage_completion_tokens", params.output_tokens),
        ):
            if counts.get(name) != wanted:
                raise BadLoad(
                    f"the server counted {counts.get(name, 'no')} tokens in a {what} of {wanted}. "
                    "Check engine_args, and that the model's context is long enough."
                )
        # SGLang leaves this count out if it is zero.
        if cached := counts.get("usage_prompt_cache_read_tokens"):
            raise BadLoad(
                f"the server took {cached} of a prompt's tokens from its cache. Check engine_args."
            )


def _mean_in_flight(spans: Sequence[tuple[float, float]]) -> float:
    """Return the mean number of open requests, until the last was sent and they began to drain."""
    first, last = min(start for start, _ in spans), max(start for start, _ in spans)
    return sum(min(end, last) - start for start, end in spans) / (last - first)
