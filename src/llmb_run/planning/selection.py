"""Choosing jobs by flags: one explicit configuration, a list of targets, or all that fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from llmb_run.config.request import JobRequest
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import Recipe, SupportedScales
from llmb_run.contract.errors import UserError, Warn, suggest
from llmb_run.contract.text import as_list
from llmb_run.planning.flags import Flags

_DISCOVERED_TYPES = ("pretrain", "finetune")


@dataclass(frozen=True)
class Selection:
    """The flags that say which jobs to run."""

    workloads: Sequence[str] = ()
    size: str | None = None
    dtypes: Sequence[str] = ()
    scales: Sequence[int] = ()
    max_scale: int | None = None
    min_scale: bool = False
    file: Path | None = None
    baseline: Path | None = None

    @classmethod
    def parse(
        cls, workload: str | None, size: str | None, dtype: str | None, scale: str | None
    ) -> "Selection":
        """Read -w, -s, -d and --scale."""
        return cls(
            workloads=parse_names(workload),
            size=size.strip() if size else None,
            dtypes=parse_names(dtype.lower() if dtype else None),
            scales=parse_scales(scale),
        )

    def is_empty(self) -> bool:
        return not any(vars(self).values())

    def check(self) -> None:
        """Raise UserError if the flags conflict, or name no scale."""
        bounded = self.max_scale is not None or self.min_scale
        if not (self.scales or bounded or self.file):
            raise UserError(
                "Say which scales to run with --scale, --max-scale, --min-scale or -f FILE."
            )
        if self.scales and bounded:
            raise UserError("--scale conflicts with --max-scale and --min-scale. Keep one.")
        if self.file and (bounded or self.workloads or self.size):
            raise UserError("-f conflicts with -w, -s, --max-scale and --min-scale. Keep one.")
        if self.size and len(self.workloads) != 1:
            raise UserError("-s needs exactly one -w. For several, write -w KEY_SIZE,KEY_SIZE.")


class _Target(NamedTuple):
    recipe: Recipe
    # None stands for all of its sizes.
    size: str | None


def parse_names(text: str | None) -> list[str]:
    """Split a flag's value at its commas, without repeats."""
    return list(dict.fromkeys(as_list(text or "")))


def parse_scales(text: str | None) -> list[int]:
    """Parse the value of --scale."""
    scales = as_list(text or "")
    if not all(scale.isdecimal() and 0 < len(scale.lstrip("0")) < 10 for scale in scales):
        raise UserError(f"--scale takes whole numbers from 1, such as 8 or 8,16, not '{text}'.")
    return [int(scale) for scale in scales]


def select(
    selection: Selection, flags: Flags, catalog: Catalog, warn: Warn
) -> tuple[list[JobRequest], list[str]]:
    """Return the requests that the flags or the job file make, and the problems with the rest."""
    selection.check()
    if selection.file:
        return _from_file(selection, selection.file, warn)
    targets = []
    problems: list[str] = []
    for name in selection.workloads:
        try:
            targets.append(_resolve(name, selection.size, catalog))
        except UserError as error:
            problems += error.problems
    if problems and not targets:
        raise UserError(*problems)
    if flags.force:
        return [_forced(selection, targets)], problems
    if len(selection.workloads) == 1 and targets[0].size and selection.scales:
        recipe = targets[0].recipe
        return _explicit(selection, flags, catalog, recipe, targets[0].size, warn), problems
    if not selection.workloads:
        targets = [
            _Target(recipe, None)
            for recipe in catalog.installed()
            if recipe.metadata.general.workload_type in _DISCOVERED_TYPES
            and not recipe.own_model_size()
        ]
    requests = list(_discover(selection, flags, catalog, targets, problems, warn))
    for dtype in selection.dtypes:
        if requests and not any(dtype in request.dtypes for request in requests):
            warn(f"No job has dtype {dtype}.")
    return requests, problems


def _from_file(selection: Selection, file: Path, warn: Warn) -> tuple[list[JobRequest], list[str]]:
    """Read the job file, and keep the jobs that --dtype and --scale allow."""
    from llmb_run.config.jobfile import read_job_file  # its models would slow other dry runs

    requests, problems = read_job_file(file, warn)
    kept = []
    left_out = 0
    for request in requests:
        narrowed = request
        if selection.dtypes:
            dtypes = [dtype for dtype in request.dtypes if dtype in selection.dtypes]
            narrowed = replace(narrowed, dtypes=dtypes)
        if selection.scales:
            scales = [scale for scale in request.scales if scale in selection.scales]
            narrowed = replace(narrowed, scales=scales)
        left_out += request.job_count() - narrowed.job_count()
        if narrowed.job_count():
            kept.append(narrowed)
    if left_out:
        warn(f"Left out {left_out} job(s) of {file} that do not match --dtype or --scale.")
    return kept, problems


def _resolve(name: str, size_flag: str | None, catalog: Catalog) -> _Target:
    try:
        recipe, size = catalog.resolve(name)
    except UserError:
        # Again with the size, so that the message names all that was asked for.
        recipe, size = catalog.resolve(f"{name}_{size_flag}" if size_flag else name)
    if size and size_flag and size.lower() != size_flag.lower():
        raise UserError(f"-w {name} and -s {size_flag} name different sizes. Keep one.")
    catalog.require_installed(recipe)
    return _Target(recipe, size or size_flag or recipe.own_model_size())


