"""Runs grouped into configurations. The report's JSON is also the format of a baseline."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import datetime, timezone
from typing import Any, TypeVar

from llmb_run import __version__
from llmb_run.contract.files import Json
from llmb_run.contract.fitting import FITTED_PARAMS
from llmb_run.contract.params.schema import core_default
from llmb_run.results.intervals import outliers, summary
from llmb_run.runs.run import Run

SCHEMA_VERSION = 1
IDENTITY = ("workload", "model_size", "dtype", "scale")
# The first that a configuration has is its throughput.
RATES = ("tokens_per_s", "tflops_per_device", "samples_per_s")
BUS = "busbw_gb_per_s"
METRICS = (*RATES, "step_time_s", "mfu", "peak_memory_gb", BUS)
T = TypeVar("T")


def build_report(runs: Sequence[Run]) -> Json:
    groups = grouped((run for run in runs if run.fault is None), _configuration_key)
    configurations = [_configuration(group) for group in groups]
    configurations.sort(key=lambda each: tuple(each[name] for name in IDENTITY))
    _add_scaling(configurations)
    return {
        "schema_version": SCHEMA_VERSION,
        "llmb_run": __version__,
        "generated_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "configurations": configurations,
        "invalid": [_left_out(run) for run in runs if run.failed],
        "unfinished": [_left_out(run) for run in runs if run.fault and not run.failed],
    }


def label(entry: Json) -> str:
    settings = [
        f"{k}={v}" for k, v in {**entry.get("overrides", {}), **entry.get("env", {})}.items()
    ]
    name = f"{entry['workload']}_{entry['model_size']} {entry['dtype']} x{entry['scale']}"
    return " ".join([name, *settings])


def rate_of(configuration: Json) -> str:
    return next((name for name in RATES if configuration[name]), "step_time_s")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _work(run: Run) -> Json:
    """The parameters that can change the speed."""
    work = dict(run.record.params)
    for name in run.record.incidental_params:
        work.pop(name, None)
    return work


def _distinctive(work: Json) -> Json:
    """Without the core's defaults, so that a run older than a parameter keeps its group."""
    distinctive = {name: value for name, value in work.items() if value != core_default(name)}
    if work.get("gradient_checkpointing"):
        distinctive.pop("recompute_layers", None)  # all of them, however many
    return distinctive


def _configuration_key(run: Run) -> Hashable:
    record, result = run.record, run.result or {}
    work = sorted(_distinctive(_work(run)).items())
    return (
        (record.workload, record.model_size, record.dtype, record.scale, record.gpu_type),
        (record.proxy, result["flops_convention"], *result["stand_ins"]),
        tuple(work) if run.native else repr(work),
        frozenset(record.env.items()),
    )


def _described(run: Run) -> Json:
    record, work = run.record, _work(run)
    return {
        **{name: getattr(record, name) for name in (*IDENTITY, "gpu_type", "proxy", "env")},
        "params": work,
        "overrides": {name: value for name, value in record.overrides.items() if name in work},
    }


def _configuration(runs: Sequence[Run]) -> Json:
    results = [run.result or {} for run in runs]
    latest, values = results[-1], {name: [_metric(r, name) for r in results] for name in METRICS}
    entry = _described(runs[-1]) | {
        **{name: latest[name] for name in ("stand_ins", "flops_convention", "device", "peak")},
        **{name: summary([v for v in own if v is not None]) for name, own in values.items()},
        "scaling_efficiency": None,
    }
    name = rate_of(entry)
    speeds = [1 / v if name == "step_time_s" else v or 0 for v in values[name]]
    steps = latest["step_time_s"]
    slow = [
        {**rank, "job_id": run.record.job_id}
        for run, result in zip(runs, results, strict=True)
        for rank in (result["ranks"] if result["slow_ranks"] else ())
        if rank["rank"] in result["slow_ranks"]
    ]
    checks = [result["node_checks"] for result in results if result["node_checks"]]
    return entry | {
        # Stands in for the spread between runs, when there is only one.
        "step_spread": steps["stdev"] and steps["stdev"] / steps["mean"],
        "timed_steps": latest["timed_steps"],
        "outliers": [r.record.job_id for r, odd in zip(runs, outliers(speeds), strict=True) if odd],
        "slow_ranks": slow,
        "slow_nodes": sorted({r["host"] for r in slow}.union(*(c["slow_nodes"] for c in checks))),
        "slow_links": sorted({" - ".join(link) for own in checks for link in own["slow_links"]}),
        "versions": _seen(result["versions"] for result in results),
        "environment": _seen(result["environment"] for result in results),
        "job_ids": [run.record.job_id for run in runs],
        "run_ids": [run.record.id for run in runs],
    }


