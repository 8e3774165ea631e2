"""`submit --resume`: works out which jobs of a batch still have to be submitted."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.placement import Placement
from llmb_run.config.request import JobRequest
from llmb_run.config.workload.catalog import Catalog
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.secrets.masking import MASK
from llmb_run.jobs.run_batch import Slot, Work
from llmb_run.jobs.secrets import secret_param, secret_variables
from llmb_run.jobs.tally import Tally, tallies
from llmb_run.planning.flags import Flags, warn_of_unused_flags
from llmb_run.planning.job import Job
from llmb_run.planning.planner import Planner
from llmb_run.runs.batch import Batch, BatchJob, JobDescription
from llmb_run.runs.store import Store
from llmb_run.runs.tags import is_tuning_tag, is_workflow_tag

# A job is still the same job if the user raises one of these limits after a failure.
_LIMITS = ("time_limit", "memory", "max_requeues", "stop_grace_s")


class _StoredSlot(NamedTuple):
    """A job of a stored batch."""

    batch: Batch
    identity: str


def rest_of_last_batch(cluster: Cluster, flags: Flags, warn: Warn) -> Work:
    """Return the missing and failed jobs of the user's newest batch, with the flags applied."""
    _refuse_flags_that_choose_jobs(flags)
    warn_of_unused_flags(cluster, flags, warn)
    batch = _last_batch(Store(cluster.config.llmb_install), warn)
    counted = tallies([(batch, identity) for identity in batch.jobs], cluster, warn)
    catalog = Catalog(cluster, warn)
    slots = []
    for (identity, stored), tally in zip(batch.jobs.items(), counted, strict=True):
        missing = tally.missing(stored["count"])
        if not missing:
            continue
        try:
            job = plan_again(stored.get("resumed_as", stored), cluster, catalog, flags, warn)
        except UserError as error:
            if not flags.skip_invalid:
                raise
            warn(f"Skipped: {error}")
        else:
            slots += [Slot(job, identity, stored["count"], batch)] * missing
    slots.sort(key=lambda slot: -slot.job.scale)
    return _work(slots, [stored["count"] for stored in batch.jobs.values()], counted)


def remaining_work(jobs: Sequence[Job], cluster: Cluster, warn: Warn) -> Work:
    """Return those of these jobs that are missing or failed in the newest batch that has them."""
    new = Work.new(jobs)
    distinct = {slot.identity: slot for slot in new.slots}
    places = _places(distinct, Store(cluster.config.llmb_install), warn)
    if not places:
        return new
    counted = tallies(list(places.values()), cluster, warn)
    missing = Counter({identity: slot.count for identity, slot in distinct.items()})
    for (identity, place), tally in zip(places.items(), counted, strict=True):
        missing[identity] = tally.missing(distinct[identity].count)
        planned = place.batch.jobs[place.identity]["count"]
        if tally.missing(planned) > missing[identity]:
            warn(f"The batch planned {planned} runs of a job. Give -r {planned} to send them all.")

    # A job that is in no batch joins the newest batch found, so that one resume covers them all.
    newest = max((place.batch for place in places.values()), key=lambda batch: batch.id)
    slots = []
    for slot in new.slots:
        if missing[slot.identity]:
            missing[slot.identity] -= 1
            place = places.get(slot.identity, _StoredSlot(newest, slot.identity))
            slots.append(replace(slot, batch=place.batch, identity=place.identity))
    work = _work(slots, [distinct[identity].count for identity in places], counted)
    return replace(work, total=len(jobs))


def _work(slots: Sequence[Slot], counts: Sequence[int], counted: Sequence[Tally]) -> Work:
    kept = []
    undecided = []
    done = 0
    for wanted, tally in zip(counts, counted, strict=True):
        kept += tally.kept
        done += min(wanted, len(tally.kept))
        if len(tally.kept) < wanted:
            undecided += tally.undecided
    return Work(slots, sum(counts), done, kept, undecided)


def _refuse_flags_that_choose_jobs(flags: Flags) -> None:
    given = {
        "-r": flags.repeats != 1,
        "--proxy": flags.proxy,
        "--exact-scales": flags.exact_scales,
        "A sweep in --set": any(len(values) > 1 for values in flags.params.values()),
        "--sweep-env": bool(flags.env_sweeps),
    }
    for flag, is_given in given.items():
        if is_given:
            raise UserError(
                f"{flag} would change which jobs the last batch has. Leave it out, or name the "
                "jobs with -w and --scale, or with -f."
            )


