"""Turning requests into jobs, or into problems that name their file and line."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.layers import job_secrets, known_secrets
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.models import validate, variable_name
from llmb_run.config.request import MAX_JOBS, JobRequest
from llmb_run.config.resources import RESOURCE_NAMES, Resources
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import Recipe, SupportedScales
from llmb_run.contract.errors import UserError, Warn, suggest
from llmb_run.contract.secrets.masking import is_ordinary, masked_value, scrubbed
from llmb_run.planning.flags import MBRIDGE_VARIABLE, Flags
from llmb_run.planning.job import Job, OutsideJob
from llmb_run.planning.storable import batch_problems, job_problems, value_problems
from llmb_run.planning.sweeps import combinations, variable_sets

if TYPE_CHECKING:
    from llmb_run.planning.native import NativePlanner


class Planner:
    """Expands requests into jobs, and checks each against its recipe and the cluster."""

    def __init__(self, cluster: Cluster, catalog: Catalog, flags: Flags, warn: Warn) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._flags = flags
        self._warn = warn
        self._known_secrets = known_secrets(cluster)

    @cached_property
    def _native(self) -> "NativePlanner":
        # Slow to import, and a dry run of outside recipes does without it.
        from llmb_run.planning.native import NativePlanner

        return NativePlanner(self._cluster, self._flags, self._warn)

    def plan(self, requests: Sequence[JobRequest], problems: Sequence[str] = ()) -> list[Job]:
        """Return the jobs, largest first.

        `problems` are those found while the requests were read. Any problem refuses the whole
        batch, unless --skip-invalid is set.
        """
        requests = [self._flags.applied_to(request) for request in requests]
        _check_count(requests)
        self._check_placement()
        found = list(problems)
        grouped: dict[str, dict[str, list[Job]]] = {}
        self._warn_of_secret_sweeps(self._flags.env_sweeps)
        for request in _with_swept_variables(requests):
            for job in self._expand(request, found):
                grouped.setdefault(job.recipe.key, {}).setdefault(job.model_size, []).append(job)
        jobs = [job for sizes in grouped.values() for group in sizes.values() for job in group]
        found = list(dict.fromkeys(found))
        if not jobs:
            if found:
                raise UserError(*found)
            raise UserError(
                "No matching job configurations found. `llmb-run list` shows the choices."
            )
        if found and not self._flags.skip_invalid:
            raise UserError(*found, "Nothing was submitted. --skip-invalid submits the valid jobs.")
        for problem in found:
            self._warn(f"Skipped: {problem}")
        if too_large := list(batch_problems({id(job): job for job in jobs}.values())):
            raise UserError(*too_large)
        return sorted(jobs, key=lambda job: -job.scale)

    def _check_placement(self) -> None:
        """Refuse a secret in an sbatch option. Slurm would show it to every user, and store it."""
        extras = self._flags.placement.as_options()
        if not extras:
            return
        listed = self._cluster.config.secrets
        known = job_secrets(self._known_secrets, listed, self._flags.env)
        # An account or a partition may happen to be the same word as a weak password.
        values = [value for value in known if not is_ordinary(value)]
        for name, text in extras.items():
            if text and name != "export" and scrubbed(text, values, listed) != text:
                raise UserError(
                    f"--slurm-arg {name} holds a secret, and Slurm shows a job's options to "
                    "every user. Give the secret with --env."
                )

    def _warn_of_secret_sweeps(self, choices: Mapping[str, Sequence[Any]]) -> None:
        listed = self._cluster.config.secrets
        for name, values in choices.items():
            recorded = {str(masked_value(name, value, listed)) for value in values}
            if len(recorded) < len(set(map(str, values))):
                self._warn(
                    f"The values of {name} are secret, so records cannot tell their runs apart. If "
                    "they are not secret, rename it."
                )

    def _expand(self, request: JobRequest, problems: list[str]) -> Iterator[Job]:
        """Yield the request's valid jobs, and add what is wrong with the others to `problems`."""
        try:
            recipe, supported_scales = self._resolve(request.target)
        except UserError as error:
            problems += [request.at("target") + problem for problem in error.problems]
            return
        request = self._without_unread_arguments(request, recipe)
        pairs = [
            (dtype, scale)
            for dtype, scale in itertools.product(request.dtypes, request.scales)
            if self._is_supported(request, recipe, supported_scales, dtype, scale, problems)
        ]
        choices = {name: _parsed(request, recipe, name, problems) for name in request.params}
        self._warn_of_secret_sweeps(choices)
        size = supported_scales[0].size
        for overrides, (dtype, scale) in itertools.product(combinations(choices), pairs):
            job = Job(
                recipe=recipe,
                model_size=size,
                dtype=dtype,
                scale=scale,
                profile=request.profile,
                proxy=request.proxy,
                env=request.env,
                overrides=overrides,
                placement=request.placement | self._flags.placement,
                baseline_placement=request.placement,
                secrets=tuple(self._cluster.config.secrets),
                nodes=None,
                ranks_per_node=None,
            )
            yield from self._planned(request, job, problems)

    def _planned(self, request: JobRequest, job: Job, problems: list[str]) -> list[Job]:
        """Return the job's repeats and any profiled run. If it is invalid, add to `problems`."""
        complete = self._native.plan if job.recipe.native else self._plan_outside
        try:
            job = self._grown_to_fit(job, request.may_grow_to)
            planned = complete(job)
            profiled = [complete(replace(job, profile=True))] if request.add_profile else []
        except UserError as error:
            for problem in error.problems:
                message = f"{job.label}: {problem}"
                if request.discovered:
                    self._warn(f"Left out {message}")
                else:
                    problems.append(request.where + message)
            return []
        unstorable = [request.where + text for text in job_problems(planned)]
        problems += unstorable
        return [] if unstorable else [*[planned] * request.repeats, *profiled]

    def _grown_to_fit(self, job: Job, limit: float) -> Job:
        """Return the job at the smallest scale that fits. Listed scales suit only the defaults."""
        if job.scale >= limit or not (job.recipe.native and job.overrides):
            return job
        scale = self._native.smallest_scale(job, start=job.scale)
        return replace(job, scale=scale) if scale and scale <= limit else job

    def _without_unread_arguments(self, request: JobRequest, recipe: Recipe) -> JobRequest:
        """Drop --mbridge-arg for other launchers, so that their records do not list it."""
        takes_them = recipe.metadata.run.launcher_type == "megatron_bridge"
        if takes_them or MBRIDGE_VARIABLE not in request.env:
            return request
        self._warn(f"--mbridge-arg has no effect on {recipe.key}: it does not use Megatron-Bridge.")
        env = {name: value for name, value in request.env.items() if name != MBRIDGE_VARIABLE}
        return replace(request, env=env)

    def _resolve(self, target: str) -> tuple[Recipe, list[SupportedScales]]:
        recipe, size = self._catalog.resolve(target)
        if size is None:
            sizes = ", ".join(recipe.sizes())
            raise UserError(
                f"Invalid Workload / Model Size: {target}. Write {target}_SIZE, with one of: "
                f"{sizes}."
            )
        # With no list of installed workloads, a job file may name any.
        if self._catalog.installed_keys:
            self._catalog.require_installed(recipe)
        if self._flags.force and recipe.bundled:
            # A forced size runs even on a device that has none of its listed dtypes.
            for model in recipe.gpu_config(self._catalog.gpu_type).model_configs:
                if model.model_size == size.lower():
                    return recipe, [SupportedScales(model.model_size, "", (), False, ())]
        return recipe, self._catalog.scales_of_size(recipe, size)

    def _is_supported(
        self,
        request: JobRequest,
        recipe: Recipe,
        supported_scales: list[SupportedScales],
        dtype: str,
        scale: int,
        problems: list[str],
    ) -> bool:
        """Whether the recipe lists the dtype and allows the scale. If not, add a problem."""
        if self._flags.force:
            return True
        name = f"{recipe.key}_{supported_scales[0].size}"
        matching = [
            supported.narrowed(request.proxy, self._flags.exact_scales)
            for supported in supported_scales
            if supported.dtype == dtype
        ]
        if not matching:
            dtypes = list(dict.fromkeys(supported.dtype for supported in supported_scales))
            problems.append(
                f"{request.at('dtypes')}{name} has no dtype '{dtype}' on {self._catalog.gpu_type}."
                f"{suggest(dtype, dtypes)} Its dtypes are: {', '.join(dtypes)}."
            )
            return False
        if not any(supported.allows_by_name(scale) for supported in matching):
            kind = "proxy scales" if request.proxy else "scales"
            problems.append(
                f"{request.at('scales')}{name} {dtype} does not run at scale {scale}. Its "
                f"{kind} are {matching[0].describe_scales()}; --force allows any."
            )
            return False
        if not any(scale in supported.scales or supported.any_scale for supported in matching):
            self._warn(
                f"{name} {dtype}: scales above {matching[0].scales[-1]} are not listed in its "
                "metadata."
            )
        return True

    def _plan_outside(self, job: Job) -> OutsideJob:
        config = self._cluster.config
        if not config.traits.runs_outside_recipes:
            raise UserError(f"an outside recipe needs `scheduler: slurm`, not {config.scheduler}.")
        if per_node := node_size.for_outside_recipes(self._cluster):
            nodes = math.ceil(job.scale / per_node)
            job = replace(job, nodes=nodes, ranks_per_node=min(job.scale, per_node))
        known = job_secrets(self._known_secrets, config.secrets, job.env, job.overrides)
        return OutsideJob(**vars(replace(job, known_secrets=known)))


