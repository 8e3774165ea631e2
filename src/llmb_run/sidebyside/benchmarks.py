"""Describes a configuration's runs as a piece of work with figures."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llmb_run.contract.estimate.layout_search import FITTED_PARAMS
from llmb_run.contract.grouping import grouped
from llmb_run.contract.kinds.main_metric import main_figure
from llmb_run.contract.model.config_file import HASH_PARAM
from llmb_run.contract.model.recomputation import without_implied_count
from llmb_run.contract.records.measurement import PLACE_LABELS, Measurement, title_of
from llmb_run.contract.records.result import Result
from llmb_run.recipes.logs import bridge
from llmb_run.report.build import ValidRun
from llmb_run.report.key import result_kind
from llmb_run.report.measurements import GOODPUT, JOB_TIME, OPTIONAL, measurements_of
from llmb_run.report.model import Configuration, Params, Statistic
from llmb_run.report.statistics import statistic_of
from llmb_run.runs.run import Run
from llmb_run.sidebyside.work import DoneWork, MeasuredFigure

# The parameter and the label that name a file system, which every site calls something else.
PATH = "path"
_LAYOUT_PARAMS = {*FITTED_PARAMS, "gradient_checkpointing"} - {bridge.GLOBAL_BATCH}
# An outside recipe takes its work from variables too. These are the libraries' and the scheduler's.
_SITE_VARIABLES = (
    *("NCCL_", "RCCL_", "UCX_", "FI_", "GLOO_", "NVSHMEM_", "OMPI_", "OMP_"),
    *("CUDA_", "HSA_", "HIP_", "TORCH_NCCL_", "SBATCH_", "RUN_CONF_"),
)
_TOKEN_RATE = "tokens/s"
_DEVICE_TOKEN_RATE = "tokens/s/device"


def work_of_runs(cluster: int, configuration: Configuration, runs: Sequence[ValidRun]) -> DoneWork:
    is_native = runs[0][0].native
    params = without_implied_count(configuration.params)
    if HASH_PARAM in params:
        params.pop("model", None)  # the same file may be anywhere
    site: Params = {}
    task: Params = {
        "dtype": configuration.dtype,
        "scale": configuration.scale,
        "trainer": "bundled" if is_native else "outside recipe",
        "proxy": configuration.proxy,
        **result_kind(configuration),
    }
    asked_for = set(configuration.overrides)
    for name, value in configuration.env.items():
        # A bundled workload turns the variables that it reads into parameters.
        if is_native or name.startswith(_SITE_VARIABLES):
            site[name] = value
        else:
            task[name] = value
        asked_for.add(name.lower() if is_native else name)
    if is_native and PATH in params:
        site[PATH] = params.pop(PATH)
    layout, batch = _own_layout(params, configuration.scale) if is_native else _recipe_layout(runs)
    if is_native:
        params = {name: value for name, value in params.items() if name not in layout}
    figures = _figures(configuration, [result for _, result in runs])
    main_metric = runs[-1][0].record.main_metric
    return DoneWork(
        cluster=cluster,
        label=configuration.label,
        family=configuration.workload,
        title=configuration.identity,
        figures=sorted(figures, key=lambda figure: figure.name != main_metric),
        task={"model_size": configuration.model_size} | task | params | batch,
        layout={name: value for name, value in layout.items() if name not in params},
        asked_for=frozenset(asked_for),
        site=site,
        resources=configuration.resources,
        has_core_defaults=is_native,
        flops=_flops(configuration),
        tokens_per_s=_token_rate(runs),
    )


def _own_layout(params: Params, scale: int) -> tuple[Params, Params]:
    """Return the layout of a run of the bundled trainer, and the global batch that it gives."""
    try:
        counts = [int(str(params[name])) for name in ("batch_size", "grad_accum")]
        ranks = math.prod(int(str(params.get(name, 1))) for name in ("tp", "cp", "pp"))
        batch = math.prod(counts) * scale // ranks
    except (KeyError, ValueError, ZeroDivisionError):
        return {}, {}  # it does not train, so each of its parameters is part of its work
    layout = {name: value for name, value in params.items() if name in _LAYOUT_PARAMS}
    return layout, {bridge.GLOBAL_BATCH: batch}


def _recipe_layout(runs: Sequence[ValidRun]) -> tuple[Params, Params]:
    """Return the layout and the batch of a recipe's runs. A recipe chooses both by the device."""
    seen: dict[str, set[str]] = {}
    for run, result in runs:
        settings = bridge.bridge_settings(run)
        if result.samples_per_s and result.step_time_s.mean:
            batch = round(result.samples_per_s * result.step_time_s.mean)
            settings[bridge.GLOBAL_BATCH] = str(batch)
        for name, value in settings.items():
            seen.setdefault(name, set()).add(value)
    layout: Params = {name: " or ".join(sorted(values)) for name, values in seen.items()}
    names = [name for name in (bridge.GLOBAL_BATCH, bridge.SEQ_LEN) if name in layout]
    return layout, {name: layout.pop(name) for name in names}


