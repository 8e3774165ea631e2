"""Kill and requeue a job on two Slurm nodes, and hold its time breakdown against sacct.

python benchmarks/goodput.py [--steps N] [--real-wait]

It needs root, and takes about three minutes. sacct counts whole seconds, so a job must last about
a minute for 2% to show. Slurm holds a requeued job for two minutes, which would make the sum easy
to match. That wait is cut short, unless --real-wait is given.
"""

import argparse
import os
import signal
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import measure  # noqa: F401  (makes the tests' support importable)

from llmb_run.contract.records.result import RECOVERY_PHASES
from support import eventually
from support.install import ANY_RANK_SPEED, Install, reach_step, sets
from support.slurm import Cluster

TARGET = 0.02


def kill_by_drill(site, cluster, line, interval):
    job = site.submit(f"{line} --set restart_drill=true")
    eventually(Path(job["run_dir"], "drill").exists, 300)
    return job


def kill_by_hand(site, cluster, line, interval):
    job = site.submit(line)
    os.kill(reach_step(job, interval * 3 // 2)[1]["pid"], signal.SIGKILL)
    eventually(lambda: not cluster.queued(), 60)
    cluster.ask("scontrol", "requeue", job["job_id"])
    return job


def accounted_attempts(cluster, job_id):
    """Each attempt's start and end by sacct, once the last has completed."""

    def completed_rows():
        options = ("--duplicates", "--allocations", "--noheader", "--parsable2")
        text = cluster.ask("sacct", *options, f"--jobs={job_id}", "--format=Start,End,State")
        return text.endswith("COMPLETED") and [row.split("|") for row in text.splitlines()]

    return [
        [datetime.fromisoformat(moment).timestamp() for moment in row[:2]]
        for row in eventually(completed_rows, 60)
    ]


def seconds_text(times):
    return ", ".join(f"{name} {seconds:.1f}" for name, seconds in times.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--real-wait", action="store_true")
    options = parser.parse_args()
    interval = options.steps // 4
    work = sets(max_steps=options.steps, checkpoint_interval=interval)
    line = f"-w pretrain_llama3.1_tiny -d fp32 --scale 2 {ANY_RANK_SPEED} {work}"
    errors = []
    with Cluster(nodes=2, accounting=True) as cluster, tempfile.TemporaryDirectory() as folder:
        site = Install(Path(folder), cluster)
        for kill in (kill_by_drill, kill_by_hand):
            job = kill(site, cluster, line, interval)
            if not options.real_wait:
                cluster.start_now(job["job_id"])
            result = site.finished(job)["result"]
            first, last = accounted_attempts(cluster, job["job_id"])
            parts = result["time_breakdown_s"]
            total_s, accounted_s = sum(parts.values()), last[1] - first[0]
            errors.append(abs(total_s / accounted_s - 1))
            [recovery] = result["recoveries"]
            phases = {phase: recovery[phase] for phase in RECOVERY_PHASES}
            print(
                f"{kill.__name__}: the parts add up to {total_s:.1f} s, and sacct has "
                f"{accounted_s:.0f} s: {errors[-1]:.1%} apart (target: {TARGET:.0%})\n"
                f"  parts: {seconds_text(parts)}; goodput {result['goodput']:.1%}\n"
                f"  between the attempts, by sacct: {last[0] - first[1]:.0f} s\n"
                f"  recovery: {recovery['total']:.1f} s: {seconds_text(phases)}",
                flush=True,
            )
    return 0 if max(errors) <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