def _check_count(requests: Sequence[JobRequest]) -> None:
    total = 0
    for request in requests:
        total += request.job_count()
        if total > MAX_JOBS:
            raise UserError(
                f"{request.where}more than {MAX_JOBS:,} jobs in one call. Ask for fewer."
            )


def _with_swept_variables(requests: Sequence[JobRequest]) -> Iterator[JobRequest]:
    """Yield each request once for each set of its swept variables."""
    for request in requests:
        for variables in variable_sets(request.env_sweeps):
            yield replace(request, env={**request.env, **variables}, env_sweeps={})


def _parsed(request: JobRequest, recipe: Recipe, name: str, problems: list[str]) -> list[Any]:
    """Return the valid values of one parameter, and add a problem for each invalid one."""
    values = []
    for value in request.params[name]:
        try:
            values.append(parse_param(recipe, name, value))
        except UserError as error:
            problems += [request.at(name) + problem for problem in error.problems]
    return values


def _parse_outside_param(name: str, value: Any) -> Any:
    """Validate an outside recipe's parameter, which reaches it as a variable."""
    try:
        variable_name(name)
    except ValueError as error:
        raise UserError(f"Parameter '{name}' {error}.") from None
    if value is None or isinstance(value, dict):
        raise UserError(f"Parameter '{name}' needs a value.")
    if isinstance(value, list):
        return [_parse_outside_param(name, item) for item in value]
    return int(value) if re.fullmatch(r"0|[1-9][0-9]{0,17}", str(value)) else value


def parse_param(recipe: Recipe, name: str, value: Any) -> Any:
    """Validate one of a job's parameters or resources, and give it its type."""
    if problems := list(value_problems("Parameter", {name: value})):
        raise UserError(*problems)
    if not recipe.native:
        return _parse_outside_param(name, value)
    if name in RESOURCE_NAMES:
        return parse_resource(name, value)
    return recipe.schema.parse({name: value})[name]


def parse_resource(name: str, value: Any) -> Any:
    """Validate one of a native job's resources, and give it its type."""
    text = None if value is None else str(value)
    return getattr(validate(Resources, {name: text}, None), name)
