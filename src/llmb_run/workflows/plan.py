"""Turning a request into jobs that have passed every check. Nothing is written or submitted."""

from dataclasses import dataclass

from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import Job, NativeJob
from llmb_run.planning.planner import Planner
from llmb_run.planning.selection import Selection, select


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

    @classmethod
    def of(cls, job: Job) -> "PlannedJob":
        native = job if isinstance(job, NativeJob) else None
        return cls(
            workload=job.recipe.key,
            model_size=job.model_size,
            dtype=job.dtype,
            scale=job.scale,
            profile=job.profile,
            params=dict(job.params),
            nodes=job.nodes,
            estimated_memory_gb=native.memory_gb if native else None,
            time_limit_s=native.allocation.time_limit_s if native else None,
        )


def plan(cluster: Cluster, selection: Selection, flags: Flags, warn: Warn) -> list[Job]:
    """The jobs that a selection asks for, the largest first."""
    flags = flags.with_exports_as_env()
    warn_of_unused_flags(cluster, flags, warn)
    if selection.baseline:
        from llmb_run.workflows.plan_baseline import plan_baseline  # it would slow a dry run

        return plan_baseline(cluster, selection.baseline, selection, flags, warn)
    catalog = Catalog(cluster, warn)
    requests, problems = select(selection, flags, catalog, warn)
    return Planner(cluster, catalog, flags, warn).plan(requests, problems)


def plan_exemplar(cluster: Cluster, repeats: int | None, warn: Warn) -> list[Job]:
    """The jobs of the certification suite."""
    from llmb_run.planning.exemplar import exemplar_entries  # its models would slow a dry run

    catalog = Catalog(cluster, warn)
    return Planner(cluster, catalog, Flags(), warn).plan(exemplar_entries(catalog, repeats, warn))


def warn_of_unused_flags(cluster: Cluster, flags: Flags, warn: Warn) -> None:
    """Say so if the scheduler has no use for the Slurm flags that were given."""
    # The variables of `export` reach a job on any scheduler.
    if flags.slurm_extras.keys() - {"export"} and not cluster.config.traits.takes_sbatch_options:
        warn(f"Slurm flags have no effect with scheduler {cluster.config.scheduler}.")
