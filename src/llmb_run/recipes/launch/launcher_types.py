"""The values of `run.launcher_type` that mark an outside recipe."""

from llmb_run.planning.job import OutsideJob

# llmb-run passes the recipe's script to sbatch.
SBATCH = "sbatch"
# The same, but the job gets a directory of its own.
CONFIGURED_SBATCH = "configured_sbatch"
# The recipe's script runs here, submits its job, and prints the job's id.
NEMO = "nemo"
MEGATRON_BRIDGE = "megatron_bridge"

ALL = (SBATCH, CONFIGURED_SBATCH, NEMO, MEGATRON_BRIDGE)


def launcher_type(job: OutsideJob) -> str:
    """Return how the job's recipe is launched."""
    return job.recipe.metadata.run.launcher_type


def submits_itself(job: OutsideJob) -> bool:
    """Whether the recipe's script calls sbatch by itself."""
    return launcher_type(job) in (NEMO, MEGATRON_BRIDGE)
