"""A private, real Slurm on loopback."""

import contextlib
import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from support import eventually

SCRIPT = Path(__file__).with_name("test-cluster")


def slurm_is_usable():
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    needed = ("munged", "slurmctld", "slurmd", "slurmdbd", "mariadbd", "sbatch", "ss", "unshare")
    return os.geteuid() == 0 and all(shutil.which(name, path=path) for name in needed)


class Cluster:
    """Runs for the length of a `with` block. `settings` go into slurm.conf."""

    def __init__(self, nodes=2, accounting=False, switches=None, **settings):
        self.dir = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.dir.chmod(0o755)
        self.variables = {"SLURM_CONF": str(self.dir / "slurm.conf")}
        # A job's port follows from its id, and clusters on one machine share their ports.
        settings = {"FirstJobId": random.SystemRandom().randrange(100, 2500), **settings}
        self._options = ["--nodes", str(nodes)]
        # In a fault lab, Slurm's clients work only on its login node.
        self.login = [SCRIPT, "login", self.dir] if switches else []
        if switches:
            self._options += ["--switches", str(switches)]
        if accounting:
            self._options.append("--accounting")
        for name, value in settings.items():
            self._options += ["--set", f"{name}={value}"]

    def __enter__(self):
        self.control("up", *self._options)
        return self

    def __exit__(self, *error):
        self.control("down")
        shutil.rmtree(self.dir, ignore_errors=True)

    def control(self, verb, *words):
        subprocess.run([SCRIPT, verb, self.dir, *words], check=True, stdout=subprocess.DEVNULL)

    def sister(self, name):
        """A one-node cluster that shares this one's accounting, so that --clusters reaches it."""
        lines = (self.dir / "slurm.conf").read_text().splitlines()
        settings = dict(line.split("=", 1) for line in lines if line.startswith(("Acc", "Auth")))
        self.ask("sacctmgr", "-i", "add", "cluster", name)
        return Cluster(nodes=1, ClusterName=name, **settings)

    def ask(self, *command, check=True):
        env = {**os.environ, **self.variables}
        done = subprocess.run(
            [*self.login, *command], env=env, capture_output=True, text=True, check=check
        )
        return done.stdout.strip()

    def pid(self, daemon):
        return int((self.dir / "run" / f"{daemon}.id").read_text().split()[0])

    def queued(self):
        return self.ask("squeue", "--noheader", "--format=%A").split()

    def start_now(self, job_id):
        """Skips the two minutes that a requeued job waits."""
        eventually(lambda: self.ask("squeue", "-h", "-j", job_id, "-o", "%T") == "PENDING")
        # slurmd fails a launch that bears the same second as the last attempt's kill.
        time.sleep(1.1)
        self.ask("scontrol", "update", f"job={job_id}", "StartTime=now")

    def degrade(self, name, part, percent):
        self.control("degrade", name, part, str(percent))

    def restart_controller(self):
        self.control("stop", "slurmctld")
        self.control("start", "slurmctld")

    def has_saved(self, job):
        """The controller writes its jobs to disk seconds after it takes them."""
        with contextlib.suppress(FileNotFoundError):
            return job["run_dir"].encode() in (self.dir / "state/job_state").read_bytes()
        return False

    def drain(self):
        if ids := self.queued():
            self.ask("scancel", *ids, check=False)
            eventually(lambda: not self.queued())
