"""A job's speed: from runs at its scale, scaled from another, or by the layout model."""

from dataclasses import replace
from typing import NamedTuple

from llmb_run.contract.errors import UserError
from llmb_run.contract.estimate.layout_search import planned_step_s
from llmb_run.contract.estimate.memory import shape_of
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.result import Result
from llmb_run.estimate.matching import Matches
from llmb_run.estimate.model import SourcedFigure
from llmb_run.planning.job import Job, NativeJob


class Speed(NamedTuple):
    tokens_per_s: SourcedFigure
    step_s: SourcedFigure
    # What limits the trust in them.
    notes: list[str]


def train_params(job: Job) -> TrainParams | None:
    """Return the parameters of a native training job, or None for any other."""
    if not isinstance(job, NativeJob):
        return None
    params = job.recipe.schema.kind.params.of(job.spec.params)
    return params if isinstance(params, TrainParams) else None


def speed_of(job: Job, matches: Matches, seq_len: int | None) -> Speed:
    """Return the job's speed. Raise UserError, saying what to run, if nothing gives it."""

    def rate_of(result: Result) -> float:
        return result.tokens_per_s or (result.samples_per_s or 0) * (seq_len or 0)

    found = matches.nearest(lambda result: rate_of(result) and result.step_time_s.mean)
    if not found:
        return _modelled(job, matches)
    runs = [match.run for match in found]
    rates = [rate_of(match.result) for match in found]
    counts = [rate_of(match.result) * (match.result.step_time_s.mean or 0) for match in found]
    rate = SourcedFigure.of_runs(rates, runs, job.scale)
    step = replace(rate, value=SourcedFigure.of_runs(counts, runs, job.scale).value / rate.value)
    source = found[0].job
    if source.scale == job.scale:
        return Speed(rate, step, [])

    batch_ratio = _batch(job) / _batch(source)
    notes = []
    if _has_peak(job) and (modelled_s := _step_s(job)) and (source_s := _step_s(source)):
        step_ratio = modelled_s / source_s
        how = "by the layout model"
    else:
        step_ratio = batch_ratio * source.scale / job.scale
        how = "in proportion to the devices"
        notes.append(
            "The layout model does not cover this job, so scaled speeds assume that each device "
            "stays as fast. Traffic between more devices usually makes it slower."
        )
    return Speed(rate.scaled(batch_ratio / step_ratio, how), step.scaled(step_ratio, how), notes)


def _modelled(job: Job, matches: Matches) -> Speed:
    params = train_params(job)
    step_s = _step_s(job) if _has_peak(job) else None
    if params is None or step_s is None:
        raise UserError(f"{_why_no_speed(job, matches)} {matches.why_none_is_used()}".strip())
    step = SourcedFigure(step_s, "model", "the layout model")
    notes = [
        "Modelled speeds are rough: published runs took from 0.7 to 1.7 times the model's time. "
        "Submit one short run to measure it."
    ]
    if not params.compile:
        notes.append("The layout model is for compiled jobs, so an uncompiled one will be slower.")
    if job.recipe.metadata.general.workload_type == "finetune":
        notes.append(
            "A fine-tune may take far longer: the layout model takes every example to be seq_len "
            "tokens long, and leaves out the cost of adapters and of quantised weights."
        )
    return Speed(replace(step, value=_batch(job) * params.seq_len / step_s), step, notes)


def _why_no_speed(job: Job, matches: Matches) -> str:
    if any(match.result.samples_per_s for match in matches.usual):
        return "its runs count sequences, and not tokens. Give their length with --seq-len."
    if matches.usual:
        return "its runs do not give the tokens and the time of a step, so it cannot be estimated."
    if not isinstance(job, NativeJob):
        reason = "an outside recipe has no layout model"
    elif not _has_peak(job):
        reason = f"the peak of {job.spec.gpu_type} in {job.dtype} is not known"
    else:
        reason = "the model's dimensions are not known"
    short = " --set max_steps=20" if isinstance(job, NativeJob) else ""
    others = ", with your other flags" if job.overrides or job.env or job.placement else ""
    return (
        f"{reason}, and no run has measured its speed. First run `llmb-run submit -w "
        f"{job.recipe.key}_{job.model_size} -d {job.dtype} --scale {job.scale}{short} --wait`"
        f"{others}."
    )


def _has_peak(job: Job) -> bool:
    params = train_params(job)
    if params is None or not isinstance(job, NativeJob):
        return False
    return params.compute_dtype(job.dtype) in job.spec.hardware.peak_tflops


def _step_s(job: Job) -> float | None:
    """Return the layout model's time of a step, or None if the model's shape is unknown."""
    params = train_params(job)
    if params is None or not isinstance(job, NativeJob) or shape_of(job.spec) is None:
        return None
    hardware = replace(job.spec.hardware, per_node=job.ranks_per_node)
    return planned_step_s(job.spec, hardware, type(params))


def _batch(job: Job) -> int:
    """Return the sequences in a step. An outside recipe's are taken to grow with its scale."""
    params = train_params(job)
    if params is None:
        return job.scale
    return params.batch_size * params.grad_accum * params.layout_at(job.scale).data_ranks
