"""How often `tune` is wrong: made-up rates with random noise, ranked by its own code.

python benchmarks/tune.py [TRIALS]
"""

import random
import sys
from collections import Counter

import measure  # noqa: F401  (makes the checkout's code importable)

from llmb_run.results.ranking import Ranking

NOISES = (0.01, 0.03)
# Each candidate's true rate. The first is the best, unless they are equal.
CASES = {
    "2 equal": [1, 1],
    "8 equal": [1] * 8,
    "1 of 8 is 2% ahead": [1.02] + [1] * 7,
    "1 of 8 is 5% ahead": [1.05] + [1] * 7,
    "8, each 5% behind the last": [0.95**place for place in range(8)],
}


def tuning(true_rates, noise, rng):
    """The leaders when no more runs are wanted, and how many runs that took."""
    rates = {number: [] for number in range(len(true_rates))}
    counts = dict.fromkeys(rates, 1)
    while counts:
        for number, count in counts.items():
            while len(rates[number]) < count:
                rates[number].append(true_rates[number] * rng.gauss(1, noise))
        ranking = Ranking(rates)
        counts = ranking.next_round()
    return ranking.leaders(), sum(map(len, rates.values()))


def main(trials):
    rng = random.Random(0)
    print("| Candidates | Noise | Right winner | Wrong winner | Tie | Runs |")
    for name, true_rates in CASES.items():
        for noise in NOISES:
            tally = Counter()
            for _ in range(trials):
                leaders, runs = tuning(true_rates, noise, rng)
                tally["runs"] += runs
                if len(leaders) > 1:
                    tally["tie"] += 1
                elif leaders == [0] and true_rates[0] > true_rates[1]:
                    tally["right"] += 1
                else:
                    tally["wrong"] += 1
            shares = " | ".join(f"{tally[end] / trials:.1%}" for end in ("right", "wrong", "tie"))
            print(f"| {name} | {noise:.0%} | {shares} | {tally['runs'] / trials:.0f} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
