"""Picking up what was left: the rest of a batch, or the rest of a run."""

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import Cluster
from llmb_run.config.layers import merged_environment
from llmb_run.config.models import Warn
from llmb_run.config.request import JobRequest
from llmb_run.contract.errors import SystemFailure, UserError
from llmb_run.contract.secrets import is_secret
from llmb_run.contract.summary import RESULT_FILE
from llmb_run.launch.llmb_config import write_llmb_config
from llmb_run.launch.registry import scheduler_of
from llmb_run.launch.scheduler import SUBMISSION_SETTLES_S, Refused
from llmb_run.launch.tracking import refresh
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import Job
from llmb_run.planning.planner import Planner
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.runs.state import PENDING, PURGED, SUBMITTING, Status
from llmb_run.runs.store import Store, load_run


def last_batch_again(cluster: Cluster, catalog: Catalog, flags: Flags, warn: Warn) -> list[Job]:
    """For `submit --resume` with no selection of its own."""
    batch = Batch.latest(Store(cluster.config.llmb_install))
    if batch is None:
        raise UserError("Nothing has been submitted from this install, so nothing can be resumed.")
    jobs = []
    for was in batch.planned().values():
        env, params = (
            {
                **values,
                **_secrets(
                    [n for n in values if is_secret(n, cluster.config.secrets)],
                    cluster,
                    was["workload"],
                    flags.env,
                ),
            }
            for values in (was["env"], was["overrides"])
        )
        entry = JobRequest(
            f"{was['workload']}_{was['model_size']}",
            [was["dtype"]],
            [was["scale"]],
            was["count"],
            was["profile"],
            proxy=was["proxy"],
            env=env,
            params={name: [value] for name, value in params.items()},
        )
        # It passed the checks once, with whatever force it needed.
        forced = Flags(force=True, slurm_extras=was["slurm_extras"] | flags.slurm_extras)
        jobs += Planner(cluster, catalog, forced, warn).plan([entry])
    return sorted(jobs, key=lambda job: -job.scale)


def split_batch(
    batch: Batch, jobs: Sequence[Job], cluster: Cluster, warn: Warn
) -> tuple[list[Run], list[Job]]:
    """The batch's runs that are good or under way, and the jobs that are missing or failed."""
    runs = {
        identity: [run for folder in batch.run_dirs(identity) if (run := load_run(folder, warn))]
        for identity in dict.fromkeys(job.identity() for job in jobs)
    }
    _settle([run for group in runs.values() for run in group], cluster, warn)
    good = {identity: [run for run in group if not run.failed] for identity, group in runs.items()}
    seen, missing = Counter[str](), []
    for job in jobs:
        seen[job.identity()] += 1
        if seen[job.identity()] > len(good[job.identity()]):
            missing.append(job)
    return [run for group in good.values() for run in group], missing


def resume_run(run: Run, cluster: Cluster, env: Mapping[str, str], warn: Warn) -> None:
    """Submit the run's own script again. The ranks continue from its last checkpoint."""
    before = run.record
    if not run.native:
        raise UserError(
            f"Job {before.job_id} is an outside recipe's, and cannot be resumed. Submit it again."
        )
    if not run.status.ended:
        raise UserError(
            f"Job {before.job_id} is {run.status.state}. Only one that has ended can be resumed."
        )
    if not run.failed:
        raise UserError(f"Job {before.job_id} is complete. There is nothing to resume.")
    scheduler = scheduler_of(run, cluster, warn)
    secrets = _secrets(before.secrets, cluster, before.workload, env)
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
    run.status, run.result = Status(PENDING, run.record.job_id), None
    write_llmb_config(run)


def _secrets(
    names: Sequence[str], cluster: Cluster, workload: str, given: Mapping[str, str]
) -> dict[str, Any]:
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
