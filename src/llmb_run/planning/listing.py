"""Describing the installed workloads."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import Recipe, SupportedScales, size_order
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.secrets.masking import masked_value


@dataclass(frozen=True)
class SizeInfo:
    """The scales at which one size of a workload runs in one dtype, on this cluster."""

    model_size: str
    dtype: str
    scales: list[int]
    # If False, it also runs at scales above the listed ones.
    exact_scales: bool
    proxy_scales: list[int]
    # If True, it runs only when the size is asked for.
    by_name_only: bool


@dataclass(frozen=True)
class Default:
    """A parameter's default for one size, in its first dtype and at its smallest scale."""

    model_size: str
    dtype: str
    value: str | int | float | bool


@dataclass(frozen=True)
class ParameterInfo:
    """A parameter that `--set` takes."""

    name: str
    type: str
    help: str
    choices: list[str]
    # The environment variables that also set it.
    variables: list[str]
    defaults: list[Default]


@dataclass(frozen=True)
class WorkloadInfo:
    """A workload, as this cluster can run it."""

    workload: str
    description: str | None
    # False for an outside recipe.
    native: bool
    folder: Path
    gpu_types: list[str]
    # If no size runs here without being named, the reason.
    unsupported: str | None
    sizes: list[SizeInfo]
    # Only for a native workload that was asked for by name.
    parameters: list[ParameterInfo] = field(default_factory=list)


def installed_workloads(catalog: Catalog, warn: Warn) -> list[WorkloadInfo]:
    """Return every installed workload that can be read, without its parameters."""
    if not catalog.installed_keys:
        warn("No workload is installed. Add some with `llmb-install`.")
    found = []
    for recipe in catalog.installed():
        try:
            found.append(_summary(recipe, catalog))
        except UserError as error:
            warn(str(error))
    return found


def named_workload(catalog: Catalog, name: str) -> WorkloadInfo:
    """Return the workload named KEY or KEY_SIZE, with its parameters."""
    recipe, size = catalog.resolve(name)
    catalog.require_installed(recipe)
    if size:
        candidates = catalog.scales_of_size(recipe, size)
    else:
        everything = catalog.supported_scales(recipe)
        candidates = [item for item in everything if not item.by_name_only] or everything[:1]
    summary = _summary(recipe, catalog)
    if not recipe.native:
        return summary
    return replace(summary, parameters=_parameters(recipe, catalog, candidates))


def _summary(recipe: Recipe, catalog: Catalog) -> WorkloadInfo:
    supported = sorted(
        catalog.supported_scales(recipe),
        key=lambda item: (item.by_name_only, size_order(item.size)),
    )
    return WorkloadInfo(
        workload=recipe.key,
        description=recipe.metadata.general.description,
        native=recipe.native,
        folder=recipe.folder,
        gpu_types=list(recipe.metadata.run.gpu_configs),
        unsupported=None if catalog.when_named(recipe) else catalog.unsupported(recipe),
        sizes=[
            SizeInfo(
                model_size=item.size,
                dtype=item.dtype,
                scales=list(item.scales),
                exact_scales=item.exact,
                proxy_scales=list(item.proxy_scales),
                by_name_only=item.by_name_only,
            )
            for item in supported
        ],
    )


def _parameters(
    recipe: Recipe, catalog: Catalog, candidates: list[SupportedScales]
) -> list[ParameterInfo]:
    first_of_size: dict[str, SupportedScales] = {}
    for item in candidates:
        first_of_size.setdefault(item.size, item)
    specs = [
        recipe.smallest_spec(item, catalog.gpu_type, catalog.hardware)
        for item in first_of_size.values()
    ]
    variables = recipe.schema.environment_params
    return [
        ParameterInfo(
            name=name,
            type=param.type.__name__,
            help=param.help,
            choices=list(param.choices),
            variables=[variable for variable, target in variables.items() if target == name],
            defaults=[
                Default(spec.model_size, spec.dtype, masked_value(name, spec.params[name]))
                for spec in specs
            ],
        )
        for name, param in recipe.schema.params.items()
    ]
