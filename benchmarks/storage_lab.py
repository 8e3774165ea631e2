"""Slow one disk in a lab of four nodes, see what `accept` names, and compare its rates with fio's.

python benchmarks/storage_lab.py [--seed N] [--faulty RUNS] [--healthy RUNS] [--standard]

It needs root and fio, and takes about four minutes a run. The storage stage has its defaults, but
times no import. The others are short and allow any speed. --standard runs the default acceptance,
and --unlimited leaves the healthy disks without a limit, which makes them noisy.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure  # noqa: F401  (makes the tests' support importable)

from llmb_run.topology.criteria import CRITERIA
from support.install import SHORT_NODES, Install
from support.slurm import SCRIPT, Cluster

NODES = ["n1", "n2", "n3", "n4"]
PERCENTAGES = [70, 60, 70, 50, 70, 30, 70, 10]
ONLY_STORAGE = {
    "tolerance": {check: "any" for check in CRITERIA if CRITERIA[check].part != "storage"}
}


def fio(lab, nodes, folder, verb):
    """Return the total GB/s of these nodes at once."""
    words = f"fio --rw={verb} --bs=4M --size=128M --direct=1 --end_fsync=1 --output-format=json"
    words += " --runtime=4 --time_based"
    runs = [
        subprocess.Popen(
            [
                SCRIPT,
                "on",
                lab.dir,
                node,
                *words.split(),
                f"--name={node}",
                f"--directory={folder}",
            ],
            stdout=subprocess.PIPE,
        )
        for node in nodes
    ]
    return sum(json.loads(run.communicate()[0])["jobs"][0][verb]["bw_bytes"] for run in runs) / 1e9


def ratios_to_fio(verdict, lab, slow, folder):
    """Our rates over fio's: for a slow node, a healthy one, and all nodes."""
    ours = {(m["name"], m["labels"].get("node")): m["value"] for m in verdict["measurements"]}
    healthy = next(node for node in NODES if node != slow)
    return {
        (name, node): ours[name, node] / fio(lab, [node] if node else NODES, folder, verb)
        for verb in ("write", "read")
        for node in dict.fromkeys([slow, healthy, None])
        for name in [f"storage_{verb}_{'alone' if node else 'total'}"]
        if (name, node) in ours
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faulty", type=int, default=10)
    parser.add_argument("--healthy", type=int, default=2)
    parser.add_argument("--standard", action="store_true")
    parser.add_argument("--unlimited", action="store_true")
    flags = parser.parse_args()
    rng = random.Random(flags.seed)
    faults = [(rng.choice(NODES), PERCENTAGES[n % len(PERCENTAGES)]) for n in range(flags.faulty)]
    named = blamed = left = 0
    ratios = []
    with Cluster(nodes=4, switches=2) as lab, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "fio")
        folder.mkdir()
        fio(lab, NODES, folder, "read")  # this writes the files, while the disks are quick
        for number, (slow, percent) in enumerate([*faults, *[(None, 100)] * flags.healthy]):
            lab.control("repair")
            for node in NODES:
                if node == slow or not flags.unlimited:
                    lab.degrade(node, "disk", percent if node == slow else 100)
            place = Path(scratch, str(number))
            if flags.standard:
                site, words = Install(place, cluster=lab), ""
            else:
                site = Install(place, cluster=lab, acceptance=ONLY_STORAGE)
                words = f"--level smoke --path {place} --set cold_import=0 {SHORT_NODES}"
            began = time.time()
            verdict = site.json(f"accept --peers-only {words}", code=None)
            seconds = time.time() - began
            found = {(item["part"], *item["nodes"]) for item in verdict["findings"]}
            named += ("storage", slow) in found
            blamed += len(found - {("storage", slow)})
            left += len(list(place.glob(".llmb-storage-*")))
            own = ratios_to_fio(verdict, lab, slow, folder)
            ratios += own.values()
            fault = f"{slow} at {percent}%" if slow else "healthy"
            shown = " ".join(f"{ratio:.3f}" for ratio in own.values())
            print(f"{seconds:.0f} s, {verdict['verdict']}: {fault}; over fio's: {shown}")
            for line in (*(item["message"] for item in verdict["findings"]), *verdict["obstacles"]):
                print(f"  {line}")
            sys.stdout.flush()
    print(
        f"Named {named} of {len(faults)} slow disks, blamed {blamed} healthy part(s), and left "
        f"{left} file(s). {len(ratios)} rates were {min(ratios):.3f} to {max(ratios):.3f} of fio's."
    )
    is_right = named == len(faults) and not (blamed or left)
    is_close = flags.unlimited or all(0.9 <= ratio <= 1.1 for ratio in ratios)
    sys.exit(0 if is_right and is_close else 1)


if __name__ == "__main__":
    main()
