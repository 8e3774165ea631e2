"""Predict a run of 300 steps with checkpoints from one of 20, and compare with Slurm's time.

python benchmarks/estimate.py [--interval STEPS] [--scale N] [--local] [FLAG...]

It needs root for the lab, whose nodes have a steady share of a core. With --local it runs on this
machine instead, which must be idle, and takes the wall clock's time. Other flags go to `submit`.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

import measure  # noqa: F401  (makes the tests' support importable)

from support import eventually
from support.install import ANY_RANK_SPEED, Install, sets
from support.slurm import Cluster
from support.warm import COLD

SHORT, LONG = 20, 300
TARGET = 0.1


def run(site, lab, job, **params):
    """Return the finished job, and its seconds by Slurm's accounting or by the wall clock."""
    began = time.perf_counter()
    [done] = site.json(f"submit {job} {sets(**params)} --wait", env=COLD)
    if lab is None:
        return done, time.perf_counter() - began
    ask = ("sacct", "-nXP", "-j", done["job_id"], "-s", "CD", "-S", "now-1hour", "-E", "now")
    return done, int(eventually(lambda: lab.ask(*ask, "-o", "ElapsedRaw")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--interval", type=int, default=25, help="steps between checkpoints")
    parser.add_argument("--scale", type=int, default=2)
    parser.add_argument("--local", action="store_true")
    flags, more = parser.parse_known_args()
    job = (
        f"-w pretrain_llama3.1_tiny -d fp32 --scale {flags.scale} {ANY_RANK_SPEED} {' '.join(more)}"
    )
    saving = sets(checkpoint_interval=flags.interval)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lab = None
        if not flags.local:
            lab = stack.enter_context(Cluster(nodes=flags.scale, switches=1, accounting=True))
        predictions = {}
        for title, interval in (("saved nothing", 0), ("saved twice", SHORT // 2)):
            site = Install(folder / str(interval), cluster=lab)
            done, _ = run(site, lab, job, max_steps=SHORT, checkpoint_interval=interval)
            tokens = LONG * done["params"]["global_batch_size"] * done["params"]["seq_len"]
            [predictions[title]] = site.json(f"estimate {job} --tokens {tokens} {saving}")
        done, actual_s = run(site, lab, job, max_steps=LONG, checkpoint_interval=flags.interval)

    result = done["result"]
    startup_s, step_s = result["time_breakdown_s"]["startup"], result["step_time_s"]["mean"]
    print(
        f"{LONG} steps took {actual_s:.1f} s. Start-up {startup_s:.1f} s, step {step_s:.4f} s, "
        f"save {result['checkpoint']['save_s']:.2f} s"
    )
    errors = []
    for title, row in predictions.items():
        predicted_s = row["days"] * 86_400
        errors.append(predicted_s / actual_s - 1)
        inputs = {name: figure["value"] for name, figure in row["inputs"].items()}
        print(
            f"From {SHORT} steps that {title}: {predicted_s:.1f} s, {errors[-1]:+.1%}; target "
            f"{TARGET:.0%}. Start-up {inputs['startup_s']:.1f} s, step {inputs['step_s']:.4f} s + "
            f"{inputs['between_steps_s']:.4f} s, save {inputs['save_s']:.2f} s, ending "
            f"{inputs['ending_s']:.1f} s"
        )
        drift_s = LONG * (inputs["step_s"] - step_s)
        print(f"  With equally fast steps in both runs: {errors[-1] - drift_s / actual_s:+.1%}")
    sys.exit(0 if max(map(abs, errors)) <= TARGET else 1)


if __name__ == "__main__":
    main()
