"""Running Slurm's clients, and classifying their errors. No other module reads the errors' text."""

import os
import re
from enum import Enum

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.placement import Options
from llmb_run.schedulers import commands
from llmb_run.schedulers.commands import NOT_FOUND, CommandResult

# Inherited from an allocation, these would bind the new job to the old one's cores and nodes.
_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_")
_GPU_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES")
# These tell a client where Slurm is, so they stay.
_CLIENT_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# A user's defaults for these clients would filter or reformat their output.
_QUERY_PREFIXES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_")


def login_environment() -> dict[str, str]:
    """Return the caller's environment as it would be on a login node, outside any job."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name in _CLIENT_SETTINGS or not name.startswith(_JOB_PREFIXES)
    }
    if "SLURM_JOB_ID" in os.environ:
        for name in _GPU_VISIBILITY:
            env.pop(name, None)
    return env


def ask_slurm(*command: str) -> commands.CommandResult:
    """Run a client with its default output, and with times in seconds since the epoch."""
    env = {
        name: value
        for name, value in login_environment().items()
        if not name.startswith(_QUERY_PREFIXES)
    }
    return commands.run(command, env | {"SLURM_TIME_FORMAT": "%s"})


def cluster_flags(cluster: Cluster, options: Options | None = None) -> list[list[str]]:
    """Return a client's flags for each cluster that a job with these options may go to."""
    variables = {**os.environ, **cluster.slurm.gpu, **cluster.config.environment}
    choice = (options or {}).get("clusters") or variables.get("SBATCH_CLUSTERS")
    return [[f"--clusters={name}"] for name in cluster_names(choice or "")] or [[]]


def cluster_names(choice: str) -> list[str]:
    """Return the clusters that a value of sbatch's --clusters names."""
    if choice == "all":
        return ask_slurm("sacctmgr", "-nP", "show", "clusters", "format=cluster").out.split()
    return [name for name in choice.split(",") if name]


class SlurmFailure(Enum):
    """Why a Slurm command failed. Each value is a pattern for the error; the first match wins."""

    # There was no answer, but the request may have arrived.
    UNANSWERED = (
        r"timed out|Zero Bytes|Unexpected (message|missing socket)|(send|receive|shutdown) failure"
        r"|Connection (reset|abort)|Broken pipe|Transport endpoint|Interrupted system call"
        r"|Insane message|Header lengths|No route to host|Network (is|dropped)"
    )
    SUBMIT_LIMIT = r"MaxSubmit|GrpSubmit"
    # The request did not arrive, and a retry may succeed.
    TRANSIENT = (
        r"Unable to contact|connection (failure|refused)|temporarily un|try again|standby mode"
    )
    BAD_GPU_REQUEST = r"\bgres\b"
    UNKNOWN_JOB = r"Invalid job id"
    JOB_ALREADY_ENDED = r"already complet"
    OTHER = ""
    # `classify` recognises these two before it tries the patterns.
    NOT_INSTALLED = "not installed"
    NO_ACCOUNTING = "storage is disabled"


def classify(result: CommandResult) -> SlurmFailure:
    """Classify a result that failed, or that succeeded without the expected output."""
    # After a signal or garbled output, we cannot tell whether the request was carried out.
    if result.code <= 0:
        return SlurmFailure.UNANSWERED
    if result.code == NOT_FOUND:
        return SlurmFailure.NOT_INSTALLED
    if SlurmFailure.NO_ACCOUNTING.value in result.error + result.out:
        return SlurmFailure.NO_ACCOUNTING
    return next(kind for kind in SlurmFailure if re.search(kind.value, result.error, re.IGNORECASE))
