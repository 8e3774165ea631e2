"""What the readers share: lines of a log, the numbers in them, and a result's FLOPs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from llmb_run.contract.hardware import HARDWARE
from llmb_run.contract.records.result import Peak, Result
from llmb_run.runs.logs.reading import log_lines
from llmb_run.runs.record import Record

# As C and Python print a float. It has no group.
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|(?i:nan|inf))"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Invalid(Exception):
    """A recipe's output gives no numbers that can be trusted. The message says why."""


def plain_lines(path: Path) -> Iterator[str]:
    """A log's lines without their colours."""
    for line in log_lines(path):
        yield _COLOUR.sub("", line) if "\x1b" in line else line


def is_possible(value: float) -> bool:
    """Whether a time or a rate is one that a run can have, which zero and NaN are not."""
    return 1e-12 < value < 1e15


def require_possible(value: float, subject: str) -> float:
    """The time or rate, if a run can have it. `subject` names it in the reason if not."""
    if not is_possible(value):
        raise Invalid(f"{subject} is {value:g}")
    return value


def with_flops(result: Result, tflops: float | None, record: Record) -> Result:
    """Add the TFLOPS that a framework has logged, and their share of the device's peak."""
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
