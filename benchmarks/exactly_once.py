"""Random sequences of submits, resumes, cancels, deletions and faults on a simulated Slurm.

It fails with the shortest sequence that loses, hides or doubles a job.

    python benchmarks/exactly_once.py [--sequences 1000] [--steps 30] [--seed 0] [--of submit]
"""

import argparse
import os

import measure  # noqa: F401  (makes the tests' support importable)

from support.exactly_once import ExactlyOnce, StagesOnce, TrialsOnce, run_sequences

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    machines = {"submit": ExactlyOnce, "tune": TrialsOnce, "accept": StagesOnce}
    parser.add_argument("--of", choices=machines, default="submit", help="the command to drive")
    flags = parser.parse_args()
    os.environ["LLMB_SKIP_PP"] = "1"
    totals = run_sequences(flags.sequences, flags.steps, flags.seed, machines[flags.of])
    print(f"{dict(totals)}: no job was lost, hidden or doubled.")
