"""Finding the install's runs of the same work as a job, at any scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError, Warn, ignore
from llmb_run.contract.kinds.registry import core_default
from llmb_run.contract.model.config_file import HASH_PARAM
from llmb_run.contract.model.recomputation import without_implied_count
from llmb_run.contract.records.result import Result
from llmb_run.contract.text import first_few
from llmb_run.jobs.tracking import refresh
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import Job, NativeJob
from llmb_run.planning.native import NativePlanner
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store, with_results

# A figure is the median of this many runs, the latest.
MAX_RUNS = 5
_PARTITION = "SBATCH_PARTITION"
# Settings that make another configuration for `report`, and yet leave the steps' speed as it is.
# An outside recipe takes some of them as variables, in capitals.
_SAME_SPEED = frozenset(
    {"max_steps", "epochs", "timing_warmup_steps", "seed", "restart_drill"}
    | {"learning_rate", "min_learning_rate", "lr_schedule", "lr_decay_steps", "lr_warmup_fraction"}
    | {"adam_beta1", "adam_beta2", "weight_decay"}
    | {"checkpoint_background", "checkpoint_interval", "checkpoint_dir", "enable_checkpoint"}
    | {"load_checkpoint_path", "time_limit", "sbatch_timelimit", _PARTITION.lower()}
)
# Resources that do not say how fast a job's share of its nodes is.
_SAME_SHARE = ("memory", "exclusive", "partition")


@dataclass(frozen=True)
class Match:
    """A valid run, its result, and the job that today's request gives at the run's scale."""

    run: Run
    result: Result
    job: Job


@dataclass(frozen=True)
class Matches:
    """The runs of one job's work, oldest first."""

    scale: int
    usual: list[Match]
    # Only their restarts and loads are used.
    drills: list[Match]
    # Why each other run of the workload, size and dtype is not used.
    left_out: list[str]

    def nearest(self, has: Callable[[Result], object], with_drills: bool = False) -> list[Match]:
        """Return the latest runs that have a figure, from the scale nearest to the job's."""
        runs = [*self.usual, *self.drills] if with_drills else self.usual
        found = [match for match in runs if has(match.result)]
        found.sort(key=lambda match: match.run.record.order)
        scales = sorted({match.job.scale for match in found}, reverse=True)
        best = min(scales, key=lambda scale: abs(math.log2(scale / self.scale)), default=None)
        return [match for match in found if match.job.scale == best][-MAX_RUNS:]

    def why_none_is_used(self) -> str:
        """Return a sentence about the runs that were left out, or nothing if there are none."""
        if not self.left_out:
            return ""
        return f"Not used: {first_few(self.left_out[::-1], '; ', limit=3)}."


def load_runs(cluster: Cluster, is_wanted: Callable[[Run], bool], warn: Warn) -> list[Run]:
    """Return the wanted runs on the cluster's type of device, oldest first.

    The scheduler is asked only about those that are not known to have ended.
    """
    records = Store(cluster.config.llmb_install).load(warn)
    gpu_type = cluster.config.gpu_type
    wanted = [run for run in records.runs if run.record.gpu_type == gpu_type and is_wanted(run)]
    runs = with_results(replace(records, runs=wanted), warn).runs
    refresh([run for run in runs if not run.status.ended], cluster, warn)
    return runs


def partition_of(job: Job, cluster: Cluster) -> str | None:
    """Return the partition that a job would be sent to, if it or the config names one."""
    return job.placement.partition or job.env.get(_PARTITION) or cluster.slurm.gpu.get(_PARTITION)


def recorded_partition(run: Run) -> str | None:
    """Return the partition that a run was sent to, as `partition_of` would have."""
    record = run.record
    given = (record.resources or {}).get("partition") or record.env.get(_PARTITION)
    partition = given or record.settings.get("cluster_info", {}).get("slurm_gpu_partition")
    return str(partition) if partition else None


def matches_of(job: Job, runs: Sequence[Run], cluster: Cluster) -> Matches:
    """Sort out the runs that are what the job's request would give at their scales."""
    matches = Matches(job.scale, [], [], [])
    planned: dict[int, Job | None] = {job.scale: job}
    for run in runs:
        record = run.record
        if run.identity[:3] != (job.recipe.key, job.model_size, job.dtype):
            continue
        reason = _why_unusable(run, partition_of(job, cluster))
        if reason is None and run.result:
            if record.scale not in planned:
                planned[record.scale] = _at_scale(job, record.scale, cluster)
            expected = planned[record.scale]
            reason = (
                _difference(run, expected)
                if expected
                else "is at a scale that these settings do not allow"
            )
            if expected and reason is None:
                kind = matches.drills if record.params.get("restart_drill") else matches.usual
                kind.append(Match(run, run.result, expected))
                reason = "was a drill" if kind is matches.drills else None
        if reason:
            matches.left_out.append(f"job {record.job_id} {reason}")
    return matches


def _why_unusable(run: Run, partition: str | None) -> str | None:
    if run.fault or run.result is None:
        return "has no valid result"
    if any(finding.severity == "fail" for finding in run.result.findings):
        return "found a fault"
    if run.record.profile:
        return "was profiled"
    if run.record.proxy:
        return "ran a proxy of the model"
    if recorded_partition(run) != partition:
        return "ran on another partition"
    return None


def _at_scale(job: Job, scale: int, cluster: Cluster) -> Job | None:
    moved = replace(job, scale=scale)
    if not isinstance(job, NativeJob):
        return moved
    request = Job(**{name: getattr(moved, name) for name in Job.__dataclass_fields__})
    try:
        # It has run, so an estimate of its memory is no reason to refuse it.
        return NativePlanner(cluster, Flags(force=True, placement=job.placement), ignore).plan(
            request
        )
    except UserError:
        return None


def _difference(run: Run, job: Job) -> str | None:
    """Return the settings in which a run differs from a job of its scale, or None."""
    record = run.record
    ignored = set(_SAME_SPEED)
    shares: list[Mapping[str, object]] = [{}, {}]
    if isinstance(job, NativeJob):
        schema = job.recipe.schema
        ignored |= {name for name, param in schema.params.items() if not param.changes_work}
        # These variables only set parameters, which are compared.
        ignored |= {name.lower() for name in schema.environment_params}
        if HASH_PARAM in job.params:
            ignored.add("model")  # the file may have moved
        if record.resources is not None:
            shares = [record.resources, job.resources]
    pairs = [
        (without_implied_count(record.params), without_implied_count(job.params)),
        (record.env, job.masked(job.env)),
        [{name: each[name] for name in each if name not in _SAME_SHARE} for each in shares],
    ]
    names = [
        name
        for had, wanted in pairs
        for name in sorted({*had, *wanted})
        if name.lower() not in ignored and _value(had, name) != _value(wanted, name)
    ]
    return f"has another {first_few(names, limit=3)}" if names else None


def _value(settings: Mapping[str, object], name: str) -> str:
    """Return a setting as text. A run from before a parameter existed had its default."""
    value = settings.get(name, core_default(name))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
