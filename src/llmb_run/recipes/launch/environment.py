"""How each type of outside recipe is launched, and the variables that describe a job to it.

The variables are those that NVIDIA's launcher sets.
"""

import os
import re
from pathlib import Path

from llmb_run.config.cluster.layers import login_secrets, merged_environment
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.slurm import GRES_VARIABLE
from llmb_run.config.placement import Options
from llmb_run.contract.errors import UserError, Warn
from llmb_run.planning.flags import MBRIDGE_VARIABLE
from llmb_run.planning.job import OutsideJob
from llmb_run.recipes.launch.profiling_tools import add_tool_mounts
from llmb_run.schedulers.slurm.client import login_environment
from llmb_run.schedulers.slurm.options import gpu_request

# llmb-run passes the recipe's script to sbatch.
SBATCH = "sbatch"
# The same, but the job gets a directory of its own.
CONFIGURED_SBATCH = "configured_sbatch"
# The recipe's script runs here, submits its job, and prints the job's id.
NEMO = "nemo"
MEGATRON_BRIDGE = "megatron_bridge"

LAUNCHER_TYPES = (SBATCH, CONFIGURED_SBATCH, NEMO, MEGATRON_BRIDGE)
SEGMENT_VARIABLE = "SBATCH_SEGMENT_SIZE"
_EXTRAS_VARIABLE = "ADDITIONAL_SLURM_PARAMS"
_OPTIMIZATION_NAMES = {
    "mbs": "micro_batch_size",
    "gbs": "global_batch_size",
    "cp": "context_parallel_size",
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
}
# Recipes split their extra arguments into words and write them, unquoted, into further scripts.
_ONE_SAFE_WORD = re.compile(r"[\w@%+=:,./^-]*")


def launcher_type(job: OutsideJob) -> str:
    """Return how the job's recipe is launched."""
    return job.recipe.metadata.run.launcher_type


def submits_itself(job: OutsideJob) -> bool:
    """Whether the recipe's script calls sbatch by itself."""
    return launcher_type(job) in (NEMO, MEGATRON_BRIDGE)


def recipe_environment(
    cluster: Cluster,
    job: OutsideJob,
    run_dir: Path,
    warn: Warn,
    cluster_name: str | None = None,
    dump_env: bool = False,
) -> dict[str, str]:
    """Return the full environment of the recipe's script, including the user's own variables."""
    config = cluster.config
    base = login_environment() | {
        "LLMB_INSTALL": str(config.llmb_install),
        "MODEL_SIZE": job.model_size,
        "DTYPE": job.dtype,
        "JOB_TOTAL_GPUS": str(job.scale),
        "GPU_TYPE": config.gpu_type,
        **gpu_variables(cluster, job.ranks_per_node or job.scale, job.scale),
    }
    if job.profile:
        base["ENABLE_PROFILE"] = "true"
    if job.proxy:
        base["PROXY_WORKLOAD"] = "true"
    # Eos is NVIDIA's cluster. Its launcher turns the GPUs' voltage boost on there by default,
    # and a recipe must run the same under either launcher.
    if cluster_name == "eos":
        base.setdefault("ENABLE_VBOOST", "true")
    env = merged_environment(cluster, job.recipe.key, job.env, base)
    env |= {name.upper(): str(value) for name, value in job.overrides.items()}
    if job.placement and _EXTRAS_VARIABLE in env:
        raise UserError(f"{_EXTRAS_VARIABLE} cannot be combined with Slurm flags. Remove one.")
    if submits_itself(job):
        _activate_venv(env, cluster, job)
        _add_arguments(env, job, dump_env, warn)
        _add_placement(env, job)
        if job.profile:
            add_tool_mounts(env, cluster, job, warn)
            if env.get("ENABLE_GPU_METRICS", "").lower() == "true":
                env.setdefault("GPU_METRICS_NODES", "0")
    else:
        _add_sbatch_variables(env, job, run_dir)
        if in_container := [*job.env, *login_secrets(cluster)]:
            env["LLMB_CONTAINER_ENV"] = ",".join(dict.fromkeys(in_container))
    return env


