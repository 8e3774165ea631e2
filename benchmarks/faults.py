"""Random faults against a batch of real training jobs on a real Slurm. Needs root.

It ends by checking that no job was lost or doubled, and that every result called valid has the
losses of an undisturbed run.

    python benchmarks/faults.py [--faults 40] [--seed 0]
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import measure  # noqa: F401  (makes the tests' support importable)

from support import eventually, is_alive
from support.install import Install, events, losses
from support.slurm import Cluster

STEPS = 40
JOBS_PER_BATCH = 2
LINE = (
    f"-w pretrain_llama3.1_tiny -d fp32 --scale 2 --set max_steps={STEPS} --set "
    "checkpoint_interval=4 --set max_requeues=50 --set exclusive=true"
)
STRIKES = (
    "kill_rank",
    "kill_during_checkpoint",
    "kill_node",
    "kill_controller",
    "kill_launcher",
    "hit_submit_limit",
    "interrupt_jobs_resume",
    "interrupt_submit_resume",
)
# What an sbatch that stands in front of the real one does to the launcher, and when.
INTERRUPTIONS = (
    "kill -KILL $PPID; exit 1",
    'kill -KILL $PPID; exec "$real" "$@"',
    'kill -INT $PPID; exec "$real" "$@"',
    "kill -INT $PPID; sleep 0.3; kill -INT $PPID; sleep 5",
    '"$real" "$@"; kill -INT $PPID; sleep 0.3; kill -INT $PPID; sleep 5',
)


class Chaos:
    """Keeps jobs running, and strikes them. Each method in STRIKES returns whether it hit."""

    def __init__(self, site, cluster, rng):
        self.site = site
        self.cluster = cluster
        self.rng = rng
        self.batches = 0

    def jobs(self):
        return json.loads(self.site.call("jobs --json").out)

    def keep_going(self):
        """Resume failed jobs as a user would, and start requeued ones. True if work is left."""
        for job_id in self.cluster.ask("squeue", "-h", "-t", "PD", "-o", "%A").split():
            self.cluster.ask("scontrol", "update", f"job={job_id}", "StartTime=now", check=False)
        left = [job for job in self.jobs() if job["state"] != "COMPLETED"]
        for job in left:
            if job["state"] in ("FAILED", "NODE_FAIL", "CANCELLED"):
                self.site.call(f"jobs resume {job['job_id']}", code=None)
        return bool(left)

    def victim(self):
        """A job whose ranks are training now."""

        def training():
            if not self.keep_going():
                self.site.run(self.next_batch())
            for job in self.jobs():
                starts = events(job, "start")
                if (
                    starts
                    and not job["result"]
                    and all(is_alive(r["pid"]) for r in starts[-1]["ranks"])
                ):
                    return job, starts[-1]["ranks"]
            return None

        found = eventually(training, 300, 0.3)
        time.sleep(self.rng.uniform(0, 1.5))
        return found

    def next_batch(self):
        self.batches += 1
        return f"submit {LINE} -r {JOBS_PER_BATCH} --env BATCH={self.batches}"

    def kill_rank(self):
        return self._kill(self.victim()[1])

    def kill_during_checkpoint(self):
        job, ranks = self.victim()
        while is_alive(ranks[0]["pid"]):
            if any(Path(job["run_dir"]).glob("checkpoints/incomplete-*")):
                return self._kill(ranks)
            time.sleep(0.001)
        return False

    def kill_node(self):
        node = self.rng.choice(self.victim()[1])["host"]
        self.cluster.control("stop", node)
        self.cluster.control("start", node)
        # As the controller would by itself, after SlurmdTimeout.
        update = ("scontrol", "update", f"node={node}")
        self.cluster.ask(*update, "state=DOWN", "reason=fault")
        self.cluster.ask(*update, "state=RESUME", check=False)  # it may be back already
        return True

    def kill_controller(self):
        self.victim()
        self.cluster.control("stop", "slurmctld")
        self.jobs()
        self.cluster.control("start", "slurmctld")
        return True

    def kill_launcher(self):
        line = self.next_batch()
        launcher = self.site.start(line)
        launcher.stdout.readline()  # the list of jobs comes just before the first sbatch
        time.sleep(self.rng.uniform(0, 0.03))
        launcher.kill()
        launcher.communicate()
        self.site.run(f"{line} --resume")
        return launcher.returncode == -signal.SIGKILL

    def hit_submit_limit(self):
        with self._submit_limit(len(self.cluster.queued()) + self.rng.randrange(JOBS_PER_BATCH)):
            refused = self.site.run(self.next_batch(), code=None).code == 2
            for _ in range(2):
                self.site.run("submit --resume", code=None)
        self.site.run("submit --resume")
        return refused

    def interrupt_jobs_resume(self):
        job_id = self.victim()[0]["job_id"]
        self.site.run(f"jobs cancel {job_id}")
        self.site.run(f"jobs wait {job_id}", code=None)
        return self._interrupted(f"jobs resume {job_id}")

    def interrupt_submit_resume(self):
        with self._submit_limit(0):
            self.site.run(self.next_batch(), code=2)
        was_hit = self._interrupted("submit --resume")
        self.site.run("submit --resume")
        return was_hit

    @contextlib.contextmanager
    def _submit_limit(self, count):
        def is_limited():
            limits = self.cluster.ask("scontrol", "show", "assoc_mgr", "flags=assoc")
            return f"MaxSubmitJobs={count}(" in limits

        modify = ("sacctmgr", "-i", "modify", "user", "root", "set")
        self.cluster.ask(*modify, f"MaxSubmitJobs={count}")
        eventually(is_limited)
        yield
        self.cluster.ask(*modify, "MaxSubmitJobs=-1")
        eventually(lambda: not is_limited())

    def _interrupted(self, line):
        script = f"#!/bin/bash\nreal={shutil.which('sbatch')}\n{self.rng.choice(INTERRUPTIONS)}\n"
        shim = self.site.write("bin/sbatch", script)
        shim.chmod(0o755)
        path = f"{shim.parent}:{os.environ['PATH']}"
        return self.site.run(line, env={"PATH": path}, code=None).code in (130, -signal.SIGKILL)

    def _kill(self, ranks):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.rng.choice(ranks)["pid"], signal.SIGKILL)
            return True
        return False


def main(count, seed):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    rng = random.Random(seed)
    done = Counter()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Cluster(2, accounting=True, MessageTimeout=3) as cluster,
    ):
        # On the same nodes, since the number of threads changes the rounding.
        reference = Install(Path(scratch, "reference"), cluster).submit(f"{LINE} --wait")
        expected = losses(reference)
        chaos = Chaos(Install(Path(scratch, "install"), cluster), cluster, rng)
        while done.total() < count:
            kind = rng.choice(STRIKES)
            strike = getattr(chaos, kind)
            if strike():
                done[kind] += 1
            print(done.total(), kind, flush=True)
            for job in chaos.jobs():
                if job["result"] and job["result"]["valid"]:
                    assert (
                        max(abs(a - b) for a, b in zip(losses(job), expected, strict=True)) < 1e-6
                    ), job
        eventually(lambda: not chaos.keep_going(), 1800, 1)
        jobs = chaos.jobs()
        records = [json.loads(Path(job["run_dir"], "run.json").read_text()) for job in jobs]
        ours = sorted(
            id_ for record in records for id_ in (record["job_id"], *record["earlier_job_ids"])
        )
        slurms = sorted(set(cluster.ask("sacct", "-nXP", "-S", "now-1days", "-o", "JobID").split()))
        slurms.remove(reference["job_id"])
        assert ours == slurms, f"recorded {ours}, but Slurm ran {slurms}"
        batches = Counter(record["env"]["BATCH"] for record in records)
        assert batches == {str(number + 1): JOBS_PER_BATCH for number in range(chaos.batches)}, (
            batches
        )
        for job in jobs:
            assert job["result"]["valid"], job
            assert max(abs(a - b) for a, b in zip(losses(job), expected, strict=True)) < 1e-6, job
    print(
        f"{dict(done)}: {len(jobs)} jobs in {len(ours)} submissions, none lost, doubled or "
        "wrongly valid."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    main(flags.faults, flags.seed)
