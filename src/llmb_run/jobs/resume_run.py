"""`jobs resume`: continues a run from its checkpoint, with a new job in the same directory."""

from collections.abc import Mapping
from dataclasses import replace

from llmb_run.config.cluster.layers import known_secrets
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import SystemFailure, UserError, Warn
from llmb_run.contract.records.result import RESULT_FILE
from llmb_run.contract.secrets.masking import secret_values
from llmb_run.jobs.secrets import secret_variables
from llmb_run.jobs.tally import doubt_about, tallies
from llmb_run.jobs.tracking import refresh, settle
from llmb_run.recipes.llmb_config import write_llmb_config
from llmb_run.runs import ledger
from llmb_run.runs.artifacts import has_checkpoint
from llmb_run.runs.attempts import claim_next_attempt, next_attempt, sending
from llmb_run.runs.batch import Batch
from llmb_run.runs.record import read_record
from llmb_run.runs.run import PENDING, Run, Status
from llmb_run.runs.secrets.fingerprints import add_fingerprints
from llmb_run.runs.store import Store
from llmb_run.schedulers import interrupt
from llmb_run.schedulers.base import Refused, scheduler_of

_SUBMIT_AGAIN = "`llmb-run submit --resume` sends the batch's failed jobs again from step 1"


def resume_run(run: Run, cluster: Cluster, env: Mapping[str, str], warn: Warn) -> None:
    """Submit a run's script again. The ranks continue from its last checkpoint."""
    # Another command may have resumed it since it was read.
    stored = read_record(run.dir)
    run.go_back_to(replace(stored, batch=run.record.batch))
    for damage in settle([run], cluster, warn):
        raise UserError(damage.message)
    _check_resumable(run, env)
    before = run.record
    job = f"Job {before.job_id}"
    scheduler = scheduler_of(run, cluster, warn)
    if reason := scheduler.why_misplaced(run):
        raise UserError(f"{job} cannot be resumed here: {reason}. {_SUBMIT_AGAIN}.")
    secrets = secret_variables(before.secrets, cluster, before.workload, env)
    place = _free_place_in_batch(run, cluster, warn)
    handle = scheduler.resumed_handle(run)
    if not before.params.get("checkpoint_interval"):
        warn(f"{job} has no checkpoint_interval, so it starts again from step 1.")
    elif cluster.config.traits.shared_filesystem and not has_checkpoint(run):
        warn(f"{job} has no checkpoint, so it starts again from step 1.")

    with interrupt.deferred():
        claim = claim_next_attempt(run)
        if claim is None or read_record(run.dir).submitted_at != stored.submitted_at:
            raise UserError(f"{job} is being resumed by another command.")
        run.record = next_attempt(before, Store(cluster.config.llmb_install))
        run.save(handle=handle)
        try:
            ledger.enter(run)
            given = secret_values(secrets, before.secrets)
            add_fingerprints(run.dir, known_secrets(cluster).union(given))
            # Claim after saving the record, so that a `submit --resume` never sees the claim alone.
            if place and not place[0].claim(place[1], run.dir):
                raise Refused(f"{job} is being replaced by another command.")
            (run.dir / RESULT_FILE).unlink(missing_ok=True)
            with sending(run):
                scheduler.submit(run, secrets)
        except Refused:
            run.go_back_to(before)
            run.save()
            ledger.enter(run)
            claim.unlink()
            refresh([run], cluster, warn)
            raise
        ledger.enter(run)
        run.status = Status(PENDING, run.record.job_id)
        run.result = None
        write_llmb_config(run)


def _check_resumable(run: Run, env: Mapping[str, str]) -> None:
    record = run.record
    job = f"Job {record.job_id}"
    if not run.native:
        raise UserError(f"{job} ran an outside recipe, and cannot be resumed. Submit it again.")
    if doubt := doubt_about(run):
        raise SystemFailure(doubt)
    if not run.status.ended:
        raise UserError(f"{job} is {run.status.state}. Only a job that has ended can be resumed.")
    if record.job_id is None:
        raise UserError(f"The scheduler never accepted {run.label}. {_SUBMIT_AGAIN}.")
    if not run.failed:
        raise UserError(f"{job} is complete. There is nothing to resume.")
    changed = [
        name
        for name, value in env.items()
        if name not in record.secrets and record.env.get(name) != value
    ]
    if changed:
        raise UserError(
            f"{job} keeps the variables that it started with, so --env can only set its secrets, "
            f"not {', '.join(changed)}. {_SUBMIT_AGAIN}, and accepts any --env."
        )


def _free_place_in_batch(run: Run, cluster: Cluster, warn: Warn) -> tuple[Batch, str] | None:
    """Return the run's batch and its identity there. Raises UserError if it has been replaced."""
    if run.record.batch is None:
        return None
    batch = Batch.named(Store(cluster.config.llmb_install), run.record.batch)
    for identity, planned in batch.jobs.items():
        if batch.holds(identity, run.record) and run.dir in batch.run_dirs(identity):
            [tally] = tallies([(batch, identity)], cluster, warn)
            if tally.missing(planned["count"]):
                return batch, identity
            refusal = f"Job {run.record.job_id} has been replaced by `submit --resume`"
            if len(tally.kept) < planned["count"]:
                raise UserError(f"{refusal}, or may have been. {tally.undecided[0]}")
            raise UserError(
                f"{refusal}: job {tally.kept[-1].record.job_id} is {tally.kept[-1].status.state}. "
                "Resuming it would run it twice."
            )
    return None
