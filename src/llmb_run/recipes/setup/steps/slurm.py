"""Running a step as a Slurm job."""

import shlex
from collections.abc import Mapping

from llmb_run.recipes.launch.environment import gpu_variables
from llmb_run.recipes.setup.step import RecipeContext
from llmb_run.schedulers.slurm.options import log_pattern

# srun reads these as SLURM_*, where sbatch reads SBATCH_*.
_SRUN_OPTIONS = ("ACCOUNT", "PARTITION", "QOS", "RESERVATION", "CONSTRAINT", "CLUSTERS")
_SRUN_GPU_OPTIONS = ("GPUS_PER_NODE", "GPUS", "GRES")


def slurm_variables(context: RecipeContext, with_gpus: bool) -> dict[str, str]:
    """Return the variables that send sbatch and srun to the GPU partition, or to the CPU one."""
    cluster = context.cluster
    variables = dict(cluster.slurm.cpu)
    if with_gpus:
        per_node = cluster.slurm.gres[1] or cluster.config.gpus_per_node or 1
        variables = gpu_variables(cluster, per_node, per_node)
    for_srun = {
        f"SLURM_{option}": variables[f"SBATCH_{option}"]
        for option in (*_SRUN_OPTIONS, *_SRUN_GPU_OPTIONS)
        if f"SBATCH_{option}" in variables
    }
    return variables | for_srun


def run_job(context: RecipeContext, arguments: str, env: Mapping[str, str]) -> None:
    """Submit a job, and wait for all its parts. Raise UserError if one fails.

    `arguments` follow sbatch's own options, for bash to expand: a script with its own, or --wrap.
    """
    output = shlex.quote(f"--output={log_pattern(context.workload_dir)}")
    line = f'sbatch --job-name="$SLURM_JOB_NAME" {output} {arguments}'
    context.run_to_end(
        "bash", "-c", line, cwd=context.recipe.folder, env=env, name="sbatch", submits=True
    )
