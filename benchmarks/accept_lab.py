"""Plant faults in a lab of six nodes under three switches, and see what `accept` names.

python benchmarks/accept_lab.py [--seed N] [--faulty RUNS] [--healthy RUNS]

It needs root and an otherwise idle machine, and takes about three minutes a run.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import measure  # noqa: F401  (makes the tests' support importable)

from support import eventually
from support.install import Install, pid_on
from support.slowing import held
from support.slurm import Cluster

NODES = {f"n{number}": f"s{(number + 1) // 2}" for number in range(1, 7)}
# The part that must be named, and the percentages that it is throttled to. The highest is the
# hardest to see, so it comes twice.
KINDS = {
    "cpu": ("device", [85, 85, 80, 70, 50]),
    "link": ("link", [80, 80, 70, 50, 30]),
    "uplink": ("switch", [60, 60, 50, 35]),
    "dead": ("host", [0]),
    "hung": ("host", [0]),
}
MIXES = [
    ("cpu", "link", "uplink"),
    ("cpu", "link", "dead"),
    ("cpu", "uplink", "hung"),
    ("cpu", "cpu", "link"),
    ("link", "uplink", "dead"),
    ("cpu", "link", "hung"),
    ("cpu", "link", "link"),
    ("cpu", "link", "uplink", "cpu"),
]


def draw(kinds, rng):
    """Each fault's kind, place and percentage.

    A slow uplink shows only while both of its nodes can send, so those get no other fault but a
    slow processor.
    """
    switch = rng.choice(sorted(set(NODES.values()))) if "uplink" in kinds else None
    faults = []
    for kind in kinds:
        taken = {place for _, place, _ in faults}
        free = [node for node in NODES if node not in taken]
        if kind != "cpu":
            free = [node for node in free if NODES[node] != switch]
        place = switch if kind == "uplink" else rng.choice(free)
        faults.append((kind, place, rng.choice(KINDS[kind][1])))
    return faults


def accept_with(faults, lab, site, rng):
    """The verdict and the seconds that it took. The lab is left healthy."""
    with contextlib.ExitStack() as repairs:
        for kind, place, percent in faults:
            if kind in ("cpu", "link", "uplink"):
                part = "cpu" if kind == "cpu" else "link"
                lab.degrade(place, part, percent)
                repairs.callback(lab.degrade, place, part, 100)
        began = time.time()
        process = site.start("accept --level quick --peers-only --json")
        for kind, place, _ in faults:
            if kind == "hung":
                repairs.enter_context(held(pid_on(site, place, since=began)))
            elif kind == "dead":
                pid_on(site, place, rng.choice(["accept_node", "accept_fabric"]), since=began)
                lab.control("stop", place)
                repairs.callback(lab.control, "start", place)
        verdict = json.loads(site.wait(process, code=None).out)
        seconds = time.time() - began
    eventually(lambda: lab.ask("sinfo", "-h", "-p", "gpu", "-o", "%D %t") == "6 idle", 180, 1)
    return verdict, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faulty", type=int, default=len(MIXES))
    parser.add_argument("--healthy", type=int, default=5)
    flags = parser.parse_args()
    rng = random.Random(flags.seed)
    runs = [draw(MIXES[number % len(MIXES)], rng) for number in range(flags.faulty)]
    runs += [[] for _ in range(flags.healthy)]
    rng.shuffle(runs)

    planted = named = blamed = clean = 0
    times = []
    with Cluster(nodes=6, switches=3) as lab, tempfile.TemporaryDirectory() as scratch:
        site = Install(Path(scratch), cluster=lab)
        for faults in runs:
            verdict, seconds = accept_with(faults, lab, site, rng)
            expected = {(KINDS[kind][0], place) for kind, place, _ in faults}
            # Warnings count too.
            found = {
                (finding["part"], place)
                for finding in verdict["findings"]
                for place in finding["nodes"] or [finding["switch"]]
            }
            planted += len(expected)
            named += len(expected & found)
            blamed += len(found - expected)
            if not faults and verdict["verdict"] == "pass" and not found:
                clean += 1
            times.append(seconds)
            print(f"{seconds:.0f} s, {verdict['verdict']}: {faults or 'healthy'}", flush=True)
            if found != expected:
                print(f"  missed {expected - found}, blamed {found - expected}")
                print("".join(f"  {item['message']}\n" for item in verdict["findings"]), end="")
    print(
        f"Named {named} of {planted} faults and blamed {blamed} healthy part(s). {clean} of "
        f"{flags.healthy} healthy runs passed. A run took {min(times):.0f} to {max(times):.0f} s."
    )
    is_met = named >= 0.95 * planted and not blamed and clean == flags.healthy
    sys.exit(0 if is_met and max(times) < 300 else 1)


if __name__ == "__main__":
    main()
