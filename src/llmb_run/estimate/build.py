"""Estimating each of a selection's jobs from the install's runs. Nothing is submitted."""

import math
from collections.abc import Sequence
from dataclasses import replace

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records import storage
from llmb_run.estimate.failures import FailureModel
from llmb_run.estimate.matching import load_runs, matches_of, partition_of
from llmb_run.estimate.model import EstimateInputs, TrainingEstimate
from llmb_run.estimate.overheads import overheads_of
from llmb_run.estimate.request import Goal
from llmb_run.estimate.saving import checkpoint_costs
from llmb_run.estimate.speed import speed_of, train_params
from llmb_run.estimate.storage_rates import StorageTests
from llmb_run.planning.job import Job
from llmb_run.runs.run import Run

_DAY_S = 86_400
_INTERVAL = "checkpoint_interval"
# A run that spends less than this share of its steps' time advancing gets no days and no cost.
_MIN_ADVANCE = 0.01


def estimates_of(
    cluster: Cluster, jobs: Sequence[Job], goal: Goal, warn: Warn
) -> list[TrainingEstimate]:
    """Return an estimate for each distinct job, by scale. Warn of those that can have none."""
    if goal.seq_len and all(job.recipe.native for job in jobs):
        raise UserError(f"--seq-len is for outside recipes. Use --set seq_len={goal.seq_len}.")
    keys = {job.recipe.key for job in jobs} | {storage.WORKLOAD}
    runs = load_runs(cluster, lambda run: run.record.workload in keys, warn)
    distinct = {replace(job, profile=False).identity(): job for job in jobs}.values()
    estimates = []
    problems: list[str] = []
    for same_name in grouped(distinct, lambda job: job.name):
        for job in sorted(same_name, key=lambda job: job.scale):
            try:
                estimates.append(_estimate(job, runs, cluster, goal))
            except UserError as error:
                problems += [f"{job.label}: {problem}" for problem in error.problems]
    if not estimates:
        raise UserError(*problems)
    for problem in problems:
        warn(f"Left out {problem}")
    return estimates


def _estimate(job: Job, runs: Sequence[Run], cluster: Cluster, goal: Goal) -> TrainingEstimate:
    _check(job)
    assert job.nodes
    inputs, notes = _inputs(job, runs, cluster, goal)
    step_s = inputs.step_s.value
    # Rounding in the measured rate must not add a step.
    steps = math.ceil(goal.tokens / (inputs.tokens_per_s.value * step_s) * (1 - 1e-9))
    starting_s = inputs.startup_s.value + inputs.compiling_s.value
    failures = FailureModel(
        failures_per_s=job.nodes * goal.failure_rate / _DAY_S,
        period_s=step_s + inputs.between_steps_s.value,
        save_s=inputs.save_s.value,
        stall_s=inputs.stall_s.value,
        restart_s=inputs.waiting_s.value + starting_s + inputs.load_s.value,
    )
    best = failures.best_interval()
    given = _given_interval(job)
    interval = best if given is None else given or None
    training_s = failures.expected_s(steps, interval)
    total_s = starting_s + training_s + inputs.ending_s.value

    days = device_hours = cost = None
    if training_s <= replace(failures, failures_per_s=0).expected_s(steps, interval) / _MIN_ADVANCE:
        days = total_s / _DAY_S
        device_hours = total_s / 3600 * job.scale
        cost = None if goal.price is None else device_hours * goal.price
    else:
        fix = "Use fewer nodes" if interval == best else f"Set {_INTERVAL}={best}"
        notes.append(
            f"{job.label} would hardly advance, since failures would undo over 99% of its steps. "
            f"{fix}, or check --failure-rate."
        )
    return TrainingEstimate(
        workload=job.recipe.key,
        model_size=job.model_size,
        dtype=job.dtype,
        scale=job.scale,
        nodes=job.nodes,
        settings=job.masked({**job.overrides, **job.env}),
        tokens=goal.tokens,
        steps=steps,
        tokens_per_s=inputs.tokens_per_s.value,
        basis=inputs.tokens_per_s.basis,
        goodput=steps * step_s / total_s,
        days=days,
        device_hours=device_hours,
        cost=cost,
        checkpoint_gb=inputs.checkpoint_gb.value if inputs.checkpoint_gb else None,
        checkpoint_interval_s=interval and interval * failures.period_s,
        checkpoint_interval_steps=interval,
        best_checkpoint_interval_s=best and best * failures.period_s,
        best_checkpoint_interval_steps=best,
        price=goal.price,
        failure_rate=goal.failure_rate,
        restart_s=failures.restart_s,
        inputs=inputs,
        notes=notes,
    )


def _check(job: Job) -> None:
    if job.recipe.native and train_params(job) is None:
        raise UserError("it trains no model. Choose a pretraining or fine-tuning workload.")
    if job.proxy:
        raise UserError("a proxy is not the full model. Choose one of the recipe's own scales.")
    if job.nodes is None:
        raise UserError("its number of nodes is not known. Set gpus_per_node in the config.")


def _inputs(
    job: Job, runs: Sequence[Run], cluster: Cluster, goal: Goal
) -> tuple[EstimateInputs, list[str]]:
    """Return the job's figures, and the notes on them."""
    matches = matches_of(job, runs, cluster)
    speed = speed_of(job, matches, goal.seq_len)
    rates = StorageTests(runs, cluster.config.llmb_install, partition_of(job, cluster))
    inputs = EstimateInputs(
        tokens_per_s=speed.tokens_per_s,
        step_s=speed.step_s,
        **overheads_of(job, matches, speed.step_s.value)._asdict(),
        **checkpoint_costs(job, matches, rates)._asdict(),
    )
    notes = list(speed.notes)
    if speed.tokens_per_s.basis != "measured" and matches.left_out:
        notes.append(matches.why_none_is_used())
    if inputs.save_s.basis == "model":
        notes.append(
            "The time of a save is assumed. To measure it, submit a run that saves a checkpoint, "
            "or microbenchmark_storage."
        )
    return inputs, notes


def _given_interval(job: Job) -> int | None:
    """Return the steps between saves that the user has set: 0 for no saves, or None if unset."""
    given = {name.lower(): value for name, value in {**job.overrides, **job.env}.items()}
    value = job.overrides.get(_INTERVAL) if job.recipe.native else given.get(_INTERVAL)
    if value is not None and not str(value).isdecimal():
        raise UserError(f"{_INTERVAL} must be a number of steps.")
    return None if value is None else int(value)
