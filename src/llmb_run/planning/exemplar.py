"""The certification suite: from the recipe tree's exemplar.yaml, or else by rule."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from llmb_run.config.models import Count, Listed, Model, Name, validate
from llmb_run.config.request import JobRequest
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import BUNDLED, Recipe, size_order
from llmb_run.contract.errors import UserError, Warn
from llmb_run.yamlfile import read_yaml

_BUNDLED_SUITE = ("pretrain_gpt3", "pretrain_llama3.1")


class SuiteConfig(Model):
    """How every job of the suite is run."""

    scale: Count = 512
    repeats: Count = 3
    profile: bool = True


class Member(Model):
    """One size of a workload in the suite."""

    dtypes: Annotated[list[Name], Listed, Field(min_length=1)]


class ExemplarFile(Model):
    """exemplar.yaml, which lists the members for each GPU type."""

    config: SuiteConfig = Field(default_factory=SuiteConfig)
    workloads: dict[str, list[dict[str, Member]] | None]


@dataclass(frozen=True)
class _SuiteChoice:
    recipe: Recipe
    size: str
    dtype: str


def exemplar_entries(catalog: Catalog, repeats: int | None, warn: Warn) -> list[JobRequest]:
    """Return the suite's requests. `repeats` replaces the suite's number, if it is given."""
    path = catalog.root / "exemplar.yaml"
    if path.exists():
        config, chosen = _from_file(path, catalog, warn)
    else:
        config = SuiteConfig()
        chosen = _by_rule(catalog, config.scale)
    if missing := sorted({choice.recipe.key for choice in chosen} - set(catalog.installed_keys)):
        raise UserError(
            *(f"Workload '{key}' is not installed on this cluster." for key in missing),
            "The suite needs all of its workloads. Add the missing ones with `llmb-install`.",
        )
    chosen.sort(key=lambda choice: (choice.recipe.key, size_order(choice.size), choice.dtype))
    return [
        JobRequest(
            f"{choice.recipe.key}_{choice.size}",
            [choice.dtype],
            [config.scale],
            repeats or config.repeats,
            config.profile,
        )
        for choice in chosen
    ]


def _by_rule(catalog: Catalog, scale: int) -> list[_SuiteChoice]:
    """Choose every pretraining size and dtype that lists the scale."""
    # Any other bundled workload takes part only if it is installed. With an outside recipe tree,
    # that goes for all bundled workloads.
    required = _BUNDLED_SUITE if catalog.root == BUNDLED else ()
    candidates = [
        recipe
        for recipe in catalog.readable(list(catalog.recipes.values()))
        if recipe.key in (*catalog.installed_keys, *required) or not recipe.bundled
    ]
    chosen = [
        _SuiteChoice(recipe, supported.size, supported.dtype)
        for recipe in candidates
        for supported in catalog.discoverable(recipe)
        if recipe.metadata.general.workload_type == "pretrain" and scale in supported.scales
    ]
    if not chosen:
        raise UserError(f"No pretrain workload lists scale {scale} for {catalog.gpu_type}.")
    return chosen


def _from_file(path: Path, catalog: Catalog, warn: Warn) -> tuple[SuiteConfig, list[_SuiteChoice]]:
    data = read_yaml(path)
    suite = validate(ExemplarFile, data, path, warn)
    gpu = catalog.gpu_type
    if not (members := suite.workloads.get(gpu)):
        raise UserError(
            f"{path}:{data.lines['workloads']}: no workloads for {gpu}. Add a `{gpu}:` list."
        )
    chosen: list[_SuiteChoice] = []
    problems = []
    seen = set()
    for index, item in enumerate(members):
        for name, member in item.items():
            try:
                if name.lower() in seen:
                    raise UserError(f"{name} is listed twice. Keep one.")
                seen.add(name.lower())
                chosen += [
                    _listed(catalog, name, dtype, suite.config.scale)
                    for dtype in dict.fromkeys(member.dtypes)
                ]
            except UserError as error:
                problems.append(f"{path}:{data['workloads'][gpu].lines[index]}: {error}")
    if problems:
        raise UserError(*problems)
    return suite.config, chosen


def _listed(catalog: Catalog, name: str, dtype: str, scale: int) -> _SuiteChoice:
    recipe, size = catalog.resolve(name)
    for supported in catalog.scales_of_size(recipe, size or ""):
        if supported.dtype == dtype and scale in supported.scales:
            return _SuiteChoice(recipe, supported.size, dtype)
    raise UserError(
        f"{name} does not list {dtype} at scale {scale} on {catalog.gpu_type}. Remove it or change "
        "the scale."
    )
