"""A job that has passed every check. Rendering needs nothing but this and the cluster."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmb_run.config.recipe import Recipe
from llmb_run.config.slurm import Options
from llmb_run.contract.files import Json
from llmb_run.contract.secrets import masked
from llmb_run.contract.spec import JobSpec


@dataclass(frozen=True)
class Allocation:
    time_limit_s: int
    # None with `exclusive`: all that the nodes have.
    cpus_per_node: int | None
    memory: str
    exclusive: bool
    max_requeues: int
    stop_grace_s: int


@dataclass(frozen=True)
class Native:
    """What only a job on our own training core has."""

    spec: JobSpec
    allocation: Allocation
    environment: Mapping[str, str]  # every layer, merged
    # Estimated, on one device.
    memory_gb: float | None

    @property
    def uses_mpi(self) -> bool:
        return bool(self.spec.params["backend"] == "mpi")


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    model_size: str
    dtype: str
    scale: int
    profile: bool
    proxy: bool
    # What this job alone was given, by a job file or by flags.
    env: Mapping[str, str]
    overrides: Mapping[str, Any]
    slurm_extras: Options
    secrets: tuple[str, ...]
    # None for an outside recipe on a device whose node size is unknown.
    nodes: int | None
    ranks_per_node: int | None
    native: Native | None

    @property
    def name(self) -> str:
        return f"{self.recipe.key}_{self.model_size}_{self.dtype}"

    @property
    def params(self) -> Json:
        return self.native.spec.params if self.native else masked(self.overrides, self.secrets)

    def describe(self) -> Json:
        """Enough to plan the same job again, but for the values of secrets."""
        return {
            "workload": self.recipe.key,
            "model_size": self.model_size,
            "dtype": self.dtype,
            "scale": self.scale,
            "profile": self.profile,
            "proxy": self.proxy,
            "env": masked(self.env, self.secrets),
            "overrides": masked(self.overrides, self.secrets),
            "slurm_extras": self.slurm_extras,
        }

    def identity(self) -> str:
        # Moving a job off a bad node does not make it another job.
        described = self.describe() | {"slurm_extras": None}
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]
