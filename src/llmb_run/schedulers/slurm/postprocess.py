"""A small job that waits for a batch and then finalises its results, failed runs included."""

import shlex
import sys
from collections.abc import Sequence

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.slurm import GRES_VARIABLE, flags, option_of
from llmb_run.config.placement import Options
from llmb_run.contract.errors import Warn
from llmb_run.contract.secrets.masking import is_secret
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store
from llmb_run.schedulers import commands
from llmb_run.schedulers.slurm.client import login_environment
from llmb_run.schedulers.slurm.handle import SlurmHandle
from llmb_run.schedulers.slurm.options import log_pattern


def submit(runs: Sequence[Run], cluster: Cluster, warn: Warn) -> str | None:
    """Queue the job and return its id.

    A failure is only a warning, since `jobs` and `report` finalise any results that still need it.
    """
    clusters = {SlurmHandle.of(run).cluster for run in runs}
    # A job can wait only for jobs on its own cluster.
    if cluster.slurm.omits("dependency") or len(clusters) > 1:
        return None
    job_ids = [str(run.record.job_id) for run in runs]
    log_dir = Store(cluster.config.llmb_install).private / "postprocess"
    log_dir.mkdir(exist_ok=True)
    refresh = shlex.join([sys.executable, "-m", "llmb_run", "jobs", "refresh", *job_ids])
    options: Options = {
        "job-name": "llmb-postprocess",
        "ntasks": "1",
        "time": "15",
        "dependency": f"afterany:{':'.join(job_ids)}",
        "output": log_pattern(log_dir),
        "chdir": str(cluster.path.parent),
    }
    result = commands.run(
        [
            "sbatch",
            "--parsable",
            *SlurmHandle.of(runs[0]).cluster_flags,
            *flags(cluster.slurm.without_omitted(options)),
        ],
        _environment(cluster),
        cwd=cluster.path.parent,
        stdin=f"#!/bin/bash\n{refresh}\n",
    )
    if not result.ok:
        warn(
            f"No post-processing job: {result.error} The next `llmb-run jobs` or `report` "
            "finalises the results."
        )
    return result.out.strip().partition(";")[0] or None


def _environment(cluster: Cluster) -> dict[str, str]:
    """Return the job's variables: the CPU partition's settings, and no secret but SLURM_JWT."""
    env = {}
    for name, value in login_environment().items():
        is_withheld = name.startswith("SBATCH_") or is_secret(name, cluster.config.secrets)
        if name == "SLURM_JWT" or not is_withheld:
            env[name] = value
    left_out = set(cluster.slurm.omitted)
    if GRES_VARIABLE not in cluster.slurm.cpu:
        left_out |= {"mem-per-gpu", "cpus-per-gpu"}
    return env | {
        name: value for name, value in cluster.slurm.cpu.items() if option_of(name) not in left_out
    }