def _last_batch(store: Store, warn: Warn) -> Batch:
    for batch in _batches(store, lambda folder: folder.stat().st_uid == os.getuid(), warn):
        if batch.jobs and batch.is_mine and not is_workflow_tag(batch.tag):
            return batch
    raise UserError(
        "You have submitted nothing from this install, so nothing can be resumed. To take over "
        "another user's batch, name its jobs."
    )


def _places(wanted: Mapping[str, Slot], store: Store, warn: Warn) -> dict[str, _StoredSlot]:
    """Return the newest batch that planned each job. The user's own batches come first."""

    def has_sent_one(folder: Path) -> bool:
        return any(link.stem in wanted for link in folder.glob("*"))

    batches = []
    places: dict[str, _StoredSlot] = {}
    for batch in _batches(store, has_sent_one, warn):
        if is_tuning_tag(batch.tag):  # a trial does not count as a run of the full job
            continue
        batches.append(batch)
        if batch.is_mine:
            places |= _places_in(batch, wanted, places)
        if len(places) == len(wanted):
            return places
    for batch in batches:
        if not batch.is_mine and (found := _places_in(batch, wanted, places)):
            warn(f"Resuming batch {batch.id}, which another user submitted.")
            places |= found
    return places


def _places_in(
    batch: Batch, wanted: Mapping[str, Slot], placed: Mapping[str, _StoredSlot]
) -> dict[str, _StoredSlot]:
    """Find the wanted jobs that are not placed yet in this batch. Their limits may differ."""
    found = {
        identity: _StoredSlot(batch, identity)
        for identity in batch.jobs
        if identity in wanted and identity not in placed
    }
    others: dict[Hashable, list[str]] = {}
    for identity, stored in batch.jobs.items():
        if identity not in wanted:
            others.setdefault(_outline(stored), []).append(identity)
    if not others:
        return found
    for identity, slot in wanted.items():
        if identity in placed or identity in found:
            continue
        similar = others.get(_outline(slot.description), [])
        for candidate in similar:
            if _is_same_job(slot, batch.jobs[candidate]):
                found[identity] = _StoredSlot(batch, candidate)
                similar.remove(candidate)
                break
    return found


def _outline(job: JobDescription) -> Hashable:
    return job["workload"], job["model_size"], job["dtype"], job["scale"], job["proxy"]


def _is_same_job(slot: Slot, stored: BatchJob) -> bool:
    """Whether the slot matches the stored job, either as first planned or as last resumed."""
    job = slot.description
    return any(
        job["profile"] == other["profile"]
        and slot.job.baseline_placement.as_options().items() <= other["slurm_extras"].items()
        and _agree(job["env"], other["env"])
        and _agree(job["overrides"], other["overrides"])
        for other in (stored, stored.get("resumed_as", stored))
    )


def _agree(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
    """Whether the settings match. A masked value matches any: what is secret may have changed."""
    names = {*first, *second}.difference(_LIMITS)
    if any(name not in first or name not in second for name in names):
        return False
    return all(
        first[name] == second[name] or _is_masked(first[name]) or _is_masked(second[name])
        for name in names
    )


def _batches(store: Store, is_needed: Callable[[Path], bool], warn: Warn) -> Iterator[Batch]:
    """Yield the batches, newest first. An unreadable batch is an error only if `is_needed`."""
    for folder in Batch.folders(store):
        try:
            yield Batch(folder)
        except (UserError, OSError) as error:
            if is_needed(folder):
                raise
            warn(f"Skipped a batch: {error}")


def plan_again(
    stored: JobDescription, cluster: Cluster, catalog: Catalog, flags: Flags, warn: Warn
) -> Job:
    """Plan a stored job again, with the flags applied and the current values of its secrets."""
    placement = Placement.of(stored["slurm_extras"]) | flags.placement
    workload = stored["workload"]
    overrides = {
        name: secret_param(name, cluster, workload, flags.env) if _is_masked(value) else value
        for name, value in stored["overrides"].items()
        if name not in flags.params
    }
    secrets = [name for name, value in stored["env"].items() if _is_masked(value)]
    request = JobRequest(
        target=f"{workload}_{stored['model_size']}",
        dtypes=[stored["dtype"]],
        scales=[stored["scale"]],
        profile=stored["profile"],
        proxy=stored["proxy"],
        env=stored["env"] | secret_variables(secrets, cluster, workload, flags.env),
        params={name: [value] for name, value in overrides.items()},
    )
    # The job was accepted once, possibly with --force, so do not refuse it now.
    forced = replace(flags, force=True, placement=placement).with_exports_as_env()
    [job] = Planner(cluster, catalog, forced, warn).plan([request])
    return job


def _is_masked(value: object) -> bool:
    return MASK in str(value)