def option_words(options: Options) -> list[str]:
    """Write each sbatch option as NAME or NAME=VALUE, without its dashes."""
    return [name if value is None else f"{name}={value}" for name, value in options.items()]


def gpu_variables(cluster: Cluster, per_node: int, total: int) -> dict[str, str]:
    """Return the SBATCH_* variables of a job on the GPU partition."""
    slurm = cluster.slurm
    variables = dict(slurm.gpu)
    if slurm.gpu_request:
        # The count in gpu_gres stays, and only the style of the request changes.
        variables.pop(GRES_VARIABLE, None)
        for name, value in gpu_request(cluster, slurm.gres[1] or per_node, total).items():
            variables[f"SBATCH_{name.upper().replace('-', '_')}"] = str(value)
    return variables


def _add_sbatch_variables(env: dict[str, str], job: OutsideJob, run_dir: Path) -> None:
    overrides = {name.lower(): value for name, value in job.overrides.items()}
    optimizations = [
        f"model.{_OPTIMIZATION_NAMES[name]}={value}"
        for name, value in overrides.items()
        if name in _OPTIMIZATION_NAMES
    ]
    if optimizations:
        env["OPTIMIZATION_NAME"] = "cc"
        env["OPTIMIZATION_CODE"] = " ".join(optimizations)
    if launcher_type(job) == CONFIGURED_SBATCH:
        env["LLMB_EXPERIMENT_DIR"] = str(run_dir)
        env.pop(SEGMENT_VARIABLE, None)  # it goes on sbatch's command line


def _activate_venv(env: dict[str, str], cluster: Cluster, job: OutsideJob) -> None:
    settings = cluster.workload(job.recipe.key)
    env.pop("PYTHONHOME", None)
    env["PATH"] = f"{settings.venv_path}/bin{os.pathsep}{env.get('PATH', os.defpath)}"
    variable = "CONDA_PREFIX" if settings.venv_type == "conda" else "VIRTUAL_ENV"
    env[variable] = str(settings.venv_path)


def _add_arguments(env: dict[str, str], job: OutsideJob, dump_env: bool, warn: Warn) -> None:
    """Pass the job's variables and --mbridge-arg as arguments to the recipe's own launcher."""
    # A script that reads the newer variable empties CONFIG_OVERRIDES.
    is_newer = MBRIDGE_VARIABLE in job.recipe.script_text
    variable = MBRIDGE_VARIABLE if is_newer else "CONFIG_OVERRIDES"
    words = []
    if dump_env and launcher_type(job) == MEGATRON_BRIDGE:
        words.append("--dump_env")
    for name, value in job.env.items():
        if name == MBRIDGE_VARIABLE:
            continue
        if job.masked({name: value})[name] != value or not _ONE_SAFE_WORD.fullmatch(value):
            warn(f"{name} is exported but left out of {variable}, as it is secret or not one word.")
        else:
            words.append(f"-E {name}={value}")
    given = env.get(MBRIDGE_VARIABLE, "")
    if is_newer:
        words.append(given)
    else:
        words.insert(0, env.get(variable, ""))
        if MBRIDGE_VARIABLE in job.env:
            words.append(given)
            warn(
                f"{job.recipe.key} does not read {MBRIDGE_VARIABLE}, so --mbridge-arg goes into "
                f"{variable}, where the recipe's own arguments may override it."
            )
    if any(words):
        env[variable] = " ".join(words).strip()


def _add_placement(env: dict[str, str], job: OutsideJob) -> None:
    words = option_words(job.placement.as_options())
    if any(";" in word for word in words):
        raise UserError(f"{job.recipe.key} splits Slurm flags at ';'. Remove it from the value.")
    if words:
        env[_EXTRAS_VARIABLE] = ";".join(words)
