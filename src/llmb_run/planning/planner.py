"""Entries become jobs here, or problems that name their line."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn, variable_name
from llmb_run.config.recipe import Recipe, SupportedScales
from llmb_run.config.request import MAX_JOBS, JobRequest
from llmb_run.contract.errors import UserError, suggest
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import Job
from llmb_run.planning.native import NativePlanner, caller_gpus_per_node


class Planner:
    def __init__(self, cluster: Cluster, catalog: Catalog, flags: Flags, warn: Warn) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._flags = flags
        self._warn = warn
        self._native = NativePlanner(cluster, flags, warn)

    def plan(self, entries: Sequence[JobRequest], problems: Sequence[str] = ()) -> list[Job]:
        """Largest first. Any problem refuses the whole batch, unless --skip-invalid is set."""
        entries = [self._flags.applied_to(entry) for entry in entries]
        total = 0
        for entry in entries:
            if (total := total + entry.job_count()) > MAX_JOBS:
                raise UserError(
                    f"{entry.where}more than {MAX_JOBS:,} jobs in one call. Ask for fewer."
                )
        found = list(problems)
        grouped: dict[str, dict[str, list[Job]]] = {}
        for entry in entries:
            for job in self._expand(entry, found):
                grouped.setdefault(job.recipe.key, {}).setdefault(job.model_size, []).append(job)
        jobs = [job for sizes in grouped.values() for group in sizes.values() for job in group]
        found = list(dict.fromkeys(found))
        if found and not (jobs and self._flags.skip_invalid):
            advice = (
                ["Nothing was submitted. --skip-invalid submits the valid jobs."] if jobs else []
            )
            raise UserError(*found, *advice)
        for problem in found:
            self._warn(f"Skipped: {problem}")
        if not jobs:
            raise UserError(
                "No matching job configurations found. `llmb-run list` shows the choices."
            )
        return sorted(jobs, key=lambda job: -job.scale)

    def _expand(self, entry: JobRequest, problems: list[str]) -> Iterator[Job]:
        try:
            recipe, supported_scales = self._resolve(entry.target)
        except UserError as error:
            problems += [entry.at("target") + problem for problem in error.problems]
            return
        pairs = [
            (dtype, scale)
            for dtype, scale in itertools.product(entry.dtypes, entry.scales)
            if self._is_offered(entry, recipe, supported_scales, dtype, scale, problems)
        ]
        choices = {name: self._parsed(entry, recipe, name, problems) for name in entry.params}
        size = supported_scales[0].size
        for values, (dtype, scale) in itertools.product(
            itertools.product(*choices.values()), pairs
        ):
            overrides = dict(zip(choices, values, strict=True))
            try:
                job = self._job(entry, recipe, size, dtype, scale, entry.profile, overrides)
                extra = (
                    [self._job(entry, recipe, size, dtype, scale, True, overrides)]
                    if entry.add_profile
                    else []
                )
            except UserError as error:
                messages = [
                    f"{recipe.key}_{size} {dtype} at scale {scale}: {p}" for p in error.problems
                ]
                for message in messages:
                    if entry.discovered:
                        self._warn(f"Left out {message}")
                    else:
                        problems.append(entry.where + message)
                continue
            yield from [job] * entry.repeats + extra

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
            # Even on a device that has none of the size's listed dtypes.
            for entry in recipe.gpu_config(self._catalog.gpu_type).model_configs:
                if entry.model_size == size.lower():
                    return recipe, [SupportedScales(entry.model_size, "", (), False, ())]
        return recipe, self._catalog.scales_of_size(recipe, size)

    def _is_offered(
        self,
        entry: JobRequest,
        recipe: Recipe,
        supported_scales: list[SupportedScales],
        dtype: str,
        scale: int,
        problems: list[str],
    ) -> bool:
        if self._flags.force:
            return True
        name = f"{recipe.key}_{supported_scales[0].size}"
        of_dtype = [
            o.narrowed(entry.proxy, self._flags.exact_scales)
            for o in supported_scales
            if o.dtype == dtype
        ]
        if not of_dtype:
            dtypes = list(dict.fromkeys(supported.dtype for supported in supported_scales))
            problems.append(
                f"{entry.at('dtypes')}{name} has no dtype '{dtype}' on {self._catalog.gpu_type}."
                f"{suggest(dtype, dtypes)} Its dtypes are: {', '.join(dtypes)}."
            )
            return False
        if not any(supported.allows_by_name(scale) for supported in of_dtype):
            problems.append(
                f"{entry.at('scales')}{name} {dtype} does not run at scale {scale}. Its "
                f"{'proxy ' * entry.proxy}scales are {of_dtype[0].describe_scales()}; --force "
                "allows any."
            )
            return False
        if not any(scale in supported.scales or supported.any_scale for supported in of_dtype):
            self._warn(
                f"{name} {dtype}: scales above {of_dtype[0].scales[-1]} are not listed in its "
                "metadata."
            )
        return True

    def _parsed(
        self, entry: JobRequest, recipe: Recipe, name: str, problems: list[str]
    ) -> list[Any]:
        values = []
        for value in entry.params[name]:
            try:
                values.append(
                    self._native.parse(recipe, name, value)
                    if recipe.native
                    else _exportable(name, value)
                )
            except UserError as error:
                problems += [entry.at(name) + problem for problem in error.problems]
        return values

    def _job(
        self,
        entry: JobRequest,
        recipe: Recipe,
        size: str,
        dtype: str,
        scale: int,
        profile: bool,
        overrides: Mapping[str, Any],
    ) -> Job:
        config = self._cluster.config
        native = None
        if recipe.native:
            native = self._native.plan(recipe, size, dtype, scale, profile, entry.env, overrides)
        elif config.scheduler != "slurm":
            raise UserError(f"an outside recipe needs `scheduler: slurm`, not {config.scheduler}.")
        per_node = self._native.ranks_per_node(scale) if native else self._outside_gpus_per_node()
        return Job(
            recipe=recipe,
            model_size=size,
            dtype=dtype,
            scale=scale,
            profile=profile,
            proxy=entry.proxy,
            env=entry.env,
            overrides=overrides,
            slurm_extras=self._flags.slurm_extras,
            secrets=tuple(config.secrets),
            nodes=per_node and math.ceil(scale / per_node),
            ranks_per_node=per_node and min(scale, per_node),
            native=native,
        )

    def _outside_gpus_per_node(self) -> int | None:
        config = self._cluster.config
        return caller_gpus_per_node() or config.gpus_per_node or config.hardware.per_node


def _exportable(name: str, value: Any) -> Any:
    """An outside recipe's parameter, which reaches it as a variable."""
    try:
        variable_name(name)
    except ValueError as error:
        raise UserError(f"Parameter '{name}' {error}.") from None
    if value is None or isinstance(value, dict):
        raise UserError(f"Parameter '{name}' needs a value.")
    if isinstance(value, list):
        return [_exportable(name, item) for item in value]
    return int(value) if re.fullmatch(r"0|[1-9][0-9]{0,17}", str(value)) else value
