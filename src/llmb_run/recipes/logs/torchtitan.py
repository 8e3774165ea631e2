"""Reading torchtitan's step lines, which every rank prints every few steps."""

import math
import re
import statistics
from dataclasses import dataclass
from itertools import pairwise

from llmb_run.contract.records.result import Loss, Result
from llmb_run.contract.records.summary import step_time_statistics
from llmb_run.recipes.logs.checkpoints import TitanCheckpoints
from llmb_run.recipes.logs.figures import (
    NUMBER,
    Invalid,
    plain_lines,
    require_possible,
    with_flops,
)
from llmb_run.runs.run import Run

_GROUPED = rf"(?:\d{{1,3}}(?:,\d{{3}})+(?:\.\d+)?|{NUMBER})"
# Until November 2024 `tps` was called `wps`, and until February 2025 there was no `tflops`.
_STEP = re.compile(
    rf"step:\s*(?P<step>\d{{1,12}})\s+loss:\s*(?P<loss>{NUMBER})\s+"
    rf"(?:grad_norm:\s*(?P<norm>{NUMBER})\s+)?(?:memory:\s*\S+\s+)?"
    rf"[tw]ps:\s*(?P<tps>{_GROUPED})\s+(?:tflops:\s*(?P<tflops>{_GROUPED})\s+)?mfu:"
)
_TOTAL = re.compile(r"total steps:? (\d{1,12})[ (]")
# The heading gives a step's tokens, or until August 2026 two numbers whose product they are.
_TOKENS = (
    re.compile(r"\b(\d{1,15}) tokens per train step"),
    re.compile(r"global batch size (\d{1,12}),.* sequence length (\d{1,12}),"),
)


@dataclass
class _StepSums:
    """Sums over the ranks that have logged a step."""

    ranks: int = 0
    tokens_per_s: float = 0
    tflops: float = 0
    has_tflops: bool = False
    # Pipeline stages before the last log a loss of -1.
    loss: float = -math.inf


class _TitanLog:
    """The figures that the result needs, from the last attempt in a log."""

    def __init__(self) -> None:
        self.steps: dict[int, _StepSums] = {}
        self.total: int | None = None
        self.tokens_per_step: int | None = None
        self.has_completed = False

    def read(self, line: str) -> None:
        if "mfu:" in line:
            for found in _STEP.finditer(line):
                self._add(found)
        if "Training starts at step" in line:
            self.steps.clear()
            self.has_completed = False
        elif "Training completed" in line:
            self.has_completed = True
        # Until March 2025, the heading was part of the line that starts training.
        if total := _TOTAL.search(line):
            self.total = int(total[1])
            if found_tokens := next(filter(None, (each.search(line) for each in _TOKENS)), None):
                self.tokens_per_step = math.prod(map(int, found_tokens.groups()))

    def _add(self, found: re.Match[str]) -> None:
        number = int(found["step"])
        names = {"loss": "loss", "norm": "gradient norm", "tps": "tps", "tflops": "tflops"}
        values = {group: float((found[group] or "0").replace(",", "")) for group in names}
        for group, value in values.items():
            if not math.isfinite(value):
                raise Invalid(f"the {names[group]} is not finite at step {number}")
        step = self.steps.setdefault(number, _StepSums())
        step.ranks += 1
        step.tokens_per_s += values["tps"]
        step.tflops += values["tflops"]
        step.has_tflops = found["tflops"] is not None
        step.loss = max(step.loss, values["loss"])


def read_torchtitan(run: Run) -> Result | None:
    """Return the result in a run's log, or None if it has no steps. May raise Invalid."""
    log = _TitanLog()
    checkpoints = TitanCheckpoints()
    for line in plain_lines(run.log):
        log.read(line)
        checkpoints.read(line)
    if not log.steps:
        return None
    last = max(log.steps)
    if not log.has_completed and last != log.total:
        raise Invalid(f"the log ends at step {last}, before training completed")
    total = log.total or last
    # Each line averages the steps since the previous line, so that one must be past the warm-up.
    numbers = sorted(log.steps)
    timed = [now for before, now in pairwise(numbers) if 2 * before >= total]
    if not timed:
        raise Invalid(f"the log has no line that covers only the second half of its {total} steps")
    rates = []
    tflops = []
    for number in timed:
        step = log.steps[number]
        rate = require_possible(step.tokens_per_s / step.ranks, f"the tps of step {number}")
        rates.append(rate * run.record.scale)
        if step.has_tflops:
            mean = step.tflops / step.ranks
            tflops.append(require_possible(mean, f"the tflops of step {number}"))
    tokens = log.tokens_per_step
    result = Result(
        valid=True,
        world_size=run.record.scale,
        steps=total,
        timed_steps=last - numbers[-len(timed) - 1],
        step_time_s=step_time_statistics([tokens / rate for rate in rates] if tokens else []),
        tokens_per_s=statistics.fmean(rates),
        loss=Loss(log.steps[numbers[0]].loss, log.steps[last].loss),
        checkpoint=checkpoints.figures(max(step.ranks for step in log.steps.values())),
        # torchtitan profiles the whole job, so a profiled run cannot be compared with others.
        stand_ins=["timed under the profiler"] if run.record.profile else [],
    )
    return with_flops(result, statistics.fmean(tflops) if tflops else None, run.record)
