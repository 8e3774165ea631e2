"""How many GPUs a node has.

There are four sources. Their precedence differs for outside recipes and for llmb-config files,
which must match NVIDIA's launcher because the recipes and analysis scripts were written for it.

    native jobs        gpus_per_node, $GPUS_PER_NODE, slurm.gpu_gres, the hardware table
    outside recipes    $GPUS_PER_NODE, gpus_per_node, the hardware table
    llmb-config files  slurm.gpu_gres, gpus_per_node
"""

import os

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import ProblemWithFix, UserError
from llmb_run.contract.hardware import CPU


class UnknownNodeSize(UserError):
    """No source says how many GPUs a node has, so no native job can be planned."""


def for_native_jobs(cluster: Cluster) -> int | None:
    """Return the maximum number of ranks on a node, or None if there is no limit."""
    config = cluster.config
    if config.traits.single_machine and config.gpu_type == CPU:
        return None
    if config.traits.single_machine or config.gpu_type == CPU:
        return config.gpus_per_node
    size = set_by_user(cluster) or config.hardware.per_node
    if size is None:
        raise UnknownNodeSize(
            ProblemWithFix(
                f"{config.gpu_type} nodes vary in size", f"Set gpus_per_node in {cluster.path}."
            )
        )
    return size


def set_by_user(cluster: Cluster) -> int | None:
    """Return the size for native jobs, without the hardware table to fall back on."""
    return cluster.config.gpus_per_node or _from_environment() or cluster.slurm.gres[1]


def for_outside_recipes(cluster: Cluster) -> int | None:
    """Return the size, or None if it is unknown. A self-submitting recipe does not need it."""
    return _from_environment() or cluster.config.gpus_per_node or cluster.config.hardware.per_node


def for_llmb_config(cluster: Cluster) -> int | None:
    """Return the size that llmb-config_<JOBID>.yaml records."""
    return cluster.slurm.gres[1] or cluster.config.gpus_per_node


def _from_environment() -> int | None:
    text = os.environ.get("GPUS_PER_NODE")
    if not text:
        return None
    if not text.isdecimal() or int(text) == 0:
        raise UserError(
            ProblemWithFix(f"GPUS_PER_NODE is '{text}'", "Set it to a whole number, or unset it.")
        )
    return int(text)
