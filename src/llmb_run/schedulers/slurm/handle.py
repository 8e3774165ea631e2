"""What a run's record stores about its Slurm job."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from llmb_run.config.placement import Options
from llmb_run.runs.run import Run
from llmb_run.schedulers.base import Handle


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