def _metric(result: Json, name: str) -> Any:
    if name == BUS:
        sizes = result["node_checks"] and result["node_checks"]["all_reduce"]
        return sizes[-1][BUS] if sizes else None
    return result[name]["mean"] if name == "step_time_s" else result[name]


def _seen(mappings: Iterable[Json]) -> dict[str, str]:
    """Every value that the runs had for each name, the oldest first."""
    seen: dict[str, list[str]] = {}
    for name, value in dict.fromkeys(item for mapping in mappings for item in mapping.items()):
        seen.setdefault(name, []).append(value)
    return {name: " | ".join(values) for name, values in seen.items() if name != "MASTER_ADDR"}


def family_key(entry: Json) -> Hashable:
    """The same request at any scale. What is fitted to each, such as grad_accum, may differ."""
    names = (
        "workload",
        "model_size",
        "dtype",
        "gpu_type",
        "proxy",
        "stand_ins",
        "flops_convention",
    )
    work = {k: v for k, v in _distinctive(entry["params"]).items() if k not in FITTED_PARAMS}
    work |= entry["overrides"]
    return repr(
        [[entry[name] for name in names], sorted(work.items()), sorted(entry["env"].items())]
    )


def per_device(entry: Json) -> float:
    name = rate_of(entry)
    if name == "step_time_s":
        return math.nan  # without a batch size, a time says nothing of throughput
    return float(entry[name]["mean"] / (1 if name == "tflops_per_device" else entry["scale"]))


def _add_scaling(configurations: Sequence[Json]) -> None:
    for family in grouped(configurations, family_key):
        smallest = min(family, key=lambda entry: int(entry["scale"]))
        for entry in family:
            efficiency = per_device(entry) / per_device(smallest)
            entry["scaling_efficiency"] = None if math.isnan(efficiency) else efficiency


def _left_out(run: Run) -> Json:
    return _described(run) | {
        "job_id": run.record.job_id,
        "run_id": run.record.id,
        "state": run.status.state,
        "reason": run.fault,
    }


def findings(report: Json) -> list[str]:
    """What someone accepting the cluster must know, the gravest first."""
    slow, odd = [], []
    for entry in report["configurations"]:
        slow += [
            f"Slow: {rank['host']} {rank['device']} (rank {rank['rank']}) ran at "
            f"{rank['speed']:.0%} of the others' speed in job {rank['job_id']}."
            for rank in entry["slow_ranks"]
        ]
        slow += [f"Slow link: {link}." for link in entry["slow_links"]]
        if entry["outliers"]:
            odd.append(
                f"Outlier among the repeats of {label(entry)}: job {_few(entry['outliers'])}."
            )
    if nodes := sorted(
        {node for entry in report["configurations"] for node in entry["slow_nodes"]}
    ):
        slow.append(f"Leave the slow nodes out with --exclude {','.join(nodes)}")
    invalid = [f"{len(report['invalid'])} run(s) gave no valid result."] * bool(report["invalid"])
    return [*slow, *invalid, *odd]


def _few(ids: Sequence[str]) -> str:
    return ", ".join(ids[:8]) + f" and {len(ids) - 8} more" * (len(ids) > 8)
