"""Turns the flags of `tune` into candidates: one for each combination of sweeps and layouts."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.request import JobRequest
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.params.base import AUTO, MANUAL
from llmb_run.contract.secrets.masking import holds_secret
from llmb_run.planning.flags import FORCE_HINT, Flags
from llmb_run.planning.job import NativeJob, native_jobs
from llmb_run.planning.planner import Planner, parse_param
from llmb_run.planning.selection import Selection, select
from llmb_run.planning.sweeps import combinations, differing, in_words, variable_sets
from llmb_run.runs.batch import JobDescription
from llmb_run.tune.record import Candidate, Skipped

MAX_COMBINATIONS = 200
_Settings = dict[str, object]


@dataclass(frozen=True)
class SearchSpace:
    """The candidates, the skipped combinations, and the metric to rank the candidates by."""

    candidates: list[Candidate]
    skipped: list[Skipped]
    metric: str
    # The longest time limit of the full-length jobs.
    time_limit_s: int


def search_space(
    cluster: Cluster, selection: Selection, flags: Flags, steps: int | None, warn: Warn
) -> SearchSpace:
    """Plan each candidate. `steps` is the number of timed steps in a trial."""
    catalog = Catalog(cluster, warn)
    request = _one_request(selection, flags, catalog, warn)
    recipe, _ = catalog.resolve(request.target)
    _check_sweeps(cluster, recipe, request, flags)
    # The sweeps are expanded here, so that each skipped combination is listed with its values.
    planner = Planner(cluster, catalog, Flags(placement=flags.placement), warn)
    planned: list[tuple[_Settings, NativeJob]] = []
    skipped = []
    for settings, single in _combinations(request, flags):
        try:
            planned += _jobs_of(planner, single, settings, _searches_layouts(recipe, flags))
        except UserError as error:
            skipped.append(Skipped(settings, _reason(error)))
    planned = _distinct(planned, skipped)
    if len(planned) < 2:
        raise UserError(*_why_nothing_to_compare(len(planned), skipped))
    shown = differing([settings for settings, _ in planned])
    candidates = [
        Candidate(
            settings=settings,
            job=cast(JobDescription, job.describe() | {"slurm_extras": {}}),
            # A requeue would use time that the budget does not account for.
            trial={**recipe.schema.kind.trial_overrides(job.spec, steps), "max_requeues": 0},
            setup=setup_of(job),
            estimated_memory_gb=job.memory.total if job.memory else None,
        )
        for settings, (_, job) in zip(shown, planned, strict=True)
    ]
    time_limit_s = max(job.allocation.time_limit_s for _, job in planned)
    return SearchSpace(candidates, skipped, recipe.schema.kind.main_metric, time_limit_s)


def setup_of(job: NativeJob) -> _Settings:
    """Return the job's parameters and resources that can change the speed of a step."""
    declared = job.recipe.schema.params
    params = {name: value for name, value in job.params.items() if declared[name].changes_work}
    for name in job.recipe.schema.kind.trial_overrides(job.spec, None):  # a trial has its own
        params.pop(name, None)
    return {**params, **job.resources}


def _one_request(selection: Selection, flags: Flags, catalog: Catalog, warn: Warn) -> JobRequest:
    if len(selection.workloads) != 1 or len(selection.scales) != 1:
        raise UserError("tune takes one workload and one scale, as in -w KEY_SIZE --scale 8.")
    requests, problems = select(selection, flags, catalog, warn)
    if problems or not requests:
        raise UserError(*problems or ["No job matches. `llmb-run list` shows the choices."])
    if len(targets := dict.fromkeys(request.target for request in requests)) > 1:
        raise UserError(f"tune takes one size. Give -w one of: {', '.join(targets)}.")
    recipe, _ = catalog.resolve(requests[0].target)
    if not (recipe.native and recipe.schema.kind.can_tune):
        raise UserError(
            f"{recipe.key} does not run llmb-run's training loop, so tune cannot shorten it. "
            "Sweep it with `llmb-run submit -r 3`, and read `llmb-run report`."
        )
    dtypes = list(dict.fromkeys(dtype for request in requests for dtype in request.dtypes))
    if len(dtypes) > 1 and not selection.dtypes:
        raise UserError(f"Give -d one of {', '.join(dtypes)}, or several to compare them.")
    return JobRequest(requests[0].target, dtypes, selection.scales)


