"""What a run's record keeps about its Slurm job."""

from dataclasses import dataclass, field

from llmb_run.config.slurm import Options
from llmb_run.launch.scheduler import Handle
from llmb_run.runs.run import Run


@dataclass(frozen=True)
class SlurmHandle(Handle):
    """Finds a job without its id, and tells it from another job that had the same id."""

    # Both are None if a recipe submitted the job by itself.
    name: str | None = None
    workdir: str | None = None
    # The names of the options in the script's #SBATCH lines.
    options: list[str] = field(default_factory=list)
    stop_grace_s: int = 0
    # For an outside recipe: the id of the job that the same launcher submitted before.
    after_job_id: int = 0
    # The cluster that took the job, where the options or sbatch name one.
    cluster: str | None = None
    # Who submitted it, and to which controller. Nobody else can be sure to see it.
    uid: int | None = None
    controller: str | None = None

    @property
    def cluster_flags(self) -> list[str]:
        """What a client needs to ask the job's cluster."""
        return [f"--clusters={self.cluster}"] if self.cluster else []


def owner_of(run: Run) -> int:
    """Return the uid of the job's user. An older record has only its directory's owner."""
    uid = SlurmHandle.of(run).uid
    return run.dir.stat().st_uid if uid is None else uid


def named_cluster(options: Options) -> str | None:
    """Return the cluster that sbatch options send a job to, unless they leave Slurm a choice."""
    name = options.get("clusters")
    return None if name is None or name == "all" or "," in name else name
