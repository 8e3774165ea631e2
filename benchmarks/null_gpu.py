"""The H100 defaults at full size, on a CUDA device that computes nothing. No figure is a GPU's.

It exits with 1 if a job fails, or if a count misses its target.

    python benchmarks/null_gpu.py [--python OTHER_TORCH/bin/python] [--mixes] [--only TEXT]
    python benchmarks/null_gpu.py --against CHECKOUT [--rounds N]
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from measure import alternate, report

from llmb_run.contract.model.layout import AXES
from support.null_gpu import default_jobs, line_of, one_for_each_mix, run_job

EXPERTS = "pretrain_qwen3 30b bf16 16"
DENSE, DENSE_FP8 = (f"pretrain_llama3.1 8b {dtype} 8" for dtype in ("bf16", "fp8"))
LIMITS = {EXPERTS: {"launches": 25_000}, DENSE: {"collectives": 110}}
MAX_FP8_OVER_BF16_LAUNCHES = 1.6


def misses(line, found):
    limits = (
        {"host_waits": 1, "network_calls": 0} if line.startswith("pre") else {"network_calls": 0}
    )
    limits |= LIMITS.get(line, {})
    yield from (f"{name} is above {limit}" for name, limit in limits.items() if found[name] > limit)
    if abs(found["peak_gb"] / found["estimate_gb"] - 1) > 0.1:
        yield "the peak is more than 10% off the estimate"
    if any(found["graphs_by_step"][1:]):
        yield "it compiled after its first step"


def row_of(line, found):
    params = found["params"]
    layout = [f"{name}={params[name]}" for name in AXES if params.get(name, 1) > 1]
    layout += [f"{params['batch_size']}×{params['grad_accum']}"]
    names = (
        "peak_gb",
        "estimate_gb",
        "reserved_gb",
        "launches",
        "collectives",
        "host_waits",
        "host_cpu_s",
    )
    figures = " ".join(f"{name}={found[name]}" for name in names)
    return f"{line}: {' '.join(layout)} recomputed={params['recompute_layers']} {figures}"


def run_defaults(flags):
    specs = one_for_each_mix(default_jobs()) if flags.mixes else default_jobs()
    lines = [line for line in map(line_of, specs) if flags.only in line]
    results = {}
    missed = []
    for line in lines:
        try:
            results[line] = run_job(line, PYTHON=flags.python)
        except AssertionError as failure:
            missed.append(str(failure))
            continue
        print(row_of(line, results[line]), flush=True)
        missed += [f"{line}: {miss}" for miss in misses(line, results[line])]
    if {DENSE, DENSE_FP8} <= results.keys():
        ratio = results[DENSE_FP8]["launches"] / results[DENSE]["launches"]
        print(f"Llama 8B's launches, fp8 over bf16: {ratio:.2f}")
        if ratio > MAX_FP8_OVER_BF16_LAUNCHES:
            missed.append(f"fp8 has over {MAX_FP8_OVER_BF16_LAUNCHES} times bf16's launches")
    for miss in missed:
        print(f"MISSED: {miss}")
    return 1 if missed or not lines else 0


def compare_host_time(flags):
    run = partial(run_job, EXPERTS, PYTHON=flags.python)
    theirs = partial(run, PYTHONPATH=str(flags.against.resolve() / "src"))
    runs = alternate(flags.rounds, ours=run, theirs=theirs)
    for name, target in (("host_cpu_s", "<= 0.5"), ("launches", "none")):
        sides = ([found[name] for found in runs[side]] for side in ("ours", "theirs"))
        report(f"{EXPERTS}, {name} over that of {flags.against}", *sides, target)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one with another torch")
    parser.add_argument("--mixes", action="store_true", help="one job for each mix of features")
    parser.add_argument("--only", default="", help="the jobs whose name has this text")
    parser.add_argument("--against", type=Path, help="another checkout, to compare the host's time")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    sys.exit(compare_host_time(given) if given.against else run_defaults(given))