def _check_sweeps(cluster: Cluster, recipe: Recipe, request: JobRequest, flags: Flags) -> None:
    """Raise for a mistyped name or value. A combination that cannot run is only skipped."""
    sweeps = {**flags.params, **flags.env_sweeps}
    count = len(request.dtypes) * math.prod(map(len, sweeps.values()))
    if count > MAX_COMBINATIONS:
        raise UserError(
            f"The sweeps make {count:,} combinations, but the limit is {MAX_COMBINATIONS}. "
            "Sweep fewer settings at a time."
        )
    for name, values in flags.params.items():
        for value in values:
            parse_param(recipe, name, value)
    for name, values in sweeps.items():
        is_secret = any(holds_secret(name, value, cluster.config.secrets) for value in values)
        if is_secret and len(values) > 1:
            raise UserError(
                f"{name} is secret, so tune cannot show which value won. Do not sweep it."
            )


def _searches_layouts(recipe: Recipe, flags: Flags) -> bool:
    """Whether to try several layouts: with `layout=auto`, or if nothing else is swept."""
    if not recipe.schema.kind.searches_layouts:
        return False
    if "layout" in flags.params:
        return AUTO in (value.lower() for value in flags.params["layout"])
    return all(len(values) == 1 for values in (*flags.params.values(), *flags.env_sweeps.values()))


def _combinations(request: JobRequest, flags: Flags) -> Iterator[tuple[_Settings, JobRequest]]:
    """Yield each combination's swept values, and the request for its job."""
    for dtype in request.dtypes:
        for params in combinations(flags.params):
            for variables in variable_sets(flags.env_sweeps):
                settings: _Settings = {"dtype": dtype} if len(request.dtypes) > 1 else {}
                settings |= {name: params[name] for name in params if len(flags.params[name]) > 1}
                settings |= {name: variables.get(name) for name in flags.env_sweeps}
                single = replace(request, dtypes=[dtype], env={**flags.env, **variables})
                yield settings, _with_params(single, params)


def _jobs_of(
    planner: Planner, request: JobRequest, settings: _Settings, searches_layouts: bool
) -> list[tuple[_Settings, NativeJob]]:
    """Plan a combination's job, or one job for each of its best layouts and its default layout."""

    def job_of(params: Mapping[str, object]) -> NativeJob:
        [job] = native_jobs(planner.plan([_with_params(request, params)]))
        return job

    if not searches_layouts:
        return [(settings, job_of({}))]
    is_given = "layout" in request.params
    searched = job_of({} if is_given else {"layout": AUTO})
    jobs = [job_of({**option.settings, "layout": MANUAL}) for option in searched.layouts]
    if not jobs:
        return [(settings, searched)]
    names = dict.fromkeys(searched.layouts[0].settings)
    if not is_given:
        # The search only estimates speed, so the winner must also beat the default layout.
        with contextlib.suppress(UserError):  # the default may not fit in memory
            jobs.append(job_of({}))
    return [(settings | {name: job.params[name] for name in names}, job) for job in jobs]


def _with_params(request: JobRequest, params: Mapping[str, object]) -> JobRequest:
    single = {name: [value] for name, value in params.items()}
    return replace(request, params={**request.params, **single})


def _reason(error: UserError) -> str:
    """Return the planner's first problem, without the job's name or the hint about --force."""
    problem = re.sub(r"^\S+ \S+ at scale \d+: ", "", error.problems[0])
    return problem.removesuffix(FORCE_HINT)


def _distinct(
    planned: Sequence[tuple[_Settings, NativeJob]], skipped: list[Skipped]
) -> list[tuple[_Settings, NativeJob]]:
    """Keep the first of the jobs that would do the same work, and add the rest to `skipped`."""
    kept: dict[str, tuple[_Settings, NativeJob]] = {}
    for settings, job in planned:
        work = repr((job.dtype, setup_of(job), sorted(job.environment.items())))
        first, _ = kept.setdefault(work, (settings, job))
        if first != settings:
            skipped.append(Skipped(settings, f"it does the same work as {in_words(first)}."))
    return list(kept.values())


def _why_nothing_to_compare(candidates: int, skipped: Sequence[Skipped]) -> Iterator[str]:
    for each in skipped:
        yield f"{in_words(each.settings) or 'The job'}: {each.reason}"
    yield (
        f"tune needs two candidates that can run, and has {candidates}. Sweep something, as in "
        "--set 'batch_size=[1,2]' or --sweep-env NAME=a,b."
    )
