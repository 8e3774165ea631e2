"""Grouping runs into configurations, and summarising each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone

from llmb_run import __version__
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import Measurement
from llmb_run.contract.records.result import Result
from llmb_run.contract.records.steps import pooled_breakdown
from llmb_run.report.key import (
    ConfigurationKey,
    as_settings,
    by_setup,
    result_kind,
    setup_of,
    with_qualifiers,
)
from llmb_run.report.measurements import COARSE, measurements_of
from llmb_run.report.metrics import METRICS, as_speed, metrics_of, throughput_among
from llmb_run.report.model import (
    Configuration,
    LeftOutRun,
    Params,
    Report,
    Series,
    Setup,
    Statistic,
    checksum,
    fields_of,
)
from llmb_run.report.node_speeds import pooled_speeds
from llmb_run.report.retests import Retests
from llmb_run.report.selection import RunSelection, Submissions
from llmb_run.report.statistics import outliers, statistic_of
from llmb_run.runs.run import Run

ValidRun = tuple[Run, Result]


def report_of(selection: RunSelection) -> Report:
    """Summarise the selected runs by configuration, pooling all the repeats of each."""
    runs = selection.runs
    return build_report(runs, Retests(runs, Submissions(runs), selection))


def build_report(runs: Sequence[Run], retests: Retests) -> Report:
    """Summarise the valid runs by configuration, and list the others separately.

    `retests` may cover more runs than these.
    """
    entries: list[Configuration | LeftOutRun] = []
    left_out: dict[Run, LeftOutRun] = {}
    for same_setup in by_setup(runs):
        setup = setup_of(same_setup)
        entries += [summarise(setup, group, retests) for group in valid_groups(same_setup)]
        left_out |= {run: _left_out(setup, run, retests) for run in same_setup if run.fault}
    entries.sort(key=lambda entry: entry.identity)
    entries += [left_out[run] for run in runs if run in left_out]
    entries = with_qualifiers(entries)

    configurations = [entry for entry in entries if isinstance(entry, Configuration)]
    others = [entry for entry in entries if isinstance(entry, LeftOutRun)]
    failed_ids = {run.record.id for run in left_out if run.failed}
    return Report(
        llmb_run=__version__,
        generated_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        configurations=list(map(_with_checksums, _with_scaling(configurations))),
        invalid=[run for run in others if run.run_id in failed_ids],
        unfinished=[run for run in others if run.run_id not in failed_ids],
        node_speeds=pooled_speeds(configurations, runs, retests.standings),
    )


def valid_runs(runs: Iterable[Run]) -> list[ValidRun]:
    """Return the runs that have a valid result, each with that result."""
    return [(run, run.result) for run in runs if run.result and run.fault is None]


def valid_groups(runs: Iterable[Run]) -> list[list[ValidRun]]:
    """Split one setup's valid runs by FLOPs convention and stand-ins."""
    return grouped(valid_runs(runs), lambda valid: as_settings(result_kind(valid[1])))


def scaling_key(configuration: Configuration) -> ConfigurationKey:
    """Return the key that a configuration shares with itself at other scales."""
    return ConfigurationKey.of(configuration).at_any_scale(configuration.qualifiers)


def throughput_per_device(configuration: Configuration) -> float | None:
    """Return the throughput of one device, or None if only the step time is known."""
    throughput = configuration.throughput
    if throughput is None or throughput.name == "step_time_s":
        return None
    if throughput.name == "tflops_per_device":
        return throughput.mean
    return throughput.mean / configuration.scale


