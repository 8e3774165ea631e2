"""Helpers for the log readers: reading lines, checking numbers, and adding FLOPs to a result."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from llmb_run.contract.hardware import HARDWARE
from llmb_run.contract.records.result import CheckpointFigures, Peak, Result
from llmb_run.runs.logs.reading import log_lines, without_colours
from llmb_run.runs.record import Record

# A float as C or Python prints it. The pattern has no capturing group.
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|(?i:nan|inf))"


class Invalid(Exception):
    """A recipe's output gives no numbers that can be trusted. The message says why."""

    # NVIDIA's test of loading runs one iteration, which gives this and no step time.
    checkpoint: CheckpointFigures | None = None


def plain_lines(path: Path) -> Iterator[str]:
    """Yield a log's lines without colour codes."""
    return map(without_colours, log_lines(path))


def is_possible(value: float) -> bool:
    """Whether a time or a rate is plausible. Zero, NaN and infinity are not."""
    return 1e-12 < value < 1e15


def require_possible(value: float, subject: str) -> float:
    """Return the time or rate if it is plausible. Otherwise raise Invalid, naming `subject`."""
    if not is_possible(value):
        raise Invalid(f"{subject} is {value:g}")
    return value


def with_flops(result: Result, tflops: float | None, record: Record) -> Result:
    """Add the TFLOPS that the framework logged, and the MFU that follows from them."""
    hardware = HARDWARE.get(record.gpu_type)
    peak = None
    if hardware and record.dtype in hardware.peak_tflops:
        peak = Peak(hardware.peak_tflops[record.dtype], record.dtype, f"gpu_type {record.gpu_type}")
    mfu = tflops / peak.tflops if tflops and peak else None
    if mfu and mfu > 1:
        raise Invalid(
            f"{tflops:.4g} TFLOPS are {mfu:.0%} of the {record.dtype} peak of gpu_type "
            f"{record.gpu_type}"
        )
    return replace(
        result,
        tflops_per_device=tflops,
        mfu=mfu,
        peak=peak,
        flops_convention=f"as logged by {record.framework}",
    )
