"""Resuming: sending the rest of a batch, or continuing a run from its checkpoint."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import Cluster
from llmb_run.config.layers import merged_environment
from llmb_run.config.models import Warn
from llmb_run.config.request import JobRequest
from llmb_run.contract.errors import SystemFailure, UserError
from llmb_run.contract.result import RESULT_FILE
from llmb_run.contract.secrets import is_secret
from llmb_run.launch.llmb_config import write_llmb_config
from llmb_run.launch.registry import scheduler_of
from llmb_run.launch.scheduler import SUBMISSION_SETTLES_S, Refused
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import Job
from llmb_run.planning.planner import Planner
from llmb_run.runs.batch import Batch, BatchJob
from llmb_run.runs.run import Run
from llmb_run.runs.state import PENDING, PURGED, SUBMITTING, Status
from llmb_run.runs.store import Store, load_run
from llmb_run.workflows.plan import warn_of_unused_flags
from llmb_run.workflows.submit import Work
from llmb_run.workflows.tracking import refresh


def plan_last_batch(cluster: Cluster, flags: Flags, warn: Warn) -> list[Job]:
    """Plan the newest batch's jobs again, for a `submit --resume` that selects none itself."""
    warn_of_unused_flags(cluster, flags, warn)
    catalog = Catalog(cluster, warn)
    batch = Batch.latest(Store(cluster.config.llmb_install))
    if batch is None:
        raise UserError("Nothing has been submitted from this install, so nothing can be resumed.")
    jobs = []
    for stored in batch.jobs.values():
        # It passed the checks once, with whatever force it needed.
        forced = Flags(force=True, slurm_extras=stored["slurm_extras"] | flags.slurm_extras)
        jobs += Planner(cluster, catalog, forced, warn).plan([_request(stored, cluster, flags)])
    return sorted(jobs, key=lambda job: -job.scale)


def remaining_work(jobs: Sequence[Job], cluster: Cluster, warn: Warn) -> Work:
    """Find the newest batch of these jobs, and those of them that are missing or have failed."""
    identities = [job.identity() for job in jobs]
    batch = Batch.latest(Store(cluster.config.llmb_install), set(identities))
    if batch is None:
        return Work.new(jobs)
    runs = [
        (identity, run)
        for identity in dict.fromkeys(identities)
        for folder in batch.run_dirs(identity)
        if isinstance(run := load_run(folder), Run)
    ]
    _settle([run for _, run in runs], cluster, warn)
    kept = [(identity, run) for identity, run in runs if not run.failed]
    available = Counter(identity for identity, _ in kept)
    missing = []
    for identity, job in zip(identities, jobs, strict=True):
        if available[identity]:
            available[identity] -= 1
        else:
            missing.append(job)
    return Work(planned=jobs, to_send=missing, batch=batch, kept=[run for _, run in kept])


def resume_run(run: Run, cluster: Cluster, env: Mapping[str, str], warn: Warn) -> None:
    """Submit a run's script again. The ranks continue from its last checkpoint."""
    _check_resumable(run)
    before = run.record
    scheduler = scheduler_of(run, cluster, warn)
    secrets = _secret_values(before.secrets, cluster, before.workload, env)
    if not before.params.get("checkpoint_interval"):
        warn(f"Job {before.job_id} has no checkpoint_interval, so it starts again from step 1.")
    claim = run.dir / f".resumed-{before.job_id}"
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        if time.time() - claim.stat().st_mtime < SUBMISSION_SETTLES_S:
            raise UserError(f"Job {before.job_id} is being resumed by another command.") from None
    run.save(
        job_id=None,
        earlier_job_ids=[*before.earlier_job_ids, str(before.job_id)],
        submitted_at=time.time(),
    )
    (run.dir / RESULT_FILE).unlink(missing_ok=True)
    try:
        scheduler.submit(run, secrets)
    except Refused:
        run.record = before
        run.save()
        claim.unlink()
        refresh([run], cluster, warn, again=True)
        raise
    run.status = Status(PENDING, run.record.job_id)
    run.result = None
    write_llmb_config(run)


def _check_resumable(run: Run) -> None:
    job = f"Job {run.record.job_id}"
    if not run.native:
        raise UserError(f"{job} is an outside recipe's, and cannot be resumed. Submit it again.")
    if not run.status.ended:
        raise UserError(f"{job} is {run.status.state}. Only one that has ended can be resumed.")
    if not run.failed:
        raise UserError(f"{job} is complete. There is nothing to resume.")


def _request(stored: BatchJob, cluster: Cluster, flags: Flags) -> JobRequest:
    def secrets_among(names: Iterable[str]) -> dict[str, str]:
        secret_names = [name for name in names if is_secret(name, cluster.config.secrets)]
        return _secret_values(secret_names, cluster, stored["workload"], flags.env)

    env = stored["env"] | secrets_among(stored["env"])
    overrides = {**stored["overrides"], **secrets_among(stored["overrides"])}
    return JobRequest(
        target=f"{stored['workload']}_{stored['model_size']}",
        dtypes=[stored["dtype"]],
        scales=[stored["scale"]],
        repeats=stored["count"],
        profile=stored["profile"],
        proxy=stored["proxy"],
        env=env,
        params={name: [value] for name, value in overrides.items()},
    )


def _secret_values(
    names: Sequence[str], cluster: Cluster, workload: str, given: Mapping[str, str]
) -> dict[str, str]:
    """Records keep only the names of secrets, so their values are read afresh."""
    known = merged_environment(cluster, workload, given, base=os.environ)
    if missing := [name for name in names if name not in known]:
        raise UserError(
            f"The job needs the secret {', '.join(missing)}. Export it, or give it with --env."
        )
    return {name: known[name] for name in names}


def _settle(runs: Sequence[Run], cluster: Cluster, warn: Warn) -> None:
    """Wait until it is known which submissions arrived. Guessing would lose or double a job."""
    deadline = time.monotonic() + 2 * SUBMISSION_SETTLES_S
    refresh(runs, cluster, warn)
    while doubtful := [run for run in runs if run.status.state == SUBMITTING]:
        if time.monotonic() > deadline:
            raise SystemFailure(
                f"The scheduler has not said whether it took {doubtful[0].label}. Try again later."
            )
        time.sleep(1)
        refresh(doubtful, cluster, warn)
    for run in runs:
        if run.status.state == PURGED and run.status.reason:
            warn(f"{run.label} counts as failed: {run.status.reason}.")
