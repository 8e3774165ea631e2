"""A small job that waits for a batch and then finalises its results, failed runs included."""

import os
import shlex
import sys
from collections.abc import Sequence

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.secrets import is_secret
from llmb_run.launch import commands
from llmb_run.launch.quoting import log_pattern
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store


def submit_postprocessing(runs: Sequence[Run], cluster: Cluster, warn: Warn) -> str | None:
    """`jobs` and `report` do the same work when they find it undone, so failure is a warning."""
    skipped = os.environ.get("LLMB_SKIP_PP", "").lower() in ("1", "true", "yes")
    if skipped or not runs or cluster.config.scheduler != "slurm":
        return None
    ids = [str(run.record.job_id) for run in runs]
    logs = Store(cluster.config.llmb_install).private / "postprocess"
    logs.mkdir(exist_ok=True)
    env = {
        name: value
        for name, value in commands.outside_any_job().items()
        if name == "SLURM_JWT"
        or not (name.startswith("SBATCH_") or is_secret(name, cluster.config.secrets))
    }
    refresh = shlex.join([sys.executable, "-m", "llmb_run", "jobs", "refresh", *ids])
    answer = commands.run(
        [
            *("sbatch", "--parsable", "--job-name=llmb-postprocess", "--ntasks=1", "--time=15"),
            f"--dependency=afterany:{':'.join(ids)}",
            f"--output={log_pattern(logs)}",
            f"--chdir={cluster.path.parent}",
        ],
        env | dict(cluster.slurm.cpu),
        stdin=f"#!/bin/bash\n{refresh}\n",
    )
    if not answer.ok:
        warn(
            f"No post-processing job: {answer.error} Results are finalised when you next look at "
            "them."
        )
    return answer.out.strip().partition(";")[0] or None
