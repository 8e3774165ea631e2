"""How often the gate is wrong: simulated runs with random noise, judged by the gate's own code.

python benchmarks/gate.py [TRIALS]
"""

import random
import sys
from collections import Counter
from pathlib import Path

import measure  # noqa: F401  (makes the checkout's code importable)

from llmb_run.contract.records.result import Result, StepTimes
from llmb_run.gate.compare import GateSettings, compare
from llmb_run.report.build import report_of
from llmb_run.report.filters import Filter
from llmb_run.report.selection import RunSelection
from llmb_run.runs.record import Record
from llmb_run.runs.run import COMPLETED, Run, Status
from llmb_run.runs.store import Records

NOISES = (0.005, 0.01, 0.02)
# The runs in each batch, and the healthy nights between the baseline and the latest batch.
SCHEDULES = ((1, 0), (1, 30), (3, 0), (3, 30))
MANY_NODES = 32
HEALTHY = 1.0
WITH_LOSS = 0.9
_DAY_S = 86_400


def simulated_run(night, repeat, tokens_per_s):
    """A run that exists only in memory. Each repeat has its own node, and its steps are even."""
    name = f"{night}.{repeat}"
    record = Record(
        id=name,
        workload="pretrain_x",
        model_size="8b",
        dtype="bf16",
        scale=8,
        gpu_type="h100",
        profile=False,
        proxy=False,
        scheduler="slurm",
        launcher_type="torchrun",
        framework="pytorch",
        name="x",
        submitted_at=night * _DAY_S + repeat,
        job_id=name,
        batch=f"night{night}",
    )
    run = Run(Path(name), record)
    run.status = Status(COMPLETED, name)
    run.result = Result(
        valid=True, step_time_s=StepTimes(), tokens_per_s=tokens_per_s, nodes=[f"n{repeat}"]
    )
    return run


def outcome_shares(speed, noise, repeats, nights, trials, slowed=None):
    """The share of each verdict when the latest batch runs at `speed` times the baseline's.

    With `slowed`, only that many of its repeats do.
    """
    rng = random.Random(f"{speed} {noise} {repeats} {nights}")
    counts = Counter()
    for _ in range(trials):
        latest = [speed if repeat < (slowed or repeats) else HEALTHY for repeat in range(repeats)]
        speeds = [[HEALTHY] * repeats] * (1 + nights) + [latest]
        runs = [
            simulated_run(night, repeat, 60_000 * true_speed * rng.gauss(1, noise))
            for night, of_night in enumerate(speeds)
            for repeat, true_speed in enumerate(of_night)
        ]
        baseline = report_of(RunSelection(Records(runs[:repeats]), Filter()))
        [verdict] = compare(
            RunSelection(Records(runs), Filter()), baseline, GateSettings(), print
        ).verdicts
        counts[verdict.verdict] += 1
    return {outcome: counts[outcome] / trials for outcome in ("pass", "inconclusive", "fail")}


def main(trials):
    print(
        "| Runs a side | Nights between | Noise | 10% loss: false pass | Inconclusive "
        "| Healthy: false fail | Inconclusive |\n|---|---|---|---|---|---|---|"
    )
    for repeats, nights in SCHEDULES:
        for noise in NOISES:
            slow = outcome_shares(WITH_LOSS, noise, repeats, nights, trials)
            healthy = outcome_shares(HEALTHY, noise, repeats, nights, trials)
            shares = (slow["pass"], slow["inconclusive"], healthy["fail"], healthy["inconclusive"])
            cells = " | ".join(f"{share:.1%}" for share in shares)
            print(f"| {repeats} | {nights} | {noise:.1%} | {cells} |", flush=True)
    print(
        f"\n| Noise | One of {MANY_NODES} nodes 10% slow: false pass | 20% slow: false pass "
        "| Healthy: false fail |\n|---|---|---|---|"
    )
    for noise in NOISES:
        tenth, fifth, healthy = (
            outcome_shares(speed, noise, MANY_NODES, 0, trials, slowed=1)
            for speed in (WITH_LOSS, 0.8, HEALTHY)
        )
        print(
            f"| {noise:.1%} | {tenth['pass']:.1%} | {fifth['pass']:.1%} | {healthy['fail']:.1%} |"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
