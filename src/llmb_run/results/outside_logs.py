"""Results of outside recipes, read from NeMo and Megatron-Bridge logs."""

import math
import re
from dataclasses import dataclass, field

from llmb_run.contract.files import Json
from llmb_run.contract.hardware import HARDWARE
from llmb_run.contract.summary import step_time_statistics, summarise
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


def summarise_log(run: Run) -> Json | None:
    """None for a log that holds no iterations, from a recipe of which we expect none."""
    log = _read(run)
    if not log.iterations and run.record.framework not in ("nemo2", "megatron_bridge"):
        return None
    by_number = {iteration.number: iteration for iteration in log.iterations}
    window = [by_number[number] for number in WINDOW if number in by_number]
    reason = _invalid_reason(log, window)
    result = summarise([]) | {"valid": reason is None, "invalid_reason": reason}
    if reason is not None:
        return result
    times = step_time_statistics([iteration.seconds for iteration in window])
    rates = [iteration.tflops for iteration in window if iteration.tflops is not None]
    tflops = sum(rates) / len(rates) if len(rates) == len(window) else None
    hardware = HARDWARE.get(run.record.gpu_type)
    peak = hardware and hardware.peak_tflops.get(run.record.dtype)
    return result | {
        "world_size": run.record.scale,
        "steps": len(by_number),
        "timed_steps": len(window),
        "step_time_s": times,
        "samples_per_s": log.batch and log.batch / times["mean"],
        "tflops_per_device": tflops,
        "mfu": tflops / peak if tflops and peak else None,
        "peak": peak
        and {
            "tflops": peak,
            "dtype": run.record.dtype,
            "source": f"gpu_type {run.record.gpu_type}",
        },
        "loss": {"first": log.iterations[0].loss, "last": log.iterations[-1].loss},
        "flops_convention": f"as logged by {run.record.framework}",
        "versions": {
            "images": ", ".join(run.record.settings.get("container_info", {}).get("images") or [])
        },
    }


def _read(run: Run) -> _Log:
    log, bridge_rates = _Log(), list[float]()
    if not run.log.exists():
        return log
    with run.log.open(errors="replace") as lines:
        for line in lines:
            if "TFLOP/s/GPU" in line:
                bridge_rates += map(float, _BRIDGE_TFLOPS.findall(line))
            if not (position := _ITERATION.search(line)):
                continue
            seconds, milliseconds = _number(_NEMO_TIME, line), _number(_BRIDGE_TIME, line)
            if seconds is None and milliseconds is None:
                continue
            seconds = milliseconds / 1000 if milliseconds is not None else seconds
            log.iterations.append(
                _Iteration(
                    int(position[1]),
                    seconds or 0,
                    _number(_NEMO_TFLOPS, line),
                    _number(_LOSS, line),
                )
            )
            log.total = int(position[2])
            log.batch = int(_number(_BATCH, line) or 0) or log.batch
            if log.nan_norm_at is None and _NAN_NORM.search(line):
                log.nan_norm_at = int(position[1])
    # Megatron-Bridge prints its rates on lines of their own, one for each iteration.
    for iteration, rate in zip(log.iterations, bridge_rates, strict=False):
        iteration.tflops = rate if iteration.tflops is None else iteration.tflops
    return log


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