def summarise(setup: Setup, runs: Sequence[ValidRun], retests: Retests) -> Configuration:
    """Summarise these runs as one configuration."""
    results = [result for _, result in runs]
    latest_run, latest = runs[-1]
    times = latest.step_time_s
    breakdown, bound_by = pooled_breakdown(results)
    measured = [metrics_of(result) for result in results]
    means = {
        name: statistic_of(values)
        for name in METRICS
        if (values := [metrics[name].value for metrics in measured if name in metrics])
    }
    return Configuration(
        **fields_of(setup, Setup),
        stand_ins=latest.stand_ins,
        flops_convention=latest.flops_convention,
        device=latest.device,
        peak=latest.peak,
        **{name: means.get(name) for name in METRICS},  # type: ignore[arg-type]
        loss=final_loss(results),
        step_spread=times.stdev / times.mean if times.stdev is not None and times.mean else None,
        step_spikes=latest.step_spikes,
        step_breakdown_s=breakdown,
        bound_by=bound_by,
        timed_steps=latest.timed_steps,
        outliers=_outlying_jobs(runs, measured, throughput_among(means)),
        versions=_all_values(result.versions for result in results),
        environment=_all_values(result.environment for result in results),
        job_ids=[run.record.job_id for run, _ in runs],
        run_ids=[run.record.id for run, _ in runs],
        submitted_at=latest_run.record.submitted_at,
        logical_time=latest_run.record.order,
        nodes=latest.nodes,
        measurements=_series(results),
        checkpoint_params=_checkpoint_params(runs),
        findings=[finding for run, _ in runs for finding in retests.findings(run)],
    )


def final_loss(results: Sequence[Result]) -> Statistic | None:
    """Return the mean loss at the last step, or None for work that does not train."""
    losses = [result.loss.last for result in results if result.loss.last is not None]
    return statistic_of(losses) if losses else None


def _outlying_jobs(
    runs: Sequence[ValidRun], measured: Sequence[Mapping[str, Measurement]], metric: str | None
) -> list[str | None]:
    if metric is None:
        return []
    values = [metrics[metric].value if metric in metrics else 0 for metrics in measured]
    speeds = [as_speed(value, METRICS[metric].better) for value in values]
    return [
        run.record.job_id
        for (run, _), is_outlier in zip(runs, outliers(speeds), strict=True)
        if is_outlier
    ]


def _series(results: Sequence[Result]) -> list[Series]:
    by_run = list(map(measurements_of, results))
    groups = grouped((item for items in by_run for item in items), lambda item: item.key)
    latest = set(map(id, by_run[-1]))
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


def _checkpoint_params(runs: Sequence[ValidRun]) -> Params:
    """Return how the latest run that measured its saves was told to make them."""
    for run, result in reversed(runs):
        if result.checkpoint and result.checkpoint.saves:
            return {
                name: value
                for name, value in run.record.params.items()
                if name.startswith("checkpoint_") and name in run.record.incidental_params
            }
    return {}


def _all_values(mappings: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return every value that the runs had for each name, oldest first."""
    seen: dict[str, list[str]] = {}
    for name, value in dict.fromkeys(item for mapping in mappings for item in mapping.items()):
        seen.setdefault(name, []).append(value)
    seen.pop("MASTER_ADDR", None)  # it differs from job to job, and changes nothing
    return {name: " | ".join(values) for name, values in seen.items()}


def _with_scaling(configurations: Sequence[Configuration]) -> list[Configuration]:
    """Add the scaling efficiency. The smallest scale of each configuration must come first."""
    at_smallest_scale: dict[ConfigurationKey, float | None] = {}
    scaled = []
    for configuration in configurations:
        per_device = throughput_per_device(configuration)
        reference = at_smallest_scale.setdefault(scaling_key(configuration), per_device)
        efficiency = per_device / reference if per_device is not None and reference else None
        scaled.append(replace(configuration, scaling_efficiency=efficiency))
    return scaled


def _with_checksums(configuration: Configuration) -> Configuration:
    """Add checksums of the values that the gate judges only, or strictly, if they are edited."""
    values = [(name, series.mean) for name, series in configuration.metrics.items()]
    if configuration.scaling_efficiency is not None:
        values.append(("scaling_efficiency", configuration.scaling_efficiency))
    values += [
        (item.name, item.mean)
        for item in configuration.measurements
        if not item.judged or item.name in COARSE
    ]
    return replace(configuration, checksums=sorted({checksum(*item) for item in values}))


def _left_out(setup: Setup, run: Run, retests: Retests) -> LeftOutRun:
    return LeftOutRun(
        **vars(setup),
        job_id=run.record.job_id,
        run_id=run.record.id,
        state=run.status.state,
        reason=str(run.fault),
        findings=retests.findings(run),
        retested_by=retests.job_that_replaced(run),
    )
