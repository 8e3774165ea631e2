"""llmb-config_<JOBID>.yaml: a job's settings in the layout that analysis scripts expect."""

import os
from datetime import datetime
from functools import cache
from pathlib import Path

import yaml

from llmb_run import __version__
from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.files import Json, write_atomically
from llmb_run.contract.params.base import SYNTHETIC
from llmb_run.contract.secrets.masking import masked_value
from llmb_run.planning.job import Job, NativeJob
from llmb_run.runs.run import Run
from llmb_run.schedulers.commands import login_name
from llmb_run.yamlfile import read_yaml

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@cache
def release_version(repo: Path | None) -> str | None:
    """Return the version of a tree of recipes, from its release.yaml."""
    if repo is None or not (repo / "release.yaml").exists():
        return None
    return read_yaml(repo / "release.yaml").get("llmb_version")


def describe(cluster: Cluster, job: Job, cluster_name: str | None) -> Json:
    """Return the file's content, except for what is known only after submission."""
    config = cluster.config
    slurm = cluster.slurm
    general = job.recipe.metadata.general
    version: str | None
    if isinstance(job, NativeJob):
        container = job.container
        images = [container.image] if container else []
        version = __version__
        is_synthetic = job.params.get("dataset", SYNTHETIC) == SYNTHETIC
    else:
        images = job.recipe.images(config.gpu_type)
        version = release_version(config.llmb_repo) or general.gsw_version
        is_synthetic = True
    images = masked_value("image", images)
    tag = images[0].rpartition("/")[2].partition(":")[2] if images else None
    gpus_per_node = node_size.for_llmb_config(cluster)
    described = job.describe()
    return {
        "job_info": {"user": _responsible_user()},
        "workload_info": {
            "framework": general.framework or "unknown",
            "gsw_version": version or "unknown",
            "fw_version": tag or "unknown",
            "workload_type": general.workload_type,
            "synthetic_dataset": is_synthetic,
        },
        "model_info": {
            "model_name": general.model or general.workload,
            "model_size": job.model_size,
            "dtype": job.dtype,
            "scale": job.scale,
            "gpu_type": config.gpu_type,
        },
        "cluster_info": {
            "cluster_name": cluster_name,
            "gpus_per_node": str(gpus_per_node) if gpus_per_node else None,
            "llmb_install": str(config.llmb_install),
            "llmb_repo": str(config.llmb_repo) if config.llmb_repo else None,
            "slurm_account": slurm.gpu.get("SBATCH_ACCOUNT"),
            "slurm_gpu_partition": slurm.gpu.get("SBATCH_PARTITION"),
            "slurm_cpu_partition": slurm.cpu.get("SBATCH_PARTITION"),
        },
        "container_info": {"images": images},
        "job_config": {
            "profile_enabled": job.profile,
            "proxy": job.proxy,
            "strong_scaling": os.environ.get("STRONG_SCALING", "").lower() == "true",
            "env_overrides": described["env"],
            "model_overrides": described["overrides"],
        },
    }


def _responsible_user() -> str:
    """Return the person who started the CI job or ran sudo, or else the login name."""
    for variable in ("GITLAB_USER_LOGIN", "GITHUB_ACTOR", "SUDO_USER"):
        if name := os.environ.get(variable):
            return name
    return login_name()


def write_llmb_config(run: Run) -> None:
    """Write the file for the run's current job, next to its logs."""
    record = run.record
    settings = dict(record.settings)
    job_info = {
        "job_id": record.job_id,
        "user": settings.pop("job_info", {}).get("user", record.user),
        "launcher_type": record.launcher_type,
        "launch_time": datetime.fromtimestamp(record.submitted_at).isoformat(timespec="seconds"),
        "experiment_id": None,
        "scheduler": record.scheduler,
    }
    text = yaml.dump(
        {"job_info": job_info, **settings},
        Dumper=_DUMPER,
        sort_keys=False,
        allow_unicode=True,
    )
    run.output_dir.mkdir(parents=True, exist_ok=True)
    write_atomically(run.output_dir / f"llmb-config_{record.job_id}.yaml", text)
