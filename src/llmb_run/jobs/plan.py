"""What users see of a planned job, and warnings about flags that may not do what they expect."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.dataset.folders import FileChoice
from llmb_run.contract.errors import Warn
from llmb_run.planning.flags import Flags, looks_like_sweep
from llmb_run.planning.job import Job, NativeJob

if TYPE_CHECKING:
    from llmb_run.contract.estimate.layout_search import Option


@dataclass(frozen=True)
class LayoutChoice:
    """One of the layouts that layout=auto ranked."""

    # Such as `dp_shard=8 tp=8 pp=8 interleaved`.
    layout: str
    # What --set needs to run it.
    params: dict[str, object]
    estimated_memory_gb: float | None
    # Its step time by the model, over that of the chosen layout.
    relative_step_time: float
    # The shares of that time which go to `compute`, `traffic`, `bubble` and `host`.
    shares: dict[str, float]


@dataclass(frozen=True)
class PlannedJob:
    """What users see of a job before it is submitted."""

    workload: str
    model_size: str
    dtype: str
    scale: int
    profile: bool
    params: dict[str, object]
    # None where they are unknown, as for an outside recipe.
    nodes: int | None
    estimated_memory_gb: float | None
    time_limit_s: int | None
    # The parts of `estimated_memory_gb`: weights, optimizer, gradients and so on.
    memory_by_kind_gb: dict[str, float] | None = None
    # With layout=auto, the layout that was chosen and then the runners-up.
    layouts: list[LayoutChoice] = field(default_factory=list)
    # The variables that this job alone was given, with secrets masked.
    env: dict[str, str] = field(default_factory=dict)
    # Of a fine-tune whose data set is a folder here, what is read and what is left out.
    data_files: FileChoice | None = None

    @classmethod
    def of(cls, job: Job) -> "PlannedJob":
        native = job if isinstance(job, NativeJob) else None
        memory = native.memory if native else None
        return cls(
            workload=job.recipe.key,
            model_size=job.model_size,
            dtype=job.dtype,
            scale=job.scale,
            profile=job.profile,
            params=dict(job.params),
            nodes=job.nodes,
            estimated_memory_gb=memory.total if memory else None,
            time_limit_s=native.allocation.time_limit_s if native else None,
            memory_by_kind_gb=dict(vars(memory)) if memory else None,
            layouts=[_choice(option, native.layouts[0]) for option in native.layouts]
            if native
            else [],
            data_files=native.data_files if native else None,
            env=job.masked(job.env),
        )


def _choice(option: "Option", chosen: "Option") -> LayoutChoice:
    time = option.time
    return LayoutChoice(
        layout=option.layout.describe(),
        params=option.settings,
        estimated_memory_gb=option.memory_gb,
        relative_step_time=round(time.total / chosen.time.total, 3),
        shares={name: round(seconds / time.total, 3) for name, seconds in vars(time).items()},
    )


def hint_at_sweeps(flags: Flags, warn: Warn) -> None:
    """Say that a list in --env, unlike one in --set, is no sweep."""
    for name, value in flags.env.items():
        if looks_like_sweep(value):
            warn(
                f"--env {name} is a list, which the job gets as it is. For a job with each value, "
                f"use --sweep-env {name}=a,b."
            )


def warn_of_unused_flags(cluster: Cluster, flags: Flags, warn: Warn) -> None:
    """Say so if the scheduler has no use for the Slurm flags that were given."""
    if ignored := cluster.config.traits.ignored_options(flags.placement):
        warn(
            f"Slurm flags have no effect with scheduler {cluster.config.scheduler}. "
            f"Ignored: {', '.join(ignored)}."
        )
