"""Choosing jobs by flags: one explicit configuration, a list of targets, or all that fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmb_run.config.catalog import Catalog
from llmb_run.config.jobfile import read_job_file
from llmb_run.config.models import Warn, as_list
from llmb_run.config.recipe import Recipe, SupportedScales
from llmb_run.config.request import JobRequest
from llmb_run.contract.errors import UserError, suggest
from llmb_run.planning.flags import Flags

_DISCOVERED_TYPES = ("pretrain", "finetune")


@dataclass(frozen=True)
class Selection:
    workloads: Sequence[str] = ()
    size: str | None = None
    dtypes: Sequence[str] = ()
    scales: Sequence[int] = ()
    max_scale: int | None = None
    min_scale: bool = False
    file: Path | None = None

    def is_empty(self) -> bool:
        return not any(vars(self).values())

    def check(self) -> None:
        bounded = self.max_scale is not None or self.min_scale
        if not (self.scales or bounded or self.file):
            raise UserError(
                "Say which scales to run: --scale, --max-scale, --min-scale or -f FILE."
            )
        if self.scales and bounded:
            raise UserError("--scale conflicts with --max-scale and --min-scale. Keep one.")
        if self.file and (bounded or self.workloads or self.size):
            raise UserError("-f conflicts with -w, -s, --max-scale and --min-scale. Keep one.")
        if self.size and len(self.workloads) != 1:
            raise UserError("-s needs exactly one -w. For several, write -w KEY_SIZE,KEY_SIZE.")


def parse_names(text: str | None) -> list[str]:
    return list(dict.fromkeys(as_list(text or "")))


def parse_scales(text: str | None) -> list[int]:
    scales = as_list(text or "")
    if not all(scale.isdecimal() and 0 < len(scale.lstrip("0")) < 10 for scale in scales):
        raise UserError(f"--scale takes whole numbers from 1, such as 8 or 8,16, not '{text}'.")
    return [int(scale) for scale in scales]


def select(
    selection: Selection, flags: Flags, catalog: Catalog, warn: Warn
) -> tuple[list[JobRequest], list[str]]:
    """The entries that the flags or the file ask for, and the problems with the rest."""
    selection.check()
    if selection.file:
        return _from_file(selection, selection.file, catalog, warn)
    targets, problems = list[tuple[Recipe, str | None]](), list[str]()
    for name in selection.workloads:
        try:
            targets.append(_target(name, selection.size, catalog))
        except UserError as error:
            problems += error.problems
    if problems and not targets:
        raise UserError(*problems)
    if flags.force:
        return [_forced(selection, targets)], problems
    if len(selection.workloads) == 1 and targets[0][1] and selection.scales:
        return _explicit(selection, flags, catalog, targets[0][0], targets[0][1], warn), problems
    if not selection.workloads:
        installed = catalog.installed()
        targets = [
            (r, None) for r in installed if r.metadata.general.workload_type in _DISCOVERED_TYPES
        ]
    entries = list(_discover(selection, flags, catalog, targets, problems, warn))
    for dtype in selection.dtypes:
        if entries and not any(dtype in entry.dtypes for entry in entries):
            warn(f"No job has dtype {dtype}.")
    return entries, problems


def _from_file(
    selection: Selection, file: Path, catalog: Catalog, warn: Warn
) -> tuple[list[JobRequest], list[str]]:
    entries, problems = read_job_file(file, warn)
    kept = [
        replace(
            entry,
            dtypes=[d for d in entry.dtypes if not selection.dtypes or d in selection.dtypes],
            scales=[s for s in entry.scales if not selection.scales or s in selection.scales],
        )
        for entry in entries
    ]
    if left_out := sum(e.job_count() for e in entries) - sum(e.job_count() for e in kept):
        warn(f"Left out {left_out} job(s) of {file} that --dtype or --scale does not name.")
    return [entry for entry in kept if entry.job_count()], problems


def _target(name: str, size_flag: str | None, catalog: Catalog) -> tuple[Recipe, str | None]:
    try:
        recipe, size = catalog.resolve(name)
    except UserError:
        # Again with the size, so that the message names all that was asked for.
        recipe, size = catalog.resolve(f"{name}_{size_flag}" if size_flag else name)
    if size and size_flag and size.lower() != size_flag.lower():
        raise UserError(f"-w {name} and -s {size_flag} name different sizes. Keep one.")
    catalog.require_installed(recipe)
    return recipe, size or size_flag


def _forced(selection: Selection, targets: list[tuple[Recipe, str | None]]) -> JobRequest:
    single = len(selection.workloads) == len(selection.dtypes) == len(selection.scales) == 1
    if not single or not targets[0][1]:
        raise UserError("--force takes exactly one workload, size, dtype and scale, or -f FILE.")
    return JobRequest(f"{targets[0][0].key}_{targets[0][1]}", selection.dtypes, selection.scales)


def _explicit(
    selection: Selection, flags: Flags, catalog: Catalog, recipe: Recipe, size: str, warn: Warn
) -> list[JobRequest]:
    """Every combination was asked for by name, so the planner refuses those that are invalid."""
    target = f"{recipe.key}_{size}"
    supported_scales = [
        o.narrowed(flags.proxy, flags.exact_scales) for o in catalog.scales_of_size(recipe, size)
    ]
    listed = list(dict.fromkeys(supported.dtype for supported in supported_scales))
    if selection.dtypes:
        dtypes = sorted(
            selection.dtypes, key=lambda d: listed.index(d) if d in listed else len(listed)
        )
        return [JobRequest(target, dtypes, selection.scales)]
    entries = []
    for supported in supported_scales:
        for scale in selection.scales:
            is_elsewhere = any(other.allows_by_name(scale) for other in supported_scales)
            if supported.allows_by_name(scale) or not is_elsewhere:
                entries.append(JobRequest(target, [supported.dtype], [scale]))
            else:
                warn(
                    f"Left out {target} {supported.dtype}: its scales are {supported.describe_scales()}."
                )
    return entries


def _discover(
    selection: Selection,
    flags: Flags,
    catalog: Catalog,
    targets: list[tuple[Recipe, str | None]],
    problems: list[str],
    warn: Warn,
) -> Iterator[JobRequest]:
    seen: set[tuple[str, SupportedScales]] = set()
    for recipe, size in targets:
        supported_scales = catalog.discoverable(recipe)
        if size and catalog.supported_scales(recipe):
            try:
                supported_scales = catalog.scales_of_size(recipe, size)
            except UserError as error:
                problems += error.problems
                continue
        if not supported_scales:
            (problems.append if len(selection.workloads) == 1 else warn)(
                catalog.unsupported(recipe)
            )
        dtypes = list(dict.fromkeys(supported.dtype for supported in supported_scales))
        if supported_scales and selection.dtypes and not set(dtypes) & set(selection.dtypes):
            hint = suggest(selection.dtypes[0], dtypes) if selection.workloads else ""
            warn(f"Left out {recipe.key}: its dtypes are {', '.join(dtypes)}.{hint}")
        for supported in supported_scales:
            if (recipe.key, supported) in seen or (
                selection.dtypes and supported.dtype not in selection.dtypes
            ):
                continue
            seen.add((recipe.key, supported))
            target, supported = (
                f"{recipe.key}_{supported.size}",
                supported.narrowed(flags.proxy, flags.exact_scales),
            )
            scales = _scales(supported, selection, is_named=bool(size))
            if missed := [str(scale) for scale in selection.scales if scale not in scales]:
                warn(
                    f"Left out {target} {supported.dtype} at {', '.join(missed)}: its scales are "
                    f"{supported.describe_scales()}."
                )
            elif not scales:
                warn(
                    f"Left out {target} {supported.dtype}: its {'proxy ' * flags.proxy}scales are "
                    f"{supported.describe_scales()}."
                )
            if scales:
                yield JobRequest(target, [supported.dtype], scales, discovered=True)


def _scales(supported: SupportedScales, selection: Selection, is_named: bool) -> list[int]:
    if selection.scales and selection.workloads:
        # Of a workload named without a size, each size runs from its smallest listed scale on.
        smallest = 1 if is_named else min(supported.scales, default=math.inf)
        return [s for s in selection.scales if s >= smallest and supported.allows_by_name(s)]
    if selection.scales:
        return [scale for scale in selection.scales if supported.allows(scale)]
    limit = selection.max_scale
    listed = [scale for scale in supported.scales if limit is None or scale <= limit]
    if selection.min_scale or limit is None:
        return listed[:1]
    powers = (1 << exponent for exponent in range(limit.bit_length()))
    return listed + [power for power in powers if supported.allows(power) and power not in listed]
