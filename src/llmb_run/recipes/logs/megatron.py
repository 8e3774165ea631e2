"""Reading the iteration lines of NeMo 2, Megatron-Bridge and Megatron-LM."""

import math
import re
import statistics
from array import array
from dataclasses import dataclass, replace

from llmb_run.contract.records.result import Loss, Result
from llmb_run.contract.records.summary import step_time_statistics
from llmb_run.recipes.logs.bridge import BridgeSummary
from llmb_run.recipes.logs.checkpoints import MegatronCheckpoints
from llmb_run.recipes.logs.figures import (
    NUMBER,
    Invalid,
    plain_lines,
    require_possible,
    with_flops,
)
from llmb_run.runs.run import Run

# The timed iterations. By then compilation and caches have warmed up, and profiling has not begun.
WINDOW = range(35, 45)

# Another rank's output can split a line anywhere, so a number counts only if a delimiter follows.
_FIELD = rf"\s*({NUMBER})\s*(?:\||$)"
# Megatron prints these with one decimal place, so a number that has it is complete.
_ONE_DECIMAL = rf"\s*({NUMBER}(?=\s*(?:\||$))|\d+\.\d)"

_POSITION = re.compile(r"iteration\s+(\d{1,12})\s*/\s*(\d{1,12})")
_MILLISECONDS = re.compile(rf"elapsed time per iteration \(ms\):{_ONE_DECIMAL}")
_SECONDS = re.compile(rf"train_step_timing in s:{_FIELD}")
_MEGATRON_TFLOPS = re.compile(rf"\(TFLOP/s/GPU\):{_ONE_DECIMAL}")
_NEMO_TFLOPS = re.compile(rf"TFLOPS_per_GPU:{_FIELD}")
_LOSS = re.compile(rf"(?:lm loss|reduced_train_loss):{_FIELD}")
_BATCH = re.compile(r"global[ _]batch[ _]size:\s*(\d{1,12})\s*(?:\||$)")
_BAD_LOSS = re.compile(
    r"(?:lm loss|reduced_train_loss):\s*[-+]?(?:nan|inf)(?!o)|number of nan iterations:\s*[1-9]",
    re.I,
)
_BAD_NORM = re.compile(r"grad[ _]norm:\s*[-+]?(nan|inf)(?!o)", re.I)
_VALIDATION = re.compile(r"valid|evaluat|test", re.I)
# Megatron-Bridge's first rank prints these on a line of their own, one for each iteration.
_BRIDGE_RATE = re.compile(
    rf"(?:Step Time\s*:\s*({NUMBER})\s*s GPU utilization:\s*|[\s:=])({NUMBER})\s*"
    r"(?:MODEL_)?TFLOP/s/GPU"
)
# That line gives the step time to two decimal places, and the iteration line to four.
_ROUNDING_S = 0.0051


@dataclass
class _Iteration:
    number: int
    # Its position among all the logged iterations.
    index: int
    seconds: float | None = None
    tflops: float | None = None
    loss: float | None = None


class _MegatronLog:
    """Keeps only the figures that the result needs, since a log may have millions of iterations."""

    def __init__(self) -> None:
        self.first: _Iteration | None = None
        self.last: _Iteration | None = None
        self.window: dict[int, _Iteration] = {}
        self.numbers: set[int] = set()
        self.total = 0
        self.batch: int | None = None
        self.problem: str | None = None
        self.bridge_rates = array("d")
        # NaN where the line has no step time.
        self.bridge_seconds = array("d")

    def read(self, line: str) -> None:
        if "TFLOP/s/GPU" in line:
            for step_time, rate in _BRIDGE_RATE.findall(line):
                self.bridge_seconds.append(float(step_time or "nan"))
                self.bridge_rates.append(float(rate))
        if "iteration" not in line and "|" not in line:
            return
        seconds = _seconds(line)
        if position := _POSITION.search(line):
            number, total = int(position[1]), int(position[2])
            if seconds is None and (total != self.total or _VALIDATION.search(line)):
                return
            self.total = total
            self._begin(number)
        elif seconds is not None and self.last and self.last.seconds is not None:
            self._begin(self.last.number + 1)  # the line was split inside the iteration number
        if self.last:
            self._fill_in(self.last, line, seconds)

    def _begin(self, number: int) -> None:
        if self.last and number < self.last.number - 1:
            # The job has restarted. Iterations of two attempts must not be mixed in one result.
            self.numbers = {earlier for earlier in self.numbers if earlier < number}
            if number <= WINDOW[-1]:
                self.window.clear()
        self.last = _Iteration(number, self.last.index + 1 if self.last else 0)
        self.first = self.first or self.last
        self.numbers.add(number)
        if number in WINDOW:
            self.window[number] = self.last

    def _fill_in(self, iteration: _Iteration, line: str, seconds: float | None) -> None:
        """Fill in missing figures from the iteration's line, or the rest of a split line."""
        if iteration.seconds is None:
            iteration.seconds = seconds
        if iteration.tflops is None:
            iteration.tflops = _number(line, _MEGATRON_TFLOPS, _NEMO_TFLOPS)
        if iteration.loss is None:
            iteration.loss = _number(line, _LOSS)
        if batch := _number(line, _BATCH):
            self.batch = int(batch)
        if self.problem is None and (problem := _problem_in(iteration, line)):
            self.problem = f"{problem} at iteration {iteration.number}"


