"""What a run's record stores about its Slurm job, and whether the controller may be hiding it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llmb_run.config.placement import Options
from llmb_run.runs.run import Run
from llmb_run.schedulers.base import Handle
from llmb_run.schedulers.slurm.client import ask_slurm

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


@dataclass(frozen=True)
class SlurmHandle(Handle):
    """The data needed to find a job without its id, or to tell apart two jobs with one id."""

    # Both are None if a recipe submitted the job by itself.
    name: str | None = None
    workdir: str | None = None
    # The names of the options in the script's #SBATCH lines.
    options: list[str] = field(default_factory=list)
    stop_grace_s: int = 0
    # For an outside recipe: the id of the job that the same launcher submitted before.
    after_job_id: int = 0
    # The cluster that accepted the job, if the options or sbatch's output name one.
    cluster: str | None = None
    # sbatch's --clusters, if it leaves Slurm a choice: `all`, or names with commas.
    cluster_choice: str | None = None
    # Who submitted it, and to which controller. Slurm may hide it from other users.
    uid: int | None = None
    controller: str | None = None

    def sent_with(self, options: Options, variables: Mapping[str, str]) -> "SlurmHandle":
        """Return a copy with the cluster that sbatch uses, given these options and variables."""
        clusters = options.get("clusters") or {**os.environ, **variables}.get("SBATCH_CLUSTERS")
        if clusters and (clusters == "all" or "," in clusters):
            return replace(self, cluster_choice=clusters)
        return replace(self, cluster=clusters or None)

    @property
    def cluster_flags(self) -> list[str]:
        """The flags that point a Slurm command at the job's cluster."""
        return [f"--clusters={self.cluster}"] if self.cluster else []


def owner_of(run: Run) -> int:
    """Return the uid of the job's user, or else that of its directory's owner."""
    uid = SlurmHandle.of(run).uid
    return run.dir.stat().st_uid if uid is None else uid
