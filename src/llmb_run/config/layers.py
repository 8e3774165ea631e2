"""Merging the settings that the cluster, a workload and a job may each give. Later layers win."""

from collections.abc import Mapping, Sequence
from typing import Any

from llmb_run.config.cluster import Cluster
from llmb_run.config.resources import RESOURCE_NAMES, Resources


def merged_environment(
    cluster: Cluster, workload: str, job_env: Mapping[str, str], base: Mapping[str, str]
) -> dict[str, str]:
    """Merge `base`, the config's variables, the workload's in the config, and the job's.

    `base` holds what the config may override, such as a recipe's defaults or the user's shell.
    """
    return {
        **base,
        **cluster.config.environment,
        **cluster.workload(workload).environment,
        **job_env,
    }


def merged_resources(
    cluster: Cluster,
    workload: str,
    overrides: Mapping[str, Any],
    defaults: Sequence[Resources] = (),
) -> Resources:
    """Merge `defaults`, the config's resources, the workload's in the config, and the job's.

    `overrides` are the job's validated parameters. What no layer sets is None.
    """
    merged: dict[str, Any] = {}
    for layer in defaults:
        merged |= layer.given()
    merged |= cluster.resources
    merged |= cluster.workload(workload).resources.given()
    merged |= {name: value for name, value in overrides.items() if name in RESOURCE_NAMES}
    return Resources.model_construct(**merged)
