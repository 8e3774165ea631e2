"""Reading NeMo-RL's metrics.json, which holds each TensorBoard metric's values by step."""

import math
import re
import statistics
from pathlib import Path

from llmb_run.contract.files import parse_json, read_stored_bytes
from llmb_run.contract.records.measurement import Measurement
from llmb_run.contract.records.result import Loss, Result
from llmb_run.contract.records.summary import step_time_statistics
from llmb_run.recipes.logs.figures import Invalid, plain_lines, require_possible
from llmb_run.runs.run import Run

_FILE = "metrics.json"
_STEP_TIME = "timing/train/total_step_time"
_RATE = "performance/tokens_per_sec_per_gpu"
_LOSS = "train/loss"
_GRAD_NORM = "train/grad_norm"
# How far the generator's token probabilities are from the trainer's. 1 is exact agreement.
_PROBABILITY_ERROR = "train/token_mult_prob_error"

# As in NVIDIA's recipe: ten steps, of which the third to the seventh are timed, and its limit.
_DEFAULT_STEPS = 10
_WINDOW = slice(2, 7)
_PROBABILITY_ERROR_LIMIT = 1.1

_BANNER = re.compile(r"===== Step \d+/(\d{1,12}) =====")
# One metric's values, in the order of their steps.
_ByStep = dict[int, float]


def metrics_file(run: Run) -> Path:
    """Return the path of the run's metrics.json, which may not exist."""
    # All jobs of a plain sbatch recipe share one output folder, so a file there may be any job's.
    is_shared = run.output_dir in run.dir.parents
    return (run.dir if is_shared else run.output_dir) / _FILE


def read_nemo_rl(run: Run) -> Result | None:
    """Return the result in a run's metrics.json, or None if there is none. May raise Invalid."""
    path = metrics_file(run)
    try:
        metrics = parse_json(read_stored_bytes(path))
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise Invalid(f"{_FILE} is not valid JSON ({error})") from None
    if not isinstance(metrics, dict):
        raise Invalid(f"{_FILE} is not a mapping of metric names")
    series = {
        name: _by_step(name, metrics.get(name, {}))
        for name in (_STEP_TIME, _RATE, _LOSS, _GRAD_NORM, _PROBABILITY_ERROR)
    }
    planned = _planned_steps(run, path.with_name("run.log"))
    seconds = _window(_STEP_TIME, series[_STEP_TIME], planned)
    rate = statistics.fmean(_window(_RATE, series[_RATE], planned))
    _check_probabilities(series[_PROBABILITY_ERROR])
    losses = list(series[_LOSS].values())
    return Result(
        valid=True,
        world_size=run.record.scale,
        steps=len(series[_STEP_TIME]),
        timed_steps=len(seconds),
        step_time_s=step_time_statistics(seconds),
        tokens_per_s=rate * run.record.scale,
        loss=Loss(losses[0], losses[-1]) if losses else Loss(),
        # The figure that NVIDIA publishes. The gate already judges it as tokens_per_s.
        measurements=[Measurement("tokens_per_gpu", rate, "tokens/s", "higher", judged=False)],
    )


def _by_step(name: str, values: object) -> _ByStep:
    if not isinstance(values, dict) or not all(re.fullmatch(r"\d{1,12}", key) for key in values):
        raise Invalid(f"{name} in {_FILE} is not a mapping from steps to values")
    for step, value in values.items():
        if type(value) not in (int, float) or not abs(value) < 1e100:
            raise Invalid(f"{name} in {_FILE} is {value!r:.20} at step {step}")
    return {int(step): float(values[step]) for step in sorted(values, key=int)}


def _planned_steps(run: Run, training_log: Path) -> int:
    """Return the planned number of steps. The recipe exits with 0 even if training crashes."""
    for line in plain_lines(training_log):
        if banner := _BANNER.search(line):
            return int(banner[1])
    for name, value in (run.record.overrides | run.record.env).items():
        if name.upper() == "MAX_STEPS" and str(value).isdecimal():
            return int(value)
    return _DEFAULT_STEPS


def _window(name: str, values: _ByStep, planned: int) -> list[float]:
    """Return the values of the timed steps. Raise Invalid if any step has no value."""
    if not values:
        raise Invalid(f"{_FILE} has no {name}")
    count = max(planned, max(values) - min(values) + 1)
    if len(values) < count:
        raise Invalid(f"{_FILE} has {name} for only {len(values)} of {count} steps")
    if len(values) < _WINDOW.stop:
        raise Invalid(f"the run has {len(values)} steps, but steps 3 to {_WINDOW.stop} are timed")
    for step, value in values.items():
        require_possible(value, f"{name} at step {step} of {_FILE}")
    return list(values.values())[_WINDOW]


def _check_probabilities(errors: _ByStep) -> None:
    """Repeat the recipe's own check, whose failure does not affect the job's exit code."""
    checked = {
        "in the median": statistics.median(errors.values()) if errors else -math.inf,
        f"at step {_DEFAULT_STEPS}": errors.get(_DEFAULT_STEPS, -math.inf),
    }
    for where, error in checked.items():
        if error >= _PROBABILITY_ERROR_LIMIT:
            raise Invalid(
                f"generation and training disagree: {_PROBABILITY_ERROR} is {error:.4g} {where}, "
                f"but must be below {_PROBABILITY_ERROR_LIMIT}"
            )
