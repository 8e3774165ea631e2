"""Grouping runs into configurations, and summarising each."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import TypeVar

from llmb_run import __version__
from llmb_run.contract.fitting import FITTED_PARAMS
from llmb_run.contract.node_checks import NodeChecks, slow_nodes
from llmb_run.contract.param_schema import core_default
from llmb_run.contract.result import Result
from llmb_run.results.intervals import outliers, statistic_of
from llmb_run.results.model import (
    Configuration,
    JobFinding,
    LeftOutRun,
    Metric,
    Params,
    Report,
    Series,
    Setup,
    SlowRank,
    Statistic,
)
from llmb_run.runs.run import Run

T = TypeVar("T")
_ValidRun = tuple[Run, Result]


def build_report(runs: Sequence[Run]) -> Report:
    """Summarise the valid runs by configuration, and list the others apart."""
    valid = [(run, run.result) for run in runs if run.result and run.fault is None]
    configurations = [_configuration(group) for group in grouped(valid, _configuration_key)]
    configurations.sort(key=lambda configuration: configuration.identity)
    return Report(
        llmb_run=__version__,
        generated_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        configurations=_with_scaling(configurations),
        invalid=[_left_out(run) for run in runs if run.failed],
        unfinished=[_left_out(run) for run in runs if run.fault and not run.failed],
    )


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items with equal keys together, in the order in which they first come."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def scaling_key(configuration: Configuration) -> Hashable:
    """What the same request has in common at every scale."""
    # What is fitted to each scale, such as grad_accum, may differ.
    params = {
        name: value
        for name, value in _without_defaults(configuration.params).items()
        if name not in FITTED_PARAMS
    }
    return (
        configuration.workload,
        configuration.model_size,
        configuration.dtype,
        configuration.gpu_type,
        configuration.proxy,
        configuration.flops_convention,
        tuple(configuration.stand_ins),
        repr(sorted((params | configuration.overrides).items())),
        frozenset(configuration.env.items()),
    )


def throughput_per_device(configuration: Configuration) -> float | None:
    """None where only a step time is known, which says nothing without a batch size."""
    metric = configuration.throughput_metric
    if configuration.throughput is None or metric == "step_time_s":
        return None
    if metric == "tflops_per_device":
        return configuration.throughput.mean
    return configuration.throughput.mean / configuration.scale


def _speed_params(run: Run) -> Params:
    """The parameters that can change the speed."""
    params = dict(run.record.params)
    for name in run.record.incidental_params:
        params.pop(name, None)
    return params


def _without_defaults(params: Params) -> Params:
    """Leave the core's defaults out, so that a run older than a parameter keeps its group."""
    kept = {name: value for name, value in params.items() if value != core_default(name)}
    if params.get("gradient_checkpointing"):
        kept.pop("recompute_layers", None)  # all of them, however many
    return kept


def _configuration_key(valid_run: _ValidRun) -> Hashable:
    run, result = valid_run
    record = run.record
    params = sorted(_without_defaults(_speed_params(run)).items())
    return (
        (record.workload, record.model_size, record.dtype, record.scale, record.gpu_type),
        (record.proxy, result.flops_convention, *result.stand_ins),
        tuple(params) if run.native else repr(params),  # an outside recipe's may be lists
        frozenset(record.env.items()),
    )


def _setup(run: Run) -> Setup:
    record = run.record
    params = _speed_params(run)
    return Setup(
        workload=record.workload,
        model_size=record.model_size,
        dtype=record.dtype,
        scale=record.scale,
        gpu_type=record.gpu_type,
        proxy=record.proxy,
        env=record.env,
        params=params,
        resources=record.resources,
        overrides={name: value for name, value in record.overrides.items() if name in params},
    )


