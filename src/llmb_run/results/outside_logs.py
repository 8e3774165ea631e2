"""Results of outside recipes, read from NeMo and Megatron-Bridge logs."""

import math
import re
import statistics
from array import array
from dataclasses import dataclass, field

from llmb_run.contract.hardware import HARDWARE
from llmb_run.contract.result import Loss, Peak, Result
from llmb_run.contract.summary import step_time_statistics
from llmb_run.runs.logs import log_lines
from llmb_run.runs.run import Run

# By then compilation and caches have settled, and profiling has not begun.
WINDOW = range(35, 45)

_NUMBER = r"([-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf))"
_ITERATION = re.compile(r"iteration\s+(\d+)\s*/\s*(\d+)")
_NEMO_TIME = re.compile(rf"train_step_timing in s:\s*{_NUMBER}")
_NEMO_TFLOPS = re.compile(rf"TFLOPS_per_GPU:\s*{_NUMBER}")
_BRIDGE_TIME = re.compile(rf"elapsed time per iteration \(ms\):\s*{_NUMBER}")
_BRIDGE_TFLOPS = re.compile(rf"{_NUMBER}\s*(?:MODEL_)?TFLOP/s/GPU")
_LOSS = re.compile(rf"(?:lm loss|reduced_train_loss):\s*{_NUMBER}", re.I)
_BATCH = re.compile(r"global[ _]batch[ _]size:\s*(\d+)")
_NAN_NORM = re.compile(r"grad[ _]norm:\s*[-+]?nan", re.I)


@dataclass
class _Iteration:
    number: int
    seconds: float
    tflops: float | None
    loss: float | None
    # Its place among all the iterations that were logged.
    index: int


@dataclass
class _Log:
    """What the result needs of a log, which may have millions of iterations."""

    first: _Iteration | None = None
    last: _Iteration | None = None
    numbers: set[int] = field(default_factory=set)
    window: dict[int, _Iteration] = field(default_factory=dict)
    total: int = 0
    batch: int | None = None
    nan_norm_at: int | None = None
    bad_loss_at: int | None = None

    def add(self, iteration: _Iteration) -> None:
        self.first = self.first or iteration
        self.last = iteration
        self.numbers.add(iteration.number)
        if iteration.number in WINDOW:
            self.window[iteration.number] = iteration
        if self.bad_loss_at is None and not math.isfinite(iteration.loss or 0):
            self.bad_loss_at = iteration.number


def summarise_log(run: Run) -> Result | None:
    """The result in a recipe's log. None if it has no iterations, and we expect none of it."""
    record = run.record
    log = _read(run)
    if log.first is None or log.last is None:
        is_expected = record.framework in ("nemo2", "megatron_bridge")
        return Result.invalid("the log holds no iterations") if is_expected else None
    window = [log.window[number] for number in WINDOW if number in log.window]
    if reason := _invalid_reason(log, log.last, window):
        return Result.invalid(reason)
    times = step_time_statistics([iteration.seconds for iteration in window])
    rates = [iteration.tflops for iteration in window if iteration.tflops is not None]
    tflops = statistics.fmean(rates) if len(rates) == len(window) else None
    peak = _peak(record.gpu_type, record.dtype)
    images = record.settings.get("container_info", {}).get("images") or []
    return Result(
        valid=True,
        world_size=record.scale,
        steps=len(log.numbers),
        timed_steps=len(window),
        step_time_s=times,
        samples_per_s=log.batch / times.mean if log.batch and times.mean else None,
        tflops_per_device=tflops,
        mfu=tflops / peak.tflops if tflops and peak else None,
        peak=peak,
        loss=Loss(log.first.loss, log.last.loss),
        flops_convention=f"as logged by {record.framework}",
        versions={"images": ", ".join(images)},
    )


def _peak(gpu_type: str, dtype: str) -> Peak | None:
    hardware = HARDWARE.get(gpu_type)
    if hardware is None or dtype not in hardware.peak_tflops:
        return None
    return Peak(hardware.peak_tflops[dtype], dtype, f"gpu_type {gpu_type}")


def _read(run: Run) -> _Log:
    log = _Log()
    bridge_rates = array("d")
    for line in log_lines(run.log):
        if "TFLOP/s/GPU" in line:
            bridge_rates.extend(map(float, _BRIDGE_TFLOPS.findall(line)))
        position = _ITERATION.search(line)
        if position is None or (seconds := _seconds(line)) is None:
            continue
        number = int(position[1])
        index = log.last.index + 1 if log.last else 0
        tflops = _number(_NEMO_TFLOPS, line)
        log.add(_Iteration(number, seconds, tflops, _number(_LOSS, line), index))
        log.total = int(position[2])
        if batch := _number(_BATCH, line):
            log.batch = int(batch)
        if log.nan_norm_at is None and _NAN_NORM.search(line):
            log.nan_norm_at = number
    # Megatron-Bridge prints its rates on lines of their own, one for each iteration.
    for iteration in log.window.values():
        if iteration.tflops is None and iteration.index < len(bridge_rates):
            iteration.tflops = bridge_rates[iteration.index]
    return log


def _seconds(line: str) -> float | None:
    milliseconds = _number(_BRIDGE_TIME, line)
    return _number(_NEMO_TIME, line) if milliseconds is None else milliseconds / 1000


def _number(pattern: re.Pattern[str], line: str) -> float | None:
    found = pattern.search(line)
    return float(found[1]) if found else None


def _invalid_reason(log: _Log, last: _Iteration, window: list[_Iteration]) -> str | None:
    if log.nan_norm_at is not None:
        return f"the gradient norm is NaN at iteration {log.nan_norm_at}"
    if log.bad_loss_at is not None:
        return f"the loss is not finite at iteration {log.bad_loss_at}"
    if log.total not in log.numbers:
        return f"the log ends at iteration {last.number} of {log.total}"
    if len(window) < len(WINDOW) or not all(0 < item.seconds < math.inf for item in window):
        return f"the log lacks some of iterations {WINDOW[0]} to {WINDOW[-1]}"
    return None
