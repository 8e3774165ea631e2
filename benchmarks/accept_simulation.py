"""The error rates of `accept` on 512 simulated nodes, and what judging 2,048 costs.

python benchmarks/accept_simulation.py [--healthy N] [--faulty N] [--noise NAME]
"""

import argparse
import gc
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import measure

from support.accepting import SETTINGS, AcceptingSlurm
from support.clusters import Simulation
from support.install import BIN, Install

PLANTED = 16
# From run to run, besides each part's own speed. The second is Student's t with 3 degrees of
# freedom, scaled to this standard deviation.
NOISES = {"normal": {"noise": 0.003}, "heavy-tailed": {"noise": 0.01, "heavy_tails": True}}


def cluster_of_512(noise, seed):
    return Simulation(leaves=32, each=16, devices=8, spread=0.015, seed=seed, **NOISES[noise])


def healthy_trial(noise, seed):
    judgement = cluster_of_512(noise, seed).accept()
    return judgement.verdict, judgement.fabric_rounds


def faulty_trial(noise, seed):
    """How many slow devices, rails and uplinks were named, how many healthy parts, and rounds."""
    rng = random.Random(-seed)
    cluster = cluster_of_512(noise, seed)
    devices = {node: f"cuda:{rng.randrange(8)}" for node in rng.sample(cluster.nodes, PLANTED)}
    rails = {node: rng.randrange(8) for node in rng.sample(cluster.nodes, PLANTED)}
    switch = f"s{rng.randrange(32) + 1}"
    cluster.slow = {("matmul", node, device): 0.9 for node, device in devices.items()}
    cluster.links = dict.fromkeys(rails.items(), 0.8) | {switch: 0.6}
    judgement = cluster.accept()
    named = {"device": 0, "link": 0, "switch": 0, "healthy": 0}
    for finding in judgement.findings:
        node = finding.nodes[0] if len(finding.nodes) == 1 else None
        is_right = {
            "device": f"{node} {devices.get(node)}: Matmul" in finding.message,
            "link": f"{node}: its link on rail {rails.get(node)} is" in finding.message,
            "switch": finding.switch == switch,
        }
        named[finding.part if is_right.get(finding.part) else "healthy"] += 1
    return named, judgement.fabric_rounds


def store_large_cluster(folder):
    cluster = Simulation(leaves=128, each=16)
    cluster.slow = {("matmul", f"n{number}", "cuda:3"): 0.85 for number in range(5, 2048, 100)}
    cluster.links = {(f"n{number}", 2): 0.5 for number in range(9, 2048, 100)} | {"s7": 0.5}
    AcceptingSlurm(cluster).accept(Install(folder, **SETTINGS))


def collect_rarely():
    """A trial makes a million objects, and the collector would take a third of its time."""
    gc.set_threshold(200_000)


def measure_rates(pool, noise, flags):
    """Print the error rates under one kind of noise, and return whether they meet the targets."""
    seeds = range(flags.healthy + flags.faulty)
    healthy = list(pool.map(partial(healthy_trial, noise), seeds[: flags.healthy]))
    faulty = list(pool.map(partial(faulty_trial, noise), seeds[flags.healthy :]))
    verdicts = [verdict for verdict, _ in healthy]
    totals = {part: sum(named[part] for named, _ in faulty) for part in faulty[0][0]}
    planted = PLANTED * flags.faulty
    most_rounds = max(rounds for _, rounds in (*healthy, *faulty))
    print(f"With {noise} noise:")
    failed, unproven = map(verdicts.count, ("fail", "inconclusive"))
    print(
        f"  Of {flags.healthy} healthy clusters, {failed} failed and {unproven} were inconclusive."
    )
    print(f"  Of {planted} devices 10% slow, {totals['device'] / planted:.1%} were named.")
    print(f"  Of {planted} rails 20% slow, {totals['link'] / planted:.1%} were named.")
    print(f"  Of {flags.faulty} uplinks 40% slow, {totals['switch']} were named.")
    print(f"  Beside those, {totals['healthy']} healthy part(s) were blamed.")
    print(f"  The fabric took {most_rounds} rounds at most.", flush=True)
    return (
        verdicts.count("pass") > 0.99 * flags.healthy
        and min(totals["device"], totals["link"]) >= 0.95 * planted
        and most_rounds <= 6
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, default=500)
    parser.add_argument("--faulty", type=int, default=100)
    parser.add_argument("--noise", choices=NOISES, action="append", help="default: both")
    flags = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(initializer=collect_rarely) as pool,
    ):
        # In another process, whose memory the measured command does not inherit.
        pool.submit(store_large_cluster, Path(scratch)).result()
        command = ["sh", "-c", '"$0" accept --resume --json; test $? = 3', BIN / "llmb-run"]
        seconds, megabytes = measure.timed(command, cwd=scratch)
        print(
            f"2,048 nodes, from the runs to the report: {seconds:.1f} s, {megabytes:.0f} MB",
            flush=True,
        )
        are_met = {noise: measure_rates(pool, noise, flags) for noise in flags.noise or NOISES}
    # The targets are for normal noise.
    sys.exit(0 if are_met.get("normal", True) and seconds < 10 and megabytes < 500 else 1)


if __name__ == "__main__":
    main()
