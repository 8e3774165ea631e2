"""Turning a request into jobs that have passed every check. Nothing is submitted."""

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.catalog import Catalog
from llmb_run.contract.errors import Warn
from llmb_run.planning.allocation import in_turn
from llmb_run.planning.flags import Flags, hint_at_sweeps, warn_of_unused_flags
from llmb_run.planning.job import Job
from llmb_run.planning.planner import Planner
from llmb_run.planning.selection import Selection, select


def plan(cluster: Cluster, selection: Selection, flags: Flags, warn: Warn) -> list[Job]:
    """Return the jobs that a selection asks for, largest first."""
    return in_turn(cluster, selected_jobs(cluster, selection, flags, warn), warn)


def selected_jobs(cluster: Cluster, selection: Selection, flags: Flags, warn: Warn) -> list[Job]:
    """Return the jobs as `plan` does, without arranging for them to run as one batch."""
    flags = flags.with_exports_as_env()
    warn_of_unused_flags(cluster, flags, warn)
    hint_at_sweeps(flags, warn)
    if selection.baseline:
        from llmb_run.gate.rerun import plan_baseline  # it would slow a dry run

        return plan_baseline(cluster, selection.baseline, selection, flags, warn)
    catalog = Catalog(cluster, warn)
    requests, problems = select(selection, flags, catalog, warn)
    return Planner(cluster, catalog, flags, warn).plan(requests, problems)


def jobs_to_estimate(cluster: Cluster, selection: Selection, flags: Flags, warn: Warn) -> list[Job]:
    """Return the jobs to estimate. An estimate has saves even if its job has no interval."""
    from llmb_run.contract.params.training import NO_SAVES_IN_BACKGROUND

    def warn_if_relevant(text: str) -> None:
        if NO_SAVES_IN_BACKGROUND not in text:
            warn(text)

    return selected_jobs(cluster, selection, flags, warn_if_relevant)


def remember_source(cluster: Cluster, selection: Selection, warn: Warn) -> None:
    """Record the job file or baseline being submitted, so that `prune` keeps what it refers to."""
    if selection.file or selection.baseline:
        # Imported here, since they would slow a dry run.
        from llmb_run.runs.store import Store
        from llmb_run.storage.prune.referrers import remember

        store = Store(cluster.config.llmb_install)
        remember(store, "job file", selection.file, warn)
        remember(store, "baseline", selection.baseline, warn)


def plan_exemplar(cluster: Cluster, repeats: int | None, warn: Warn) -> list[Job]:
    """Return the jobs of the certification suite."""
    from llmb_run.planning.exemplar import exemplar_entries  # its models would slow a dry run

    catalog = Catalog(cluster, warn)
    jobs = Planner(cluster, catalog, Flags(), warn).plan(exemplar_entries(catalog, repeats, warn))
    return in_turn(cluster, jobs, warn)
