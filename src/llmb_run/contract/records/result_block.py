"""A result as text, for the end of a job's log and for the terminal."""

from collections.abc import Iterator, Mapping, Sequence

from llmb_run.contract.grouping import grouped
from llmb_run.contract.model.layout import AXES
from llmb_run.contract.records.measurement import Measurement, place_of, title_of
from llmb_run.contract.records.result import RECOVERY_PHASES, Result
from llmb_run.contract.records.slow_parts import nodes_to_avoid

_RULE = "=" * 60
# A name and its text. A row with no text is left out.
_Row = tuple[str, object]


def result_block(title: str, result: Result, params: Mapping[str, object]) -> str:
    """The BENCHMARK RESULTS block."""
    rows: list[_Row] = [("INVALID", result.invalid_reason)]
    if result.valid:
        rows = [
            *_setup_rows(result, params),
            *_step_rows(result),
            *_job_time_rows(result),
            *_measurement_rows(result.measurements),
            *_finding_rows(result),
            ("Stand-ins", "; ".join(result.stand_ins)),
        ]
    lines = [f"  {name + ':':<19} {text}" for name, text in rows if text]
    return "\n".join([_RULE, f"BENCHMARK RESULTS ({title})", _RULE, *lines, _RULE])


def _setup_rows(result: Result, params: Mapping[str, object]) -> Iterator[_Row]:
    if result.backend and "strategy" in params:
        yield "Backend", f"{result.backend} (via {str(params['strategy']).upper()})"
    else:
        yield "Backend", result.backend
    yield "Model", params.get("model")
    if count := result.parameter_count:
        active = f" ({count.active:,} active)" if count.active != count.total else ""
        yield "Parameters", f"{count.total:,}{active}"
        yield "Routing", params.get("routing") if active else None
    yield "Layout", " ".join(f"{name}={params[name]}" for name in AXES if params.get(name, 1) != 1)
    if result.nodes:
        yield "World size", f"{result.world_size} on {len(result.nodes)} node(s)"
    yield "Device", result.device
    yield "Precision", result.precision
    yield "Attention kernel", result.attention_kernel
    yield "Batch size/device", params.get("batch_size")


def _step_rows(result: Result) -> Iterator[_Row]:
    times = result.step_time_s
    if times.mean is not None:
        if result.samples_per_s:
            yield "Global batch", round(result.samples_per_s * times.mean)
        yield "Total steps", f"{result.steps} ({result.timed_steps} timed)"
        yield "Avg step time", f"{times.mean:.3f} s (p95 {times.p95:.3f} s)"
        yield from _breakdown_rows(result)
        yield "Step spikes", result.step_spikes and result.step_spikes.describe()
    rates = {"samples/s": result.samples_per_s, "tokens/s": result.tokens_per_s}
    texts = [f"{rate:,.2f} {unit}" for unit, rate in rates.items() if rate]
    yield "Avg throughput", ", ".join(texts)
    if result.tflops_per_device:
        yield "TFLOPS/device", f"{result.tflops_per_device:.4g}"
        yield "MFU", _mfu_text(result)
    elif times.mean is not None:
        yield "MFU", "unknown: the run gave no FLOPs"
    if result.peak_memory_gb:
        yield "Peak memory", f"{result.peak_memory_gb:.2f} GB"
    if result.loss.first is not None and result.loss.last is not None:
        yield "Loss", f"{result.loss.first:.4f} -> {result.loss.last:.4f}"
    if isinstance(result.evaluation, dict):
        scores = [
            f"{name} {score:.4g}" if isinstance(score, int | float) else f"{name} {score}"
            for name, score in result.evaluation.items()
        ]
        yield "Evaluation", ", ".join(scores)
    if isinstance(result.data, dict):
        yield "Unusable rows", result.data.get("skipped")
        if isinstance(warnings := result.data.get("warnings"), list):
            yield from (("Data warning", text) for text in warnings)


def _breakdown_rows(result: Result) -> Iterator[_Row]:
    if breakdown := result.step_breakdown_s:
        shares = breakdown.shares()
        parts = [f"{part} {s:.3f} s ({shares[part]:.0%})" for part, s in vars(breakdown).items()]
        yield "Step breakdown", ", ".join(parts)
        is_host = result.bound_by == "host"
        yield "Bound by", "host (the GPU waits for Python)" if is_host else result.bound_by
    elif result.no_breakdown_reason:
        yield "Step breakdown", f"unknown: {result.no_breakdown_reason}"


def _job_time_rows(result: Result) -> Iterator[_Row]:
    if figures := result.checkpoint:
        save = "background save" if figures.background else "save"
        stall_s = figures.stall_s if figures.background else None
        times = {save: figures.save_s, "stall": stall_s, "load": figures.load_s}
        size = f"{figures.bytes / 1e9:,.4g} GB" if figures.bytes else ""
        yield "Checkpoint", ", ".join(filter(None, [size, _times_text(times, decimals=2)]))
    if (parts := result.time_breakdown_s) and result.goodput is not None:
        yield "Goodput", f"{result.goodput:.1%} of {parts.total:,.1f} s"
        yield "Job time", _times_text({part: s for part, s in vars(parts).items() if s})
    for recovery in result.recoveries:
        phases = _times_text({phase: getattr(recovery, phase) for phase in RECOVERY_PHASES})
        text = f"{recovery.total:,.1f} s, {recovery.lost_steps} step(s) lost ({phases})"
        yield "Drill recovery" if recovery.drill else "Restart", text


def _times_text(times: Mapping[str, float | None], decimals: int = 1) -> str:
    return ", ".join(f"{name} {s:,.{decimals}f} s" for name, s in times.items() if s is not None)


def _mfu_text(result: Result) -> str:
    if result.mfu is None:
        return "unknown: the peak of this device and dtype is not known"
    if result.peak is None:
        return f"{result.mfu:.1%}"
    return f"{result.mfu:.1%} of {result.peak.tflops:g} dense {result.peak.dtype} TFLOPS"


def _measurement_rows(measurements: Sequence[Measurement]) -> Iterator[_Row]:
    """One row for all the places where the same thing was measured."""
    for group in grouped(measurements, lambda item: (title_of(item.name, item.labels), item.unit)):
        title, unit = title_of(group[0].name, group[0].labels), group[0].unit
        lowest = min(group, key=lambda item: item.value)
        highest = max(group, key=lambda item: item.value)
        if lowest.value == highest.value:
            yield title, f"{lowest.value:.4g} {unit}"
        else:
            worst = lowest if lowest.better == "higher" else highest
            text = f"{lowest.value:.4g} to {highest.value:.4g} {unit}"
            yield title, f"{text}, worst on {place_of(worst.labels) or 'the job as a whole'}"


def _finding_rows(result: Result) -> Iterator[_Row]:
    for finding in result.findings:
        yield "Finding", finding.describe()
    if avoided := nodes_to_avoid(result.findings):
        heading, nodes = avoided
        yield heading, f"--exclude {','.join(nodes)}"
