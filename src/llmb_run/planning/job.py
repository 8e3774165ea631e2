"""Jobs that have passed every check. Rendering needs nothing but a job and the cluster."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llmb_run.config.cluster.model import Container
from llmb_run.config.placement import Placement
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.files import Json
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.secrets.masking import masked, unmistakable

# Slow to import, and outside recipes need neither.
if TYPE_CHECKING:
    from llmb_run.contract.dataset.folders import FileChoice
    from llmb_run.contract.estimate.layout_search import Option
    from llmb_run.contract.estimate.step_memory import Memory

# The sbatch options that choose what kind of nodes a job gets, and how much of each.
PLACEMENT_OPTIONS = frozenset(
    {"partition", "constraint", "segment", "switches", "distribution", "hint", "threads-per-core"}
    | {"cpus-per-task", "cpus-per-gpu", "mem", "mem-per-cpu", "mem-per-gpu", "gres", "exclusive"}
    | {"cpu-freq", "gpu-freq", "gpu-bind", "mem-bind", "network"}
)


@dataclass(frozen=True)
class Allocation:
    """The resources that a native job requests for each of its nodes."""

    time_limit_s: int
    # None: all the cores that the node has.
    cpus_per_node: int | None
    memory: str
    exclusive: bool
    max_requeues: int
    stop_grace_s: int


@dataclass(frozen=True)
class Job:
    """One run of a workload. Planning completes it into a `NativeJob` or an `OutsideJob`."""

    recipe: Recipe
    model_size: str
    dtype: str
    scale: int
    profile: bool
    proxy: bool
    # The settings given to this job, by a job file or by flags.
    env: Mapping[str, str]
    overrides: Mapping[str, Any]
    placement: Placement
    # The names that the config lists as secret.
    secrets: tuple[str, ...]
    # None only for an outside recipe, on a device whose node size is unknown.
    nodes: int | None
    ranks_per_node: int | None
    # The part of `placement` that a baseline set for this job only.
    baseline_placement: Placement = field(default_factory=Placement, kw_only=True)
    # The values of all secrets that the job gets, from any source.
    known_secrets: frozenset[str] = field(default=frozenset(), kw_only=True, repr=False)

    @property
    def name(self) -> str:
        return f"{self.recipe.key}_{self.model_size}_{self.dtype}"

    @property
    def label(self) -> str:
        """The job as messages name it."""
        return f"{self.recipe.key}_{self.model_size} {self.dtype} at scale {self.scale}"

    @property
    def params(self) -> Json:
        """The parameters as they are shown and recorded."""
        return self.masked(self.overrides)

    @property
    def resources(self) -> Json:
        """The requested resources that can affect the job's speed."""
        options = self.placement.as_options()
        placement = {name: value for name, value in options.items() if name in PLACEMENT_OPTIONS}
        return {"nodes": self.nodes, **placement}

    def masked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of variables or parameters with the job's secrets masked."""
        return masked(values, self.secrets, unmistakable(self.known_secrets))

    def describe(self) -> Json:
        """Return enough to plan the same job again, except for the values of secrets."""
        return {
            "workload": self.recipe.key,
            "model_size": self.model_size,
            "dtype": self.dtype,
            "scale": self.scale,
            "profile": self.profile,
            "proxy": self.proxy,
            "env": self.masked(self.env),
            "overrides": self.masked(self.overrides),
            "slurm_extras": self.placement.as_options(),
        }

    def identity(self) -> str:
        """Return the hash by which a stored batch recognises this job and its repeats."""
        # Moving a job off a bad node does not make it a different job. But two configurations of a
        # baseline may differ only in their partition.
        described = self.describe() | {"slurm_extras": self.baseline_placement.as_options() or None}
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class NativeJob(Job):
    """A job of a native workload, for which llmb-run writes the script."""

    nodes: int
    ranks_per_node: int
    spec: JobSpec
    allocation: Allocation
    # Every layer of variables, merged.
    environment: Mapping[str, str]
    # None if it runs on the host.
    container: Container | None = field(default=None, kw_only=True)
    # The memory estimate for one device. None if the model is unknown.
    memory: "Memory | None"
    # With layout=auto, the layout that was chosen and then the runners-up.
    layouts: Sequence["Option"] = ()
    # If the data set is a local folder, the files that are read and those that are left out.
    data_files: "FileChoice | None" = None
    # Whether its script stops it at the time limit, even if Slurm does not.
    ends_itself: bool = False

    @property
    def params(self) -> Json:
        return self.spec.params

    @property
    def resources(self) -> Json:
        return {
            "cpus_per_node": self.allocation.cpus_per_node,
            "memory": self.allocation.memory,
            "exclusive": self.allocation.exclusive,
        } | super().resources

    @property
    def secret_names(self) -> list[str]:
        """The variables that hold a secret, or would if the job had them."""
        return sorted({*self.secrets, *self.spec.secrets})

    @property
    def is_check(self) -> bool:
        """Whether each node runs one independent process, instead of ranks in a process group."""
        return not self.recipe.schema.kind.process_group

    @property
    def is_serving(self) -> bool:
        from llmb_run.contract.kinds.serving import ServingKind  # outside recipes need no kind

        return isinstance(self.recipe.schema.kind, ServingKind)

    @property
    def uses_mpi(self) -> bool:
        return not self.is_check and self.spec.params["backend"] == "mpi"


class OutsideJob(Job):
    """A job of an outside recipe, which has its own script and training stack."""


def native_jobs(jobs: Iterable[Job]) -> list[NativeJob]:
    """Return the jobs of native workloads."""
    return [job for job in jobs if isinstance(job, NativeJob)]


def outside_jobs(jobs: Iterable[Job]) -> list[OutsideJob]:
    """Return the jobs of outside recipes."""
    return [job for job in jobs if isinstance(job, OutsideJob)]
