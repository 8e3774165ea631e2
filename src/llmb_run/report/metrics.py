"""The named metrics: the values of a run that have a field of their own in JSON.

This table is the only place that knows their units and directions. `metrics_of` turns them into
ordinary measurements, so the gate, the history and the exports treat them like any other.
"""

from collections.abc import Container
from dataclasses import dataclass

from llmb_run.contract.records.measurement import Better, Labels, Measurement, place_of, title_of
from llmb_run.contract.records.result import Result
from llmb_run.contract.records.slow_parts import largest_busbw


@dataclass(frozen=True)
class Metric:
    """How a named metric is judged, shown and exported."""

    # Its field in JSON.
    name: str
    unit: str
    better: Better
    # The heading of its column in a table.
    label: str
    # Its name in Prometheus, and the factor that converts it to Prometheus's base unit.
    exported_name: str
    exported_factor: float = 1


_TABLE = (
    Metric("tokens_per_s", "tokens/s", "higher", "Tokens/s", "tokens_per_second"),
    Metric(
        "tflops_per_device", "TFLOPS", "higher", "TFLOPS/device", "device_flops_per_second", 1e12
    ),
    Metric("samples_per_s", "samples/s", "higher", "Samples/s", "samples_per_second"),
    Metric("step_time_s", "s", "lower", "s/step", "step_time_seconds"),
    Metric("mfu", "of the peak", "higher", "MFU", "mfu_ratio"),
    Metric("peak_memory_gb", "GB", "lower", "Memory", "peak_memory_bytes", 1e9),
    Metric(
        "busbw_gb_per_s", "GB/s", "higher", "Bus bandwidth", "bus_bandwidth_bytes_per_second", 1e9
    ),
)
METRICS = {metric.name: metric for metric in _TABLE}
# These all say how fast the steps were. The first that a run has is its throughput.
THROUGHPUT = ("tokens_per_s", "tflops_per_device", "samples_per_s", "step_time_s")
# Judged in addition to the throughput, since it measures the network and not the steps.
BUS_BANDWIDTH = "busbw_gb_per_s"


def metrics_of(result: Result) -> dict[str, Measurement]:
    """Return the named metrics that a result has, as measurements, in the order of the table."""
    derived = {
        "step_time_s": result.step_time_s.mean,
        BUS_BANDWIDTH: largest_busbw(result),
    }
    measurements = {}
    for name, metric in METRICS.items():
        value = derived[name] if name in derived else getattr(result, name)
        if value is not None:
            measurements[name] = Measurement(name, value, metric.unit, metric.better)
    return measurements


def throughput_among(names: Container[str]) -> str | None:
    """Return which of these metrics is the throughput, or None for work that has no steps."""
    return next((name for name in THROUGHPUT if name in names), None)


def as_speed(value: float, better: Better) -> float:
    """Return a value on a scale where higher is better, by inverting a time or a size."""
    return 1 / value if value and better == "lower" else value


def describe_measurement(name: str, labels: Labels) -> str:
    """Return what was measured and where, such as `read_latency on n2`."""
    title = title_of(name, labels)
    place = place_of(labels)
    return f"{title} on {place}" if place else title
