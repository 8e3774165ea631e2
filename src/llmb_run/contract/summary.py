"""result.json: a run's events boiled down to its numbers and whether they can be trusted."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from llmb_run.contract.events import read_events
from llmb_run.contract.files import Json, write_json

RESULT_FILE = "result.json"
SCHEMA_VERSION = 1


def write_result(run_dir: Path) -> Json:
    result = summarise(read_events(run_dir))
    write_json(run_dir / RESULT_FILE, result)
    return result


def summarise(events: Sequence[Json]) -> Json:
    start, steps, end = _surviving(events)
    timed = [step for step in steps if step["timed"]]
    rates = _rates(timed, start)
    reason = _gap(events) or _invalid_reason(start, steps, end, rates["mfu"])
    ranks = start.get("ranks", [])
    return {
        "schema_version": SCHEMA_VERSION,
        "valid": reason is None,
        "invalid_reason": reason,
        "world_size": len(ranks),
        "nodes": list(dict.fromkeys(rank["host"] for rank in ranks)),
        "backend": start.get("backend"),
        "device": start.get("device_name"),
        "steps": len(steps),
        "timed_steps": len(timed),
        **rates,
        "peak_memory_gb": end.get("peak_memory_gb"),
        "loss": {
            "first": steps[0].get("loss") if steps else None,
            "last": steps[-1].get("loss") if steps else None,
        },
        "slow_ranks": end.get("slow_ranks", []),
        "ranks": [
            {name: rank[name] for name in ("rank", "host", "device")} | {"speed": speed}
            for rank, speed in zip(
                ranks, end.get("rank_speeds") or [None] * len(ranks), strict=False
            )
        ],
        "node_checks": end.get("node_checks"),
        "evaluation": end.get("evaluation"),
        "data": start.get("data"),
        "flops_convention": start.get("flops_convention"),
        "peak": start.get("peak"),
        "precision": start.get("precision"),
        "versions": start.get("versions", {}),
        "environment": start.get("environment", {}),
        "stand_ins": start.get("stand_ins", []),
    }


def _surviving(events: Sequence[Json]) -> tuple[Json, list[Json], Json]:
    """The last start and its end, and the steps that no restart has done again."""
    start: Json = {}
    end: Json = {}
    steps: list[Json] = []
    for event in events:
        if event["event"] == "start":
            start, end = event, {}
            steps = [step for step in steps if step["step"] < event["first_step"]]
        elif event["event"] == "step":
            steps.append(event)
        elif event["event"] == "end":
            end = event
    return start, steps, end


def _gap(events: Sequence[Json]) -> str | None:
    """Among events that came home through a log."""
    last: dict[int, int] = {}
    for event in events:
        if "number" in event and event["number"] != last.get(event["attempt"], 0) + 1:
            return f"the log has a gap before event {event['number']}; it may have been rotated"
        last[event.get("attempt", 0)] = event.get("number", 0)
    return None


def _rates(timed: Sequence[Json], start: Json) -> Json:
    times = [step["step_time_s"] for step in timed]

    def per_second(name: str) -> float | None:
        if not timed or any(step.get(name) is None for step in timed):
            return None
        return float(sum(step[name] for step in timed) / sum(times))

    flops = per_second("flops")
    tflops = flops / len(start["ranks"]) / 1e12 if flops and start else None
    peak = start.get("peak")
    return {
        "step_time_s": step_time_statistics(times),
        "samples_per_s": per_second("samples"),
        "tokens_per_s": per_second("tokens"),
        "supervised_tokens_per_s": per_second("supervised_tokens"),
        "padded_tokens_per_s": per_second("padded_tokens"),
        "tflops_per_device": tflops,
        "mfu": tflops / peak["tflops"] if tflops and peak else None,
    }


def step_time_statistics(times: Sequence[float]) -> Json:
    return {
        "mean": statistics.fmean(times) if times else None,
        "median": statistics.median(times) if times else None,
        "p95": _percentile(sorted(times), 0.95) if times else None,
        "stdev": statistics.stdev(times) if len(times) > 1 else None,
    }


def _percentile(ordered: Sequence[float], share: float) -> float:
    position = share * (len(ordered) - 1)
    below = int(position)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (position - below) * (ordered[above] - ordered[below])


def _invalid_reason(start: Json, steps: Sequence[Json], end: Json, mfu: float | None) -> str | None:
    for step in steps:
        if step.get("loss", 0) is None:
            return f"the loss is not finite at step {step['step']}"
    if end and end["status"] != "completed":
        return str(end["reason"])
    if not start:
        return "training never started"
    if len(start["ranks"]) != start["planned_world_size"]:
        return f"the world size is {len(start['ranks'])}, not {start['planned_world_size']}"
    if not end:
        return f"no end record: the run broke off after {len(steps)} of {start['max_steps']} steps"
    if [step["step"] for step in steps] != list(range(1, start["max_steps"] + 1)):
        return f"the events do not hold each of the {start['max_steps']} steps once"
    if not any(step["timed"] for step in steps):
        return "no step was timed: raise max_steps or lower timing_warmup_steps"
    if mfu is not None and mfu > 1:
        return f"an MFU of {mfu:.0%} is impossible: check the peak of {start['peak']['tflops']}"
    return None
