"""Results of outside recipes, read from NeMo and Megatron-Bridge logs."""

import math
import re
import statistics
from dataclasses import dataclass, field

from llmb_run.contract.hardware import HARDWARE
from llmb_run.contract.result import Loss, Peak, Result
from llmb_run.contract.summary import step_time_statistics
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


@dataclass
class _Log:
    iterations: list[_Iteration] = field(default_factory=list)
    total: int = 0
    batch: int | None = None
    nan_norm_at: int | None = None


def summarise_log(run: Run) -> Result | None:
    """The result in a recipe's log. None if it has no iterations, and we expect none of it."""
    record = run.record
    log = _read(run)
    if not log.iterations and record.framework not in ("nemo2", "megatron_bridge"):
        return None
    by_number = {iteration.number: iteration for iteration in log.iterations}
    window = [by_number[number] for number in WINDOW if number in by_number]
    if reason := _invalid_reason(log, window):
        return Result.invalid(reason)
    times = step_time_statistics([iteration.seconds for iteration in window])
    rates = [iteration.tflops for iteration in window if iteration.tflops is not None]
    tflops = statistics.fmean(rates) if len(rates) == len(window) else None
    peak = _peak(record.gpu_type, record.dtype)
    images = record.settings.get("container_info", {}).get("images") or []
    return Result(
        valid=True,
        world_size=record.scale,
        steps=len(by_number),
        timed_steps=len(window),
        step_time_s=times,
        samples_per_s=log.batch / times.mean if log.batch and times.mean else None,
        tflops_per_device=tflops,
        mfu=tflops / peak.tflops if tflops and peak else None,
        peak=peak,
        loss=Loss(log.iterations[0].loss, log.iterations[-1].loss),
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
    if not run.log.exists():
        return log
    bridge_rates: list[float] = []
    with run.log.open(errors="replace") as lines:
        for line in lines:
            if "TFLOP/s/GPU" in line:
                bridge_rates += map(float, _BRIDGE_TFLOPS.findall(line))
            position = _ITERATION.search(line)
            if position is None or (seconds := _seconds(line)) is None:
                continue
            number = int(position[1])
            tflops = _number(_NEMO_TFLOPS, line)
            log.iterations.append(_Iteration(number, seconds, tflops, _number(_LOSS, line)))
            log.total = int(position[2])
            if batch := _number(_BATCH, line):
                log.batch = int(batch)
            if log.nan_norm_at is None and _NAN_NORM.search(line):
                log.nan_norm_at = number
    # Megatron-Bridge prints its rates on lines of their own, one for each iteration.
    for iteration, rate in zip(log.iterations, bridge_rates, strict=False):
        if iteration.tflops is None:
            iteration.tflops = rate
    return log


def _seconds(line: str) -> float | None:
    milliseconds = _number(_BRIDGE_TIME, line)
    return _number(_NEMO_TIME, line) if milliseconds is None else milliseconds / 1000


def _number(pattern: re.Pattern[str], line: str) -> float | None:
    found = pattern.search(line)
    return float(found[1]) if found else None


def _invalid_reason(log: _Log, window: list[_Iteration]) -> str | None:
    if not log.iterations:
        return "the log holds no iterations"
    if log.nan_norm_at is not None:
        return f"the gradient norm is NaN at iteration {log.nan_norm_at}"
    for iteration in log.iterations:
        if iteration.loss is not None and not math.isfinite(iteration.loss):
            return f"the loss is not finite at iteration {iteration.number}"
    if all(iteration.number != log.total for iteration in log.iterations):
        return f"the log ends at iteration {log.iterations[-1].number} of {log.total}"
    if len(window) < len(WINDOW) or not all(iteration.seconds > 0 for iteration in window):
        return f"the log lacks some of iterations {WINDOW[0]} to {WINDOW[-1]}"
    return None
