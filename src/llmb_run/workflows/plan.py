"""Turning a request into jobs that have passed every check. Nothing is written or submitted."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.dataset.folders import FileChoice
from llmb_run.planning.flags import Flags, looks_like_sweep
from llmb_run.planning.job import Job, NativeJob
from llmb_run.planning.node_sharing import in_turn
from llmb_run.planning.planner import Planner
from llmb_run.planning.selection import Selection, select

if TYPE_CHECKING:
    from llmb_run.contract.layout_search import Option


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


def plan(cluster: Cluster, selection: Selection, flags: Flags, warn: Warn) -> list[Job]:
    """The jobs that a selection asks for, the largest first."""
    flags = flags.with_exports_as_env()
    warn_of_unused_flags(cluster, flags, warn)
    hint_at_sweeps(flags, warn)
    if selection.baseline:
        from llmb_run.workflows.plan_baseline import plan_baseline  # it would slow a dry run

        jobs = plan_baseline(cluster, selection.baseline, selection, flags, warn)
    else:
        catalog = Catalog(cluster, warn)
        requests, problems = select(selection, flags, catalog, warn)
        jobs = Planner(cluster, catalog, flags, warn).plan(requests, problems)
    return in_turn(cluster, jobs, warn)


def remember_source(cluster: Cluster, selection: Selection, warn: Warn) -> None:
    """Tell `prune` of the job file or the baseline whose jobs are about to be submitted."""
    if selection.file or selection.baseline:
        # Here, since they would slow a dry run.
        from llmb_run.runs.store import Store
        from llmb_run.workflows.referrers import remember

        store = Store(cluster.config.llmb_install)
        remember(store, "job file", selection.file, warn)
        remember(store, "baseline", selection.baseline, warn)


def plan_exemplar(cluster: Cluster, repeats: int | None, warn: Warn) -> list[Job]:
    """The jobs of the certification suite."""
    from llmb_run.planning.exemplar import exemplar_entries  # its models would slow a dry run

    catalog = Catalog(cluster, warn)
    jobs = Planner(cluster, catalog, Flags(), warn).plan(exemplar_entries(catalog, repeats, warn))
    return in_turn(cluster, jobs, warn)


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
    # The variables of `export` reach a job on any scheduler.
    if flags.slurm_extras.keys() - {"export"} and not cluster.config.traits.takes_sbatch_options:
        warn(f"Slurm flags have no effect with scheduler {cluster.config.scheduler}.")
