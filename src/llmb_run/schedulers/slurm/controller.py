"""The Slurm controller's settings, and whether it may be hiding a job from this user."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llmb_run.runs.run import Run
from llmb_run.schedulers.slurm.client import ask_slurm
from llmb_run.schedulers.slurm.handle import SlurmHandle, owner_of

_ROOT = 0


@dataclass(frozen=True)
class Controller:
    """The output of `scontrol show config`. A missing setting is None, or Slurm's default."""

    cluster_name: str | None
    # The name with the host and port, since many clusters have a name such as `slurm`.
    address: str | None
    private_data: str | None
    # How long a client keeps trying, and how long a node may take to boot.
    message_timeout_s: int
    resume_timeout_s: int
    # How long it remembers a job that has ended. 0 means for ever.
    min_job_age_s: int = 300

    @classmethod
    def ask(cls, cluster_flags: Sequence[str] = ()) -> "Controller":
        text = ask_slurm("scontrol", *cluster_flags, "show", "config").out
        settings = dict(re.findall(r"^(\S+) *= *(\S+)", text, re.MULTILINE))
        name = settings.get("ClusterName")
        place = f"{settings.get('SlurmctldHost[0]')}:{settings.get('SlurmctldPort')}"
        return cls(
            name,
            f"{name} at {place}" if name else None,
            settings.get("PrivateData"),
            _seconds(settings.get("MessageTimeout"), default=10),
            _seconds(settings.get("ResumeTimeout"), default=60),
            _seconds(settings.get("MinJobAge"), default=300),
        )

    def why_hidden(self, run: Run, configured_name: str | None) -> str | None:
        """Return why squeue may omit the job, or None if its absence means that it has ended."""
        if elsewhere := self._other_cluster(run, configured_name):
            return f"it was submitted to another cluster, {elsewhere}; check it from there"
        may_be_private = self.private_data is None or "jobs" in self.private_data
        if may_be_private and os.getuid() not in (_ROOT, owner_of(run)):
            owner = run.record.user or owner_of(run)
            return f"Slurm hides the jobs of {owner} (PrivateData); have them run `llmb-run jobs`"
        return None

    def _other_cluster(self, run: Run, configured_name: str | None) -> str | None:
        handle = SlurmHandle.of(run)
        if handle.cluster:
            return None  # every query names the job's cluster
        if handle.controller:
            return None if handle.controller == self.address else handle.controller
        # Without an address there is only a name, which is Slurm's unless the config gave one.
        name = run.record.settings.get("cluster_info", {}).get("cluster_name")
        if self.cluster_name is None or name in (self.cluster_name, configured_name):
            return None
        return str(name) if name else None


def _seconds(text: str | None, default: int) -> int:
    return int(text) if text and text.isdecimal() else default
