"""Plant faults in a lab of six nodes under three switches, and see what `accept` names.

python benchmarks/accept_lab.py [--seed N] [--faulty RUNS] [--healthy RUNS] [--retests RUNS]

It needs root and an otherwise idle machine, and takes two to five minutes a run.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import measure  # noqa: F401  (makes the tests' support importable)

from support import eventually
from support.install import Install, pid_on
from support.slowing import held
from support.slurm import Cluster

NODES = {f"n{number}": f"s{(number + 1) // 2}" for number in range(1, 7)}
# The part and the kind that must be named, and the sizes to draw from. A steady fault's size is a
# percentage. The others are the arguments of `test-cluster break`.
FAULTS = {
    "cpu": ("device", "slow", ["85", "80", "70", "50"]),
    "link": ("link", "slow", ["80", "70", "50", "30"]),
    "uplink": ("switch", "slow", ["60", "50", "35"]),
    "dead": ("host", "error", [""]),
    "hung": ("host", "error", [""]),
    "flap": (
        "link",
        "unsteady",
        ["20 1.5 13.5", "50 1 9", "70 1.5 13.5", "20 0.5 4.5", "20 3 3", "50 10 5"],
    ),
    "bounce": ("link", "unsteady", ["1 9", "1.5 13.5", "0.5 4.5", "3 7"]),
    "loss": ("link", "unsteady", ["20"]),
    "cut": ("link", "unreachable", [""]),
    "frames": ("link", "unreachable", ["1400", "1000"]),
    "mtu": ("link", "mismatch", ["9000", "1400"]),
}
STEADY = ("cpu", "link", "uplink", "dead", "hung")
MIXES = [
    ("flap", "link", "loss"),
    ("dead", "frames", "bounce"),
    ("hung", "cut", "loss", "mtu"),
    ("flap", "flap", "cpu"),
    ("flap", "cut", "mtu"),
    ("bounce", "loss", "cpu"),
    ("frames", "flap", "cpu"),
    ("uplink", "flap", "mtu"),
    ("cut", "bounce", "link"),
]


class Fault(NamedTuple):
    name: str
    places: tuple[str, ...]
    size: str

    def __repr__(self):
        return " ".join((self.name, *self.places, self.size)).strip()


def draw(names, rng):
    """Each fault gets parts of its own.

    A slow uplink shows only while both of its nodes can send, so those get no other fault.
    """
    switch = rng.choice(sorted(set(NODES.values()))) if "uplink" in names else None
    free = [node for node in NODES if NODES[node] != switch]
    rng.shuffle(free)
    faults = []
    for name in names:
        count = 2 if name == "cut" else 1
        places = [switch] if name == "uplink" else sorted(free.pop() for _ in range(count))
        faults.append(Fault(name, tuple(places), rng.choice(FAULTS[name][2])))
    return faults


def accept_with(faults, lab, site, rng):
    """The verdict and the seconds that it took. The lab is left healthy."""
    with contextlib.ExitStack() as repairs:
        repairs.callback(lab.control, "repair")
        for name, (place, *others), size in faults:
            if name in ("cpu", "link", "uplink"):
                lab.degrade(place, "cpu" if name == "cpu" else "link", size)
            elif name not in STEADY:
                lab.control("break", place, name, *others, *size.split())
        began = time.time()
        process = site.start("accept --level quick --peers-only --json")
        for name, (place, *_), _ in faults:
            if name == "hung":
                repairs.enter_context(held(pid_on(site, place, since=began)))
            elif name == "dead":
                pid_on(site, place, rng.choice(["accept_node", "accept_fabric"]), since=began)
                lab.control("stop", place)
                repairs.callback(lab.control, "start", place)
        verdict = json.loads(process.communicate(timeout=1200)[0])
        seconds = time.time() - began
    eventually(lambda: lab.ask("sinfo", "-h", "-p", "gpu", "-o", "%D %t") == "6 idle", 180, 1)
    return verdict, seconds


def show(verdict):
    for line in (*(item["message"] for item in verdict["findings"]), *verdict["obstacles"]):
        print(f"  {line}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faulty", type=int, default=len(MIXES))
    parser.add_argument("--healthy", type=int, default=10)
    parser.add_argument("--retests", type=int, default=3, help="of the first faulty runs")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the installs")
    flags = parser.parse_args()
    rng = random.Random(flags.seed)
    runs = [draw(MIXES[number % len(MIXES)], rng) for number in range(flags.faulty)]

    named = blamed = clean = repaired = 0
    faulty_s, healthy_s = [0], [0]
    with Cluster(nodes=6, switches=3) as lab, tempfile.TemporaryDirectory() as scratch:
        for number, faults in enumerate([*runs, *[[]] * flags.healthy]):
            # The healthy runs share an install, so that each has the last as its reference.
            site = Install((flags.keep or Path(scratch)) / str(min(number, len(runs))), cluster=lab)
            verdict, seconds = accept_with(faults, lab, site, rng)
            expected = {(*FAULTS[name][:2], places) for name, places, _ in faults}
            # Warnings count too.
            found = {
                (item["part"], item["kind"], tuple(item["nodes"] or [item["switch"]]))
                for item in verdict["findings"]
            }
            named += len(expected & found)
            planted = {(part, places) for part, _, places in expected}
            blamed += sum((part, places) not in planted for part, _, places in found)
            clean += not faults and verdict["verdict"] == "pass" and not found
            (faulty_s if faults else healthy_s).append(seconds)
            print(f"{seconds:.0f} s, {verdict['verdict']}: {faults or 'healthy'}", flush=True)
            if found != expected or verdict["verdict"] == "inconclusive":
                print(f"  missed {expected - found}, named {found - expected}")
                show(verdict)
            if faults and number < flags.retests:
                verdict = site.json("accept --retest", code=None)
                repaired += verdict["verdict"] == "pass"
                print(f"  after the repair: {verdict['verdict']}", flush=True)
                show(verdict)
    faults = [fault for run in runs for fault in run]
    retests = min(flags.retests, len(runs))
    print(
        f"Named {named} of {len(faults)} faults ({sum(item.name not in STEADY for item in faults)} "
        f"from `break`), and blamed {blamed} healthy part(s). {clean} of {flags.healthy} healthy "
        f"runs and {repaired} of {retests} retests passed. A healthy run took at most "
        f"{max(healthy_s):.0f} s, and a faulty one {max(faulty_s):.0f} s."
    )
    is_right = named >= 0.95 * len(faults) and not blamed
    is_quick = max(healthy_s) < 180 and max(faulty_s) < 360
    sys.exit(0 if is_right and is_quick and (clean, repaired) == (flags.healthy, retests) else 1)


if __name__ == "__main__":
    main()