def _flops(configuration: Configuration) -> float | None:
    tflops, samples = configuration.tflops_per_device, configuration.samples_per_s
    rate = configuration.tokens_per_s or samples
    return tflops.mean * configuration.scale / rate.mean if tflops and rate and rate.mean else None


def _figures(configuration: Configuration, results: Sequence[Result]) -> Iterator[MeasuredFigure]:
    for item in configuration.metrics.values():
        yield MeasuredFigure(item.name, item.unit, item.better, item)
    # Start-up is most of a short job's time, so these two say nothing about a cluster's speed.
    measured = [
        (number, item)
        for number, result in enumerate(results)
        for item in measurements_of(result)
        if item.name not in (GOODPUT, JOB_TIME)
    ]
    if len({item.labels[PATH] for _, item in measured if PATH in item.labels}) == 1:
        measured = [(number, _without_path(item)) for number, item in measured]
    in_background = configuration.checkpoint_params.get("checkpoint_background", False)
    for same in grouped(measured, lambda pair: _kind(pair[1])):
        by_run = [[item for _, item in own] for own in grouped(same, lambda pair: pair[0])]
        values, worsts = zip(*map(_typical_and_worst, by_run), strict=True)
        worst = None if None in worsts else statistics.fmean(worsts)
        first = same[0][1]
        method: Params = {"checkpoint_background": in_background} if first.name in OPTIONAL else {}
        yield MeasuredFigure(
            _kind(first)[0], first.unit, first.better, statistic_of(values), worst, method
        )


def _kind(item: Measurement) -> tuple[str, str, str]:
    return title_of(item.name, item.labels), item.unit, item.better


def _without_path(item: Measurement) -> Measurement:
    return replace(item, labels={name: item.labels[name] for name in item.labels if name != PATH})


def _typical_and_worst(of_run: Sequence[Measurement]) -> tuple[float, float | None]:
    """Return the whole job's value, or else the median over its places and the worst of them."""
    if whole := [item.value for item in of_run if item.labels.keys().isdisjoint(PLACE_LABELS)]:
        return statistics.median(whole), None
    values = [item.value for item in of_run]
    worst = min(values) if of_run[0].better == "higher" else max(values)
    return statistics.median(values), worst if len({item.key for item in of_run}) > 1 else None


def _token_rate(runs: Sequence[ValidRun]) -> Statistic | None:
    rates = [rate for run, result in runs if (rate := _tokens_per_device(run, result))]
    return statistic_of(rates) if rates else None


def _tokens_per_device(run: Run, result: Result) -> float | None:
    """Return the run's main metric for one device, if that is a rate of tokens."""
    scale, metric = run.record.scale, run.record.main_metric
    figure = main_figure(result, metric)
    if figure is None:
        # Megatron logs sequences and not tokens.
        length = bridge.bridge_settings(run).get(bridge.SEQ_LEN, "")
        if length.isdecimal() and result.samples_per_s:
            return result.samples_per_s * int(length) / scale
        return None
    if figure.unit not in (_TOKEN_RATE, _DEVICE_TOKEN_RATE):
        return None
    parts = [
        item
        for item in result.measurements
        if item.name == metric and item.labels.keys() <= set(PLACE_LABELS)
    ]
    rates = [figure.value]
    if parts and all(item.labels for item in parts):
        # A slow device is paid for too, so this is the mean where the main metric is the median.
        places = grouped(parts, lambda item: item.key)
        rates = [statistics.fmean(item.value for item in place) for place in places]
    return statistics.fmean(rates) if figure.unit == _DEVICE_TOKEN_RATE else sum(rates) / scale
