"""A simulated Slurm that runs its jobs by itself, at rates which a test chooses."""

import json

from llmb_run.contract.events import EventWriter
from llmb_run.contract.summary import write_result
from support.recipes import record_exit
from support.simulated_slurm import SimulatedSlurm

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
CRASH = 'Traceback (most recent call last):\n  File "train.py", line 1\nValueError: no such thing'


class WorkingSlurm(SimulatedSlurm):
    """Whenever the launcher sleeps, the jobs in the queue end.

    `outcome` is called with a job's record. It gives tokens/s, a log that ends in an error, or a
    state such as TIMEOUT; or it raises, as Ctrl-C does in a launcher that waits.
    """

    def __init__(self, outcome, elapsed_s=60):
        super().__init__()
        self.outcome, self.elapsed_s = outcome, elapsed_s
        self.records, self.most_live = [], 0

    def sleep(self, seconds):
        super().sleep(seconds)
        self.most_live = max(self.most_live, len(self.live()))
        for job in self.live():
            record = json.loads((job.run_dir / "run.json").read_text())
            outcome = self.outcome(record)
            self.records.append(record)
            self.start(job)
            if not isinstance(outcome, str):
                _train(job.run_dir, record["scale"], outcome)
                job.state = "COMPLETED"
            elif outcome.isupper():
                job.state = outcome
            else:
                (job.run_dir / f"slurm-{job.id}.out").write_text(outcome + "\n")
                job.state = "FAILED"
            record_exit(job.run_dir, job.id, int(job.state != "COMPLETED"), self.elapsed_s)

    def _listed(self, jobs, flags, state_of):
        listed = super()._listed(jobs, flags, state_of)
        elapsed = "|{}:{:02}|".format(*divmod(self.elapsed_s, 60))
        return type(listed)(0, listed.out.replace("|0:01|", elapsed), "")


def _train(run_dir, scale, rate):
    log = EventWriter(run_dir)
    ranks = [{"rank": rank, "host": "n1", "device": "cpu"} for rank in range(scale)]
    log.append("start", ranks=ranks, first_step=1, max_steps=1, planned_world_size=scale)
    log.append("step", step=1, loss=1.0, step_time_s=1000 / rate, tokens=1000, timed=True)
    log.append("end", status="completed")
    write_result(run_dir)