def _forced(selection: Selection, targets: Sequence[_Target]) -> JobRequest:
    is_single = len(selection.workloads) == len(selection.dtypes) == len(selection.scales) == 1
    if not is_single or not targets[0].size:
        raise UserError("--force takes exactly one workload, size, dtype and scale, or -f FILE.")
    [target] = targets
    return JobRequest(f"{target.recipe.key}_{target.size}", selection.dtypes, selection.scales)


def _explicit(
    selection: Selection, flags: Flags, catalog: Catalog, recipe: Recipe, size: str, warn: Warn
) -> list[JobRequest]:
    """Request one size at the named scales. The planner refuses those that are invalid."""
    name = f"{recipe.key}_{size}"
    supported_scales = [
        supported.narrowed(flags.proxy, flags.exact_scales)
        for supported in catalog.scales_of_size(recipe, size)
    ]
    if selection.dtypes:
        # In the metadata's order, and then any that it does not list.
        listed = _dtypes_of(supported_scales)
        dtypes = [dtype for dtype in listed if dtype in selection.dtypes]
        dtypes += [dtype for dtype in selection.dtypes if dtype not in listed]
        return [JobRequest(name, dtypes, selection.scales)]
    requests = []
    for supported in _unless_named(supported_scales, recipe):
        for scale in selection.scales:
            some_dtype_allows = any(other.allows_by_name(scale) for other in supported_scales)
            if supported.allows_by_name(scale) or not some_dtype_allows:
                requests.append(JobRequest(name, [supported.dtype], [scale]))
            else:
                scales = supported.describe_scales()
                warn(f"Left out {name} {supported.dtype}: its scales are {scales}.")
    return requests


def _discover(
    selection: Selection,
    flags: Flags,
    catalog: Catalog,
    targets: Sequence[_Target],
    problems: list[str],
    warn: Warn,
) -> Iterator[JobRequest]:
    """Request each size and dtype of the targets at those of its scales that the flags allow."""
    seen: set[tuple[str, SupportedScales]] = set()
    for target in targets:
        key = target.recipe.key
        for supported in _candidates(selection, catalog, target, problems, warn):
            if (key, supported) in seen:
                continue
            seen.add((key, supported))
            name = f"{key}_{supported.size}"
            allowed = supported.narrowed(flags.proxy, flags.exact_scales)
            scales = _scales(allowed, selection, has_named_size=bool(target.size))
            if missed := [str(scale) for scale in selection.scales if scale not in scales]:
                warn(
                    f"Left out {name} {allowed.dtype} at {', '.join(missed)}: its scales are "
                    f"{allowed.describe_scales()}."
                )
            elif not scales:
                kind = "proxy scales" if flags.proxy else "scales"
                warn(
                    f"Left out {name} {allowed.dtype}: its {kind} are {allowed.describe_scales()}."
                )
            if scales:
                limit = (selection.max_scale or math.inf) if selection.min_scale else 0
                yield JobRequest(name, [allowed.dtype], scales, discovered=True, may_grow_to=limit)


def _candidates(
    selection: Selection, catalog: Catalog, target: _Target, problems: list[str], warn: Warn
) -> list[SupportedScales]:
    """Return the target's sizes in the selected dtypes. If it has none, say why."""
    recipe = target.recipe
    if target.size and catalog.supported_scales(recipe):
        try:
            supported_scales = catalog.scales_of_size(recipe, target.size)
        except UserError as error:
            problems += error.problems
            return []
    else:
        choose = catalog.when_named if selection.workloads else catalog.discoverable
        supported_scales = choose(recipe)
    if not supported_scales:
        if len(selection.workloads) == 1:
            problems.append(catalog.unsupported(recipe))
        elif not catalog.when_named(recipe):
            warn(catalog.unsupported(recipe))
        return []
    if not selection.dtypes:
        return _unless_named(supported_scales, recipe)
    selected = [supported for supported in supported_scales if supported.dtype in selection.dtypes]
    if not selected:
        dtypes = _dtypes_of(supported_scales)
        hint = suggest(selection.dtypes[0], dtypes) if selection.workloads else ""
        warn(f"Left out {recipe.key}: its dtypes are {', '.join(dtypes)}.{hint}")
    return selected


def _unless_named(supported_scales: list[SupportedScales], recipe: Recipe) -> list[SupportedScales]:
    """Return the dtypes to run without --dtype. A user's own model only gets the first."""
    return supported_scales[:1] if recipe.own_model_size() else supported_scales


def _dtypes_of(supported_scales: Sequence[SupportedScales]) -> list[str]:
    return list(dict.fromkeys(supported.dtype for supported in supported_scales))


def _scales(supported: SupportedScales, selection: Selection, has_named_size: bool) -> list[int]:
    """Return the scales at which to run one size in one dtype."""
    if selection.scales and selection.workloads:
        # If a workload is named without a size, each size runs only from its smallest listed scale
        # up.
        smallest = 1 if has_named_size else min(supported.scales, default=math.inf)
        return [
            scale
            for scale in selection.scales
            if scale >= smallest and supported.allows_by_name(scale)
        ]
    if selection.scales:
        return [scale for scale in selection.scales if supported.allows(scale)]
    limit = selection.max_scale
    listed = [scale for scale in supported.scales if limit is None or scale <= limit]
    if selection.min_scale or limit is None:
        return listed[:1]
    powers_of_two = [2**exponent for exponent in range(limit.bit_length())]
    return listed + [
        scale for scale in powers_of_two if supported.allows(scale) and scale not in listed
    ]
