"""A simulated Slurm that runs its jobs by itself, at rates which a test chooses."""

import json
import re

from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.summary import write_result
from llmb_run.schedulers.commands import CommandResult
from llmb_run.topology.hostlist import expand
from support.recipes import record_exit
from support.simulated_slurm import SimulatedSlurm

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
CRASH = 'Traceback (most recent call last):\n  File "train.py", line 1\nValueError: no such thing'


def nodes_in(script, option):
    """The nodes that a script's --nodelist or --exclude names."""
    found = re.search(rf'^#SBATCH --{option}="?([^"\n]*)', script, re.M)
    return expand(found[1]) if found else []


class WorkingSlurm(SimulatedSlurm):
    """Whenever the launcher sleeps, the jobs in the queue end.

    `outcome` is called with a job's record, to which its `nodes` are added. It gives tokens/s, a
    log that ends in an error, or a state such as TIMEOUT; or it raises, as Ctrl-C does in a
    launcher that waits. A job that it leaves RUNNING goes on until it is cancelled.

    `place` gives the nodes of a job from those that it asks for and excludes, or None to leave it
    in the queue.
    """

    def __init__(self, outcome, elapsed_s=60):
        super().__init__()
        self.outcome, self.elapsed_s = outcome, elapsed_s
        self.place = lambda asked, excluded: asked or ["n2" if "n1" in excluded else "n1"]
        self.versions, self.scancel_answer, self.banned = {}, None, None
        self.records, self.most_live = [], 0
        # By job id: when one that hangs began, and how long an ended one has run.
        self._hangs_since, self._ran_s = {}, {}
        self._down_s = 0

    @property
    def node_seconds(self):
        return sum(map(self._elapsed_s, self.jobs))

    def sleep(self, seconds):
        super().sleep(seconds)
        self._down_s = self._down_s + seconds if self.is_down else 0
        self.is_down &= self._down_s < 30  # a controller comes back
        self.most_live = max(self.most_live, len(self.live()))
        for job in self.live():
            if self._hangs_since:  # and holds the nodes
                return
            if nodes := self.place(*(nodes_in(job.script, o) for o in ("nodelist", "exclude"))):
                self._work(job, nodes)

    def end(self, job, state):
        self._ran_s[job.id] = self._elapsed_s(job)
        self._hangs_since.pop(job.id, None)
        super().end(job, state)

    def requeue(self, job):
        """Slurm then counts its time from zero."""
        del self._hangs_since[job.id]
        job.state = "PENDING"

    def run(self, command, *more, **options):
        if command[0] == "scancel" and self.scancel_answer:
            return self.scancel_answer
        return super().run(command, *more, **options)

    def _work(self, job, nodes):
        record = json.loads((job.run_dir / "run.json").read_text()) | {"nodes": nodes}
        outcome = self.outcome(record)
        self.records.append(record)
        self.start(job)
        if outcome == "RUNNING":
            self._hangs_since[job.id] = self.now()
            return
        if not isinstance(outcome, str):
            _train(job.run_dir, record["scale"], outcome, nodes, self.versions)
            job.state = "COMPLETED"
        elif outcome.isupper():
            job.state = outcome
        else:
            (job.run_dir / f"slurm-{job.id}.out").write_text(outcome + "\n")
            job.state = "FAILED"
        self._ran_s[job.id] = self.elapsed_s
        record_exit(job.run_dir, job.id, int(job.state != "COMPLETED"), self.elapsed_s)

    def _elapsed_s(self, job):
        if job.id in self._hangs_since:
            return int(self.now() - self._hangs_since[job.id])
        return self._ran_s.get(job.id, 0)

    def _sbatch(self, script, *more):
        if self.banned and self.banned in script:
            return CommandResult(1, "", "sbatch: error: Invalid node name specified")
        return super()._sbatch(script, *more)

    def _listed(self, jobs, flags, state_of):
        rows = []
        for job in jobs:
            elapsed = "|{}:{:02}|".format(*divmod(self._elapsed_s(job), 60))
            rows.append(super()._listed([job], flags, state_of).out.replace("|0:01|", elapsed))
        return CommandResult(0, "".join(rows), "")


def _train(run_dir, scale, rate, nodes, versions):
    log = EventWriter(run_dir)
    ranks = [
        {"rank": rank, "host": nodes[rank * len(nodes) // scale], "device": "cpu"}
        for rank in range(scale)
    ]
    plan = {"first_step": 1, "max_steps": 1, "planned_world_size": scale}
    log.append("start", ranks=ranks, versions=versions, **plan)
    log.append("step", step=1, loss=1.0, step_time_s=1000 / rate, tokens=1000, timed=True)
    log.append("end", status="completed")
    write_result(run_dir)
