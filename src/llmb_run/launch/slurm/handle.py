"""What a run's record keeps about its Slurm job."""

from dataclasses import dataclass, field

from llmb_run.launch.scheduler import Handle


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
    # The cluster that took the job, where sbatch names one.
    cluster: str | None = None
