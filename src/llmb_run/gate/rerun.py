"""`submit --baseline`: planning a baseline's jobs again, even if the defaults have changed."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.models import variable_name
from llmb_run.config.placement import Options, Placement
from llmb_run.config.request import JobRequest
from llmb_run.config.resources import RESOURCE_NAMES
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, Warn, ignore, suggest
from llmb_run.contract.kinds.registry import core_default
from llmb_run.contract.model.recomputation import without_implied_count
from llmb_run.contract.records import upgrade
from llmb_run.contract.secrets.masking import MASK, masked_value
from llmb_run.gate.baseline import Reference
from llmb_run.gate.baseline_reader import load_baseline
from llmb_run.jobs.secrets import secret_param, secret_variables
from llmb_run.planning.allocation import allocate, ranks_per_node
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import PLACEMENT_OPTIONS, Job
from llmb_run.planning.native import NativePlanner
from llmb_run.planning.planner import Planner, parse_param, parse_resource
from llmb_run.planning.selection import Selection
from llmb_run.report.filters import Filter

_Values = dict[str, object]


def plan_baseline(
    cluster: Cluster, path: Path, selection: Selection, flags: Flags, warn: Warn
) -> list[Job]:
    """Return a job for each selected configuration of the baseline, the largest first."""
    _refuse_flags_that_choose_jobs(selection, flags)
    catalog = Catalog(cluster, warn)
    requester = _Requester(cluster, catalog, flags, warn)
    requests: dict[str, JobRequest] = {}
    problems: list[str] = []
    for number, reference in _selected(path, selection, warn):
        where = f"{path}: configuration {number}: "
        try:
            request = requester.request(reference)
        except UserError as error:
            problems += [f"{where}{_label(reference)}: {problem}" for problem in error.problems]
        else:
            # Two that differ only in their device or their results are the same job here.
            requests.setdefault(repr(request), replace(request, where=where))
    return Planner(cluster, catalog, flags, warn).plan(list(requests.values()), problems)


def _refuse_flags_that_choose_jobs(selection: Selection, flags: Flags) -> None:
    given = {
        "-f": selection.file is not None,
        "--max-scale": selection.max_scale is not None,
        "--min-scale": selection.min_scale,
        "--proxy": flags.proxy,
    }
    for flag, is_given in given.items():
        if is_given:
            raise UserError(
                f"{flag} conflicts with --baseline, which says what to run. Narrow it with -w, "
                "-s, -d and --scale."
            )


def _selected(path: Path, selection: Selection, warn: Warn) -> list[tuple[int, Reference]]:
    """Return the configurations that match -w, -s, -d and --scale, each with its position."""
    chosen = Filter(
        workloads=selection.workloads or None,
        model_sizes=[selection.size] if selection.size else None,
        dtypes=selection.dtypes or None,
        scales=selection.scales or None,
    )
    baseline = load_baseline(path, warn, chosen)
    kept = [
        (number, reference)
        for number, reference in enumerate(baseline.configurations, 1)
        if chosen.admits(reference.identity)
    ]
    if not kept:
        raise UserError(f"No configuration of {path} matches the filters. Loosen them.")
    one_by_one = [
        *((f"-w {name}", Filter(workloads=[name])) for name in selection.workloads),
        *((f"-d {dtype}", Filter(dtypes=[dtype])) for dtype in selection.dtypes),
        *((f"--scale {scale}", Filter(scales=[scale])) for scale in selection.scales),
    ]
    for flag, single in one_by_one:
        if not any(single.admits(reference.identity) for _, reference in kept):
            warn(f"{flag} selects no configuration of {path}.")
    return kept


def _label(reference: Reference) -> str:
    name = f"{reference.workload}_{reference.model_size}"
    return f"{name} {reference.dtype} at scale {reference.scale}"


class _Requester:
    """Builds the request that reproduces a configuration with the current workloads and config."""

    def __init__(self, cluster: Cluster, catalog: Catalog, flags: Flags, warn: Warn) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._flags = flags
        self._warn = warn
        # Only used to try settings. The real planner warns about the final ones.
        self._trials = NativePlanner(cluster, flags, warn=ignore)

    def request(self, reference: Reference) -> JobRequest:
        target = f"{reference.workload}_{reference.model_size}"
        recipe, _ = self._catalog.resolve(target)
        if not self._flags.force:
            self._catalog.scales_of_size(recipe, reference.model_size)  # raises if it has none
        resources, placement = _resources_and_placement(reference)
        env = self._variables(reference, recipe)
        if recipe.native:
            wanted = _native_params(reference, recipe) | resources
            overrides = self._overrides(reference, recipe, env, wanted)
        elif resources:
            names = ", ".join(resources)
            raise UserError(f"an outside recipe sets its own {names}. Remove it from the baseline.")
        else:
            wanted = _stated_params(reference, recipe)
            overrides = wanted
        self._check_nodes(reference, recipe)
        self._warn_about_differences(reference, recipe, wanted, placement)
        return JobRequest(
            target,
            [reference.dtype],
            [reference.scale],
            proxy=reference.proxy,
            env=env,
            params={
                name: [self._unmasked_param(name, value, recipe)]
                for name, value in overrides.items()
                if name not in self._set_by_flags(recipe)
            },
            placement=Placement.of(placement),
        )

    def _variables(self, reference: Reference, recipe: Recipe) -> dict[str, str]:
        env = {}
        for name, value in reference.env.items():
            try:
                variable_name(name)
            except ValueError as error:
                raise UserError(f"'{name}' {error}.") from None
            env[name] = value
            if MASK in value:
                env |= secret_variables([name], self._cluster, recipe.key, self._flags.env)
                self._check_secret(name, value, env[name])
        return env

    def _unmasked_param(self, name: str, stored: object, recipe: Recipe) -> object:
        if MASK not in str(stored):
            return stored
        value = secret_param(name, self._cluster, recipe.key, self._flags.env)
        self._check_secret(name, stored, value)
        return value

    def _check_secret(self, name: str, stored: object, value: str) -> None:
        """Refuse a secret that would now be stored unmasked. Warn if its visible part changed."""
        shown = masked_value(name, value, self._cluster.config.secrets)
        if stored == MASK and shown != MASK and not re.search(upgrade.NAMES_ONCE_MASKED, name):
            raise UserError(
                f"{name} was a secret. List it under `secrets` in {self._cluster.path}."
            )
        if shown != stored:
            self._warn(f"{name} was {stored} in the baseline, and is {shown} now.")

    def _overrides(
        self, reference: Reference, recipe: Recipe, env: Mapping[str, str], wanted: _Values
    ) -> _Values:
        """Return the baseline's overrides, plus one for each setting whose default has changed.

        Overriding everything would give the same job, but an unreadable label.
        """
        named = reference.params if reference.is_hand_written else {}
        overrides = {
            name: value
            for name, value in wanted.items()
            if name in reference.overrides or name in named
        }
        # One setting may change the defaults of others, so this takes a few rounds.
        while True:
            now = self._settings(reference, recipe, env, overrides)
            differing = {
                name: value
                for name, value in wanted.items()
                if value not in (now[name], masked_value(name, now[name]))
            }
            if not differing:
                return overrides
            if differing.keys() <= overrides.keys():
                raise UserError(
                    f"{', '.join(differing)} cannot be set to its value in the baseline."
                )
            overrides |= differing

    def _settings(
        self, reference: Reference, recipe: Recipe, env: Mapping[str, str], overrides: _Values
    ) -> _Values:
        """Return the parameters and resources that the job would have with these overrides."""
        size = reference.model_size
        scale = reference.scale
        params = self._trials.params(recipe, size, reference.dtype, scale, env, overrides)
        ranks = ranks_per_node(self._cluster, scale)
        allocation = allocate(self._cluster, recipe, size, ranks, overrides)
        return {**overrides, **params, **vars(allocation)}

    def _set_by_flags(self, recipe: Recipe) -> set[str]:
        """Return the parameters that were given with --set, or with --env through a variable."""
        names = set(self._flags.params)
        if recipe.native:
            variables = recipe.schema.environment_params
            given = [*self._flags.env, *self._flags.env_sweeps]
            names.update(variables[name] for name in given if name in variables)
        return names

    def _check_nodes(self, reference: Reference, recipe: Recipe) -> None:
        before = (reference.resources or {}).get("nodes")
        if recipe.native:
            per_node: int | None = ranks_per_node(self._cluster, reference.scale)
        else:
            per_node = node_size.for_outside_recipes(self._cluster)
        if before is None or per_node is None:
            return
        now = math.ceil(reference.scale / per_node)
        if str(before) == str(now):
            return
        text = f"it ran on {before} node(s), but would need {now} here."
        if not self._flags.force:
            raise UserError(f"{text} Check gpus_per_node; --force submits it anyway.")
        self._warn(f"{_label(reference)}: {text}")

    def _warn_about_differences(
        self, reference: Reference, recipe: Recipe, wanted: _Values, placement: Options
    ) -> None:
        """Warn if the device or the user's flags make the job differ from the baseline's."""
        gpu_type = self._cluster.config.gpu_type
        if reference.gpu_type and reference.gpu_type.lower() != gpu_type:
            self._warn(
                f"The baseline ran on {reference.gpu_type}, but these jobs are for {gpu_type}."
            )
        changed = []
        for name, values in self._flags.params.items():
            if name in wanted and MASK not in str(wanted[name]):
                typed = [parse_param(recipe, name, value) for value in values]
                if any(value != wanted[name] for value in typed):
                    changed.append(name)
        if reference.resources is not None:
            for name, value in self._flags.placement.as_options().items():
                if name in PLACEMENT_OPTIONS and (name, value) not in placement.items():
                    changed.append(name)
        if changed:
            self._warn(
                f"{_label(reference)}: your flags change {', '.join(changed)}, so `compare` may "
                "not match it with the baseline."
            )


def _stated_params(reference: Reference, recipe: Recipe) -> _Values:
    stated = reference.overrides | reference.params | reference.checkpoint_params
    if reference.is_hand_written and recipe.native:
        declared = {name.lower(): name for name in (*recipe.schema.params, *RESOURCE_NAMES)}
        stated = {declared.get(name.lower(), name): value for name, value in stated.items()}
    return {name: parse_param(recipe, name, value) for name, value in stated.items()}


def _native_params(reference: Reference, recipe: Recipe) -> _Values:
    """Return every parameter that the baseline's runs used, or those that a person wrote."""
    schema = recipe.schema
    params = _stated_params(reference, recipe)
    if not reference.is_hand_written:
        for name, declared in schema.kind.params.declared().items():
            # A workload may have a parameter of its own by the same name.
            if declared.changes_work and schema.params[name] == declared:
                params.setdefault(name, core_default(name))
    return without_implied_count(params)


def _resources_and_placement(reference: Reference) -> tuple[_Values, Options]:
    """Split what the runs requested into our resources and sbatch's options."""
    resources: _Values = {}
    placement: Options = {}
    for name, value in (reference.resources or {}).items():
        # sbatch's --exclusive has the same name as our resource, but different values.
        is_option = name == "exclusive" and value in (None, "user", "mcs", "topo")
        if name in RESOURCE_NAMES and not is_option:
            resources[name] = parse_resource(name, value)
        elif name in PLACEMENT_OPTIONS:
            placement[name] = None if value is None else str(value)
        elif name != "nodes":
            hint = suggest(name, [*RESOURCE_NAMES, *PLACEMENT_OPTIONS])
            raise UserError(f"unknown resource '{name}'.{hint}")
    return resources, placement
