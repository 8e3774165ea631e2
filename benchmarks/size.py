"""The launcher's peak memory over many large runs, and over one very long run.

python benchmarks/size.py
"""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

from measure import timed

from llmb_run.contract.records.events import ECHO_PREFIX
from support.install import BIN, Install
from support.large import long_events
from support.recipes import new_run, record_exit, recorded_run

RUNS = 300
RANKS = 16_384
STEPS = 1_400_000
TARGET_MB = 300
SUMMARY = """
import pathlib, sys
from llmb_run.contract.records.summary import write_result
assert write_result(pathlib.Path(sys.argv[1])).valid
"""
RELAY = """
import pathlib, sys
from llmb_run.runs.logs.relay import ingest_log
from llmb_run.runs.run import Run
with open(sys.argv[2]) as log:
    ingest_log(Run.load(pathlib.Path(sys.argv[1])), "1", log)
"""


def measure(title, command, site):
    seconds, peak_mb = timed(list(map(str, command)), cwd=site.dir, env=site.env)
    print(f"{title}: {peak_mb:.0f} MB, {seconds:.1f} s; target {TARGET_MB} MB", flush=True)


def large_runs(folder):
    site = Install(folder, gpu_type="h100")
    speeds = [random.gauss(1, 0.01) for _ in range(RANKS)]
    speeds[7] = 0.5
    first = recorded_run(site, 7000 * RANKS, RANKS, speeds=speeds).dir
    for number in range(2, RUNS + 1):
        shutil.copytree(first, first.with_name(f"{number:04}"))
    for line in ("jobs", "jobs --json", "report", "report -o page.html"):
        command = [BIN / "llmb-run", *line.split()]
        measure(f"`{line}` over {RUNS} runs of {RANKS:,} ranks", command, site)


def long_run(folder):
    site = Install(folder, gpu_type="h100")
    run = new_run(site, 1, scheduler="local")
    with (run.dir / "events.jsonl").open("w") as file:
        file.writelines(json.dumps(event) + "\n" for event in long_events(STEPS))
    record_exit(run.dir, run.record.job_id)
    for line in ("jobs wait 1", "report -o page.html"):
        measure(f"`{line}` on {STEPS:,} steps", [BIN / "llmb-run", *line.split()], site)
    measure("the job's own summary of them", [sys.executable, "-c", SUMMARY, run.dir], site)


def long_log(folder):
    site = Install(folder, gpu_type="h100")
    run = new_run(site, 1, scheduler="kubeflow")
    log = folder / "pods.log"
    with log.open("w") as file:
        for number, event in enumerate(long_events(STEPS), 1):
            file.write(f"step {number}\n{ECHO_PREFIX}{json.dumps(event | {'number': number})}\n")
    for title in ("relaying them from a pod's log", "the same log again"):
        measure(title, [sys.executable, "-c", RELAY, run.dir, log], site)


if __name__ == "__main__":
    # The long run comes first: a child's peak is never less than this process's.
    for benchmark in (long_run, long_log, large_runs):
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(Path(scratch))