def _configuration(runs: Sequence[_ValidRun]) -> Configuration:
    results = [result for _, result in runs]
    latest_run, latest = runs[-1]
    times = latest.step_time_s

    def statistic(metric: Metric) -> Statistic | None:
        values = [value for result in results if (value := _value(result, metric)) is not None]
        return statistic_of(values) if values else None

    slow_links = {
        " - ".join(link) for result in results for link in NodeChecks.of(result).slow_links
    }
    configuration = Configuration(
        **vars(_setup(latest_run)),
        stand_ins=latest.stand_ins,
        flops_convention=latest.flops_convention,
        device=latest.device,
        peak=latest.peak,
        tokens_per_s=statistic("tokens_per_s"),
        tflops_per_device=statistic("tflops_per_device"),
        samples_per_s=statistic("samples_per_s"),
        step_time_s=statistic("step_time_s"),
        mfu=statistic("mfu"),
        peak_memory_gb=statistic("peak_memory_gb"),
        busbw_gb_per_s=statistic("busbw_gb_per_s"),
        step_spread=times.stdev / times.mean if times.stdev is not None and times.mean else None,
        timed_steps=latest.timed_steps,
        outliers=[],
        slow_ranks=[
            SlowRank(**vars(rank), job_id=run.record.job_id)
            for run, result in runs
            for rank in result.ranks_found_slow()
        ],
        slow_nodes=sorted({node for result in results for node in slow_nodes(result)}),
        slow_links=sorted(slow_links),
        versions=_all_values(result.versions for result in results),
        environment=_all_values(result.environment for result in results),
        job_ids=[run.record.job_id for run, _ in runs],
        run_ids=[run.record.id for run, _ in runs],
        nodes=latest.nodes,
        measurements=_series(results),
        findings=[finding for run, _ in runs for finding in _findings(run)],
    )
    return replace(configuration, outliers=_outlying_jobs(runs, configuration.throughput_metric))


def _value(result: Result, metric: Metric) -> float | None:
    if metric == "busbw_gb_per_s":
        return NodeChecks.of(result).largest_busbw_gb_per_s
    if metric == "step_time_s":
        return result.step_time_s.mean
    value: float | None = getattr(result, metric)
    return value


def _outlying_jobs(runs: Sequence[_ValidRun], metric: Metric | None) -> list[str | None]:
    if metric is None:
        return []
    speeds = []
    for _, result in runs:
        value = _value(result, metric) or 0
        speeds.append(1 / value if value and metric == "step_time_s" else value)
    return [
        run.record.job_id
        for (run, _), is_outlier in zip(runs, outliers(speeds), strict=True)
        if is_outlier
    ]


def _series(results: Sequence[Result]) -> list[Series]:
    groups = grouped(
        (item for result in results for item in result.measurements),
        lambda item: item.key,
    )
    latest = {id(item) for item in results[-1].measurements}
    return [
        Series(
            **vars(statistic_of([item.value for item in group])),
            name=group[-1].name,
            unit=group[-1].unit,
            better=group[-1].better,
            labels=group[-1].labels,
            judged=group[-1].judged,
            in_latest_run=id(group[-1]) in latest,
        )
        for group in groups
    ]


def _findings(run: Run) -> list[JobFinding]:
    if run.result is None:
        return []
    return [JobFinding(**vars(item), job_id=run.record.job_id) for item in run.result.findings]


def _all_values(mappings: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Every value that the runs had for each name, the oldest first."""
    seen: dict[str, list[str]] = {}
    for name, value in dict.fromkeys(item for mapping in mappings for item in mapping.items()):
        seen.setdefault(name, []).append(value)
    seen.pop("MASTER_ADDR", None)  # it differs from job to job, and changes nothing
    return {name: " | ".join(values) for name, values in seen.items()}


def _with_scaling(configurations: Sequence[Configuration]) -> list[Configuration]:
    """The configurations must be sorted by their identity, and so by scale."""
    at_smallest_scale: dict[Hashable, float | None] = {}
    scaled = []
    for configuration in configurations:
        per_device = throughput_per_device(configuration)
        reference = at_smallest_scale.setdefault(scaling_key(configuration), per_device)
        efficiency = per_device / reference if per_device is not None and reference else None
        scaled.append(replace(configuration, scaling_efficiency=efficiency))
    return scaled


def _left_out(run: Run) -> LeftOutRun:
    return LeftOutRun(
        **vars(_setup(run)),
        job_id=run.record.job_id,
        run_id=run.record.id,
        state=run.status.state,
        reason=str(run.fault),
        findings=_findings(run),
    )
