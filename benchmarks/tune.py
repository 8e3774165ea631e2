"""How often `tune` is wrong: made-up rates on made-up clusters, ranked by its own code.

python benchmarks/tune.py [TUNINGS]
"""

import random
import sys
from collections import Counter
from dataclasses import dataclass

import measure  # noqa: F401  (makes the checkout's code importable)

from llmb_run.tune.pairs import TrialSample
from llmb_run.tune.ranking import FIRST_RUNS, Ranking, in_turns

# Each candidate's true rate. The first is the best, unless they are equal.
CANDIDATES = {
    "2 equal": [1, 1],
    "8 equal": [1] * 8,
    "1 of 8 is 2% ahead": [1.02] + [1] * 7,
    "1 of 8 is 5% ahead": [1.05] + [1] * 7,
    "8, each 5% behind the last": [0.95**place for place in range(8)],
    "1 of 4 is 5% ahead": [1.05] + [1] * 3,
}


@dataclass(frozen=True)
class Site:
    """What changes a trial's rate, apart from its candidate and the noise."""

    nodes: int = 1
    nodes_per_trial: int = 1
    # The share of the nodes that are 6% slower. A trial runs at the speed of its slowest.
    slow_share: float = 0
    # The chance that a trial does not get the nodes of the one before, but random ones.
    moves: float = 0
    in_rotation: bool = False
    # A change of speed after a random one of the first trials, and whether they record its cause.
    step: float = 0
    is_driver: bool = False
    drift_per_trial: float = 0
    # The loss of speed in the best candidate's first trial.
    bad_luck: float = 0


SITES = {
    "Half of 16 nodes 6% slow; 1 trial in 5 loses its nodes": Site(16, slow_share=0.5, moves=0.2),
    "2 nodes, one 6% slow, given in turn": Site(2, slow_share=0.5, in_rotation=True),
    "1,000 equal nodes, given at random": Site(1000, moves=1),
    "The same, half of them 6% slow": Site(1000, slow_share=0.5, moves=1),
    "8 of 32 nodes at random, 2 of them 6% slow": Site(32, 8, slow_share=1 / 16, moves=1),
    "A driver that is 10% faster, midway": Site(step=0.1, is_driver=True),
    "A loss of 10% midway, with no trace": Site(step=-0.1),
    "A loss of 0.5% with each trial": Site(drift_per_trial=-0.005),
    "The best one's first trial is 30% slow": Site(bad_luck=0.3),
}


def tuning(true_rates, noise, site, rng):
    """The true places of the leaders when no more trials are wanted, and the number of trials."""
    places = rng.sample(range(len(true_rates)), len(true_rates))
    samples = {number: [] for number in range(len(places))}
    wanted = dict.fromkeys(samples, FIRST_RUNS)
    step_at = rng.randrange(1, 3 * len(places))
    nodes, count = None, 0
    while True:
        have = {number: len(each) for number, each in samples.items()}
        for number in (number for turn in in_turns(have, wanted) for number in turn):
            if site.in_rotation:
                nodes = [count % site.nodes]
            elif nodes is None or rng.random() < site.moves:
                nodes = rng.sample(range(site.nodes), site.nodes_per_trial)
            rate = true_rates[places[number]] * rng.gauss(1, noise)
            rate *= 0.94 if min(nodes) < site.slow_share * site.nodes else 1
            rate *= (1 + site.step * (count >= step_at)) * (1 + site.drift_per_trial) ** count
            rate *= 1 - site.bad_luck * (places[number] == 0 and not samples[number])
            driver = {"driver": str(site.is_driver and count >= step_at)}
            samples[number].append(TrialSample("", rate, count, frozenset(map(str, nodes)), driver))
            count += 1
        ranking = Ranking(samples)
        if not (more := ranking.next_round()):
            return [places[number] for number in ranking.leaders()], count
        wanted |= more


def figures(name, noise, site, tunings):
    """The shares of right and of wrong winners, and the mean number of trials."""
    rng = random.Random(0)
    true_rates = CANDIDATES[name]
    tally = Counter()
    for _ in range(tunings):
        leaders, trials = tuning(true_rates, noise, site, rng)
        tally["trials"] += trials
        if len(leaders) == 1:
            tally["right" if leaders == [0] and true_rates[0] > true_rates[1] else "wrong"] += 1
    right, wrong, trials = (tally[key] / tunings for key in ("right", "wrong", "trials"))
    return f"{right:.1%}", f"{wrong:.1%}", f"{trials:.0f}"


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main(tunings):
    row("Candidates", "Noise", "Right winner", "Wrong winner", "Mean trials")
    for name in list(CANDIDATES)[:-1]:
        for noise in (0.01, 0.03):
            row(name, f"{noise:.0%}", *figures(name, noise, Site(), tunings))
    print()
    row("Cluster", "2 equal: a winner", "1 of 4 is 5% ahead: right", "Wrong", "Mean trials")
    for name, site in SITES.items():
        _, false_winners, _ = figures("2 equal", 0.01, site, tunings)
        row(name, false_winners, *figures("1 of 4 is 5% ahead", 0.01, site, tunings))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
