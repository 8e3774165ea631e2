"""The time that a job spends outside its steps and its checkpoints."""

from dataclasses import replace
from itertools import islice, pairwise
from statistics import fmean
from typing import NamedTuple

from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.contract.records.events import stream_events
from llmb_run.contract.records.result import Result
from llmb_run.estimate.matching import Matches
from llmb_run.estimate.model import SourcedFigure
from llmb_run.estimate.speed import train_params
from llmb_run.planning.job import Job
from llmb_run.runs.run import Run

# Without a run. They add up to a restart of five minutes. Slurm holds a requeued job for two.
_STARTUP_S, _COMPILING_S, _WAITING_S = 120, 60, 120
_MAX_EVENTS = 2000
# The longest pauses between steps are left out, as those happen once however long the run is.
_SINGLE_PAUSES = 2


class Overheads(NamedTuple):
    """See `EstimateInputs`."""

    between_steps_s: SourcedFigure
    startup_s: SourcedFigure
    compiling_s: SourcedFigure
    ending_s: SourcedFigure
    waiting_s: SourcedFigure


def overheads_of(job: Job, matches: Matches, step_s: float) -> Overheads:
    """Return the job's overheads, from the nearest runs that had only one attempt."""
    found = matches.nearest(_is_one_attempt)
    if found:
        runs = [match.run for match in found]
        parts = zip(*(_measured(match.run, match.result) for match in found), strict=True)
        between, startup, compiling, ending = (
            SourcedFigure.of_runs(values, runs, job.scale) for values in parts
        )
    else:
        params = train_params(job)
        between = ending = SourcedFigure.assumed(0)
        startup = SourcedFigure.assumed(_STARTUP_S)
        compiling = SourcedFigure.assumed(_COMPILING_S if params is None or params.compile else 0)
    if share := _validating_share(job):
        source = f"{between.source}, plus validations at a third of a step for each batch"
        between = replace(
            between, value=between.value + share * step_s, basis="model", source=source
        )
    return Overheads(between, startup, compiling, ending, _waiting(job, matches))


def _is_one_attempt(result: Result) -> bool:
    parts = result.time_breakdown_s
    return parts is not None and not (result.recoveries or parts.waiting or parts.loading)


def _measured(run: Run, result: Result) -> tuple[float, float, float, float]:
    """Return a run's time between steps, and its start-up, its compiling and the rest."""
    parts = result.time_breakdown_s
    assert parts
    between_s = _between_steps_s(run)
    in_steps_s = result.steps * ((result.step_time_s.mean or 0) + between_s)
    ending_s = max(parts.productive + parts.other - in_steps_s, 0)
    return between_s, parts.startup, parts.compiling, ending_s


def _between_steps_s(run: Run) -> float:
    """Return the usual pause before a timed step, leaving out saves and validations."""
    pauses = sorted(
        later["time"] - earlier["time"] - later["step_time_s"]
        for earlier, later in pairwise(islice(stream_events(run.dir), _MAX_EVENTS))
        if earlier["event"] == "step"
        and later["event"] == "step"
        and later["timed"]
        and "time" in earlier.keys() & later.keys()
    )
    usual = pauses[:-_SINGLE_PAUSES]
    return max(fmean(usual), 0) if usual else 0


def _validating_share(job: Job) -> float:
    """Return the time of the validations between steps, as a share of the steps' time."""
    params = train_params(job)
    if isinstance(params, PretrainParams) and params.eval_interval and params.split_shares()[1]:
        return params.eval_iters / 3 / params.eval_interval
    return 0


def _waiting(job: Job, matches: Matches) -> SourcedFigure:
    def waits(result: Result) -> list[float]:
        # A person may take days to resume a job, which says nothing about the cluster.
        return [(each.detection or 0) + each.waiting for each in result.recoveries if each.requeued]

    found = matches.nearest(waits, with_drills=True)
    if not found:
        return SourcedFigure.assumed(_WAITING_S)
    seconds = [wait_s for match in found for wait_s in waits(match.result)]
    return SourcedFigure.of_runs(seconds, [match.run for match in found], job.scale)
