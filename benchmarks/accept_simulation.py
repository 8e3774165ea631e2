"""The error rates of `accept` on 512 simulated nodes, and what judging 2,048 costs.

python benchmarks/accept_simulation.py [--healthy N] [--faulty N]
"""

import argparse
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import measure

from support.clusters import Simulation, store
from support.install import BIN, Install

PLANTED = 16


def cluster_of_512(seed):
    return Simulation(leaves=32, each=16, devices=8, spread=0.015, seed=seed)


def healthy_trial(seed):
    judgement = cluster_of_512(seed).accept()
    return judgement.verdict != "pass", judgement.fabric_rounds


def faulty_trial(seed):
    """How many slow devices, rails and uplinks were named, how many healthy parts, and rounds."""
    rng = random.Random(-seed)
    cluster = cluster_of_512(seed)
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
    cluster.accept()
    store(Install(folder, gpu_type="h100", slurm={"gpu_partition": "gpu"}), cluster)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, default=500)
    parser.add_argument("--faulty", type=int, default=100)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor() as pool:
        # In another process, whose memory the measured command does not inherit.
        pool.submit(store_large_cluster, Path(scratch)).result()
        command = ["sh", "-c", '"$0" accept --resume --json; test $? = 3', BIN / "llmb-run"]
        seconds, megabytes = measure.timed(command, cwd=scratch)
        print(f"2,048 nodes, from the runs to the report: {seconds:.1f} s, {megabytes:.0f} MB")
        healthy = list(pool.map(healthy_trial, range(flags.healthy)))
        faulty = list(pool.map(faulty_trial, range(flags.healthy, flags.healthy + flags.faulty)))

    false_alarms = sum(failed for failed, _ in healthy)
    totals = {part: sum(named[part] for named, _ in faulty) for part in faulty[0][0]}
    planted = PLANTED * flags.faulty
    most_rounds = max(rounds for _, rounds in (*healthy, *faulty))
    print(f"{false_alarms} of {flags.healthy} healthy clusters did not pass.")
    print(f"Of {planted} devices 10% slow, {totals['device'] / planted:.1%} were named.")
    print(f"Of {planted} rails 20% slow, {totals['link'] / planted:.1%} were named.")
    print(f"Of {flags.faulty} uplinks 40% slow, {totals['switch']} were named.")
    print(f"Beside those, {totals['healthy']} healthy part(s) were blamed.")
    print(f"The fabric took {most_rounds} rounds at most.")
    is_met = (
        false_alarms < 0.01 * flags.healthy
        and min(totals["device"], totals["link"]) >= 0.95 * planted
        and most_rounds <= 6
        and seconds < 10
        and megabytes < 500
    )
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
