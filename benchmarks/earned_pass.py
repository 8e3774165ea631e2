"""Random sequences of faults, acceptances, retests, crashes and settings on a simulated cluster.

It fails with the shortest sequence in which a verdict or the export passes a measured fault.

    python benchmarks/earned_pass.py [--sequences 1000] [--steps 4] [--seed 0]
"""

import argparse
import os

import measure  # noqa: F401  (makes the tests' support importable)

from support.earned_pass import EarnedPass
from support.exactly_once import run_sequences

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    os.environ["LLMB_SKIP_PP"] = "1"
    totals = run_sequences(flags.sequences, flags.steps, flags.seed, EarnedPass)
    print(f"{dict(totals)}: no measured fault was passed.")
