"""Merging the settings that the cluster, a workload and a job may each give. Later layers win."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.resources import RESOURCE_NAMES, Resources
from llmb_run.contract.secrets.masking import holds_secret, secret_values

# Passes an image's address to the job if it contains a password, which must stay out of the script.
IMAGE_VARIABLE = "LLMB_CONTAINER_IMAGE"


def merged_environment(
    cluster: Cluster, workload: str, job_env: Mapping[str, str], base: Mapping[str, str]
) -> dict[str, str]:
    """Merge `base`, the config's variables, the workload's in the config, and the job's.

    `base` holds what the config may override, such as a recipe's defaults or the user's shell.
    """
    container = cluster.container(workload)
    if container and holds_secret("image", container.image):
        base = {**base, IMAGE_VARIABLE: container.image}
    return {
        **base,
        **cluster.config.environment,
        **cluster.workload(workload).environment,
        **job_env,
    }


def login_secrets(cluster: Cluster) -> dict[str, str]:
    """Return the variables listed under `secrets` that are set in the user's shell."""
    return {name: os.environ[name] for name in cluster.config.secrets if name in os.environ}


def known_secrets(cluster: Cluster, names: Collection[str] = ()) -> set[str]:
    """Return the secret values in the user's shell and the config, including overridden ones.

    `names` are treated as secret, in addition to those that the config lists.
    """
    config = cluster.config
    layers = [os.environ, config.environment]
    containers = [config.container]
    for key in config.workloads.config:
        layers.append(cluster.workload(key).environment)
        containers.append(cluster.workload(key).container)
    layers += [{"image": container.image} for container in containers if container]
    listed = {*names, *config.secrets}
    return {value for layer in layers for value in secret_values(layer, listed)}


def job_secrets(
    known: set[str], listed: Collection[str], *given: Mapping[str, Any]
) -> frozenset[str]:
    """Return the `known` secret values plus those in one job's variables and parameters."""
    return frozenset(known.union(*(secret_values(layer, listed) for layer in given)))


def merged_resources(
    cluster: Cluster,
    workload: str,
    overrides: Mapping[str, Any],
    defaults: Sequence[Resources] = (),
) -> Resources:
    """Merge `defaults`, the config's resources, the workload's in the config, and the job's.

    `overrides` are the job's validated parameters. A resource that no layer sets is None.
    """
    merged: dict[str, Any] = {}
    for layer in defaults:
        merged |= layer.given()
    merged |= cluster.resources
    merged |= cluster.workload(workload).resources.given()
    merged |= {name: value for name, value in overrides.items() if name in RESOURCE_NAMES}
    return Resources.model_construct(**merged)