def read_megatron(run: Run) -> Result | None:
    """Return the result in a run's log, or None if it has no iterations. May raise Invalid."""
    log = _MegatronLog()
    checkpoints = MegatronCheckpoints()
    summary = BridgeSummary()
    for line in plain_lines(run.log):
        log.read(line)
        checkpoints.read(line)
        summary.read(line)
    try:
        result = _result(log, run)
    except Invalid as error:
        error.checkpoint = checkpoints.figures()
        raise
    return result and replace(result, checkpoint=checkpoints.figures(), data=summary.as_data(run))


def _result(log: _MegatronLog, run: Run) -> Result | None:
    if log.first is None or log.last is None:
        return None
    if log.problem:
        raise Invalid(log.problem)
    if log.total not in log.numbers:
        raise Invalid(f"the log ends at iteration {log.last.number} of {log.total}")
    seconds = [
        require_possible(item.seconds, f"the time of iteration {item.number}")
        for item in log.window.values()
        if item.seconds is not None
    ]
    if len(seconds) < len(WINDOW):
        raise Invalid(f"the log is missing some of iterations {WINDOW[0]} to {WINDOW[-1]}")
    result = Result(
        valid=True,
        world_size=run.record.scale,
        steps=len(log.numbers),
        timed_steps=len(seconds),
        step_time_s=step_time_statistics(seconds),
        samples_per_s=log.batch / statistics.fmean(seconds) if log.batch else None,
        loss=Loss(log.first.loss, log.last.loss),
    )
    return with_flops(result, _mean_tflops(log, log.last.index + 1), run.record)


def _mean_tflops(log: _MegatronLog, iteration_count: int) -> float | None:
    """Return the window's mean TFLOPS. None if the log has none, as without --log-throughput."""
    rates = {number: item.tflops for number, item in log.window.items()}
    if None in rates.values() and log.bridge_rates:
        shift = _shift_of_bridge_rates(log, iteration_count)
        rates = {
            number: log.bridge_rates[item.index + shift] for number, item in log.window.items()
        }
    others = [item.tflops for item in (log.first, log.last) if item]
    if all(rate is None for rate in (*rates.values(), *others)):
        return None
    checked = []
    for number, rate in rates.items():
        if rate is None:
            raise Invalid(f"the log has no TFLOPS for iteration {number}")
        checked.append(require_possible(rate, f"the TFLOPS figure of iteration {number}"))
    return statistics.fmean(checked)


def _shift_of_bridge_rates(log: _MegatronLog, iteration_count: int) -> int:
    """Return the offset between an iteration's index and the index of its Megatron-Bridge rate.

    The rates are unnumbered and come from another rank, so they are paired by counting. If a line
    was lost, the step times next to them show whether to count from the start or from the end.
    """
    surplus = len(log.bridge_rates) - iteration_count
    if surplus == 0:
        return 0

    def fits(item: _Iteration, shift: int) -> bool:
        if item.seconds is None or not 0 <= item.index + shift < len(log.bridge_rates):
            return False
        beside = log.bridge_seconds[item.index + shift]
        return math.isnan(beside) or abs(beside - item.seconds) <= _ROUNDING_S

    for shift in (0, surplus):
        if all(fits(item, shift) for item in log.window.values()):
            return shift
    raise Invalid(f"the log has no TFLOPS for some of iterations {WINDOW[0]} to {WINDOW[-1]}")


def _problem_in(iteration: _Iteration, line: str) -> str | None:
    if norm := _BAD_NORM.search(line):
        return f"the gradient norm is {'NaN' if norm[1].lower() == 'nan' else 'infinite'}"
    if _BAD_LOSS.search(line) or not math.isfinite(iteration.loss or 0):
        return "the loss is not finite"
    if not math.isfinite(iteration.seconds or 0):
        return "the time is not finite"
    if not math.isfinite(iteration.tflops or 0):
        return "the TFLOPS figure is not finite"
    return None


def _seconds(line: str) -> float | None:
    milliseconds = _number(line, _MILLISECONDS)
    return _number(line, _SECONDS) if milliseconds is None else milliseconds / 1000


def _number(line: str, *patterns: re.Pattern[str]) -> float | None:
    for pattern in patterns:
        if found := pattern.search(line):
            return float(found[1])
    return None
