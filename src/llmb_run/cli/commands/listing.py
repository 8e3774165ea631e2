"""`llmb-run list`."""

from itertools import groupby

from llmb_run.cli import options
from llmb_run.cli.context import load_cluster
from llmb_run.cli.output import print_out, table, warn
from llmb_run.config.catalog import Catalog
from llmb_run.config.recipe import Recipe, SupportedScales, size_order
from llmb_run.config.resources import RESOURCE_NAMES
from llmb_run.contract.errors import UserError


def list_workloads(workload: options.Workload = None) -> None:
    """Show the installed workloads, or all about one."""
    catalog = Catalog(load_cluster(), warn)
    if workload:
        recipe, size = catalog.resolve(workload)
        catalog.require_installed(recipe)
        if size:
            catalog.scales_of_size(recipe, size)
        print_out(_summary(recipe, catalog))
        print_out(
            f"  GPU types: {', '.join(recipe.metadata.run.gpu_configs)}\n  Folder: {recipe.folder}"
        )
        if recipe.native:
            print_out(_parameters(recipe, catalog, size))
        return
    if not catalog.installed_keys:
        warn("No workload is installed. Add some with `llmb-install`.")
    print_out(f"Installed workloads on {catalog.gpu_type}:")
    for recipe in catalog.installed():
        try:
            print_out("\n" + _summary(recipe, catalog))
        except UserError as error:
            warn(str(error))


def _summary(recipe: Recipe, catalog: Catalog) -> str:
    description = recipe.metadata.general.description
    lines = [f"{recipe.key}: {description}" if description else recipe.key]
    supported_scales = sorted(
        catalog.supported_scales(recipe), key=lambda o: (o.by_name_only, size_order(o.size))
    )
    if not catalog.discoverable(recipe):
        lines.append(f"  {catalog.unsupported(recipe)}")
    for (size, scales), group in groupby(
        supported_scales, key=lambda supported: (supported.size, _scales(supported))
    ):
        lines.append(
            f"  {size:<8} {', '.join(supported.dtype for supported in group):<22} {scales}"
        )
    return "\n".join(lines)


def _scales(supported: SupportedScales) -> str:
    proxy = (
        f"; proxy scales {', '.join(map(str, supported.proxy_scales))}"
        if supported.proxy_scales
        else ""
    )
    if supported.any_scale and not supported.scales:
        return "fits at no listed scale"
    return f"scales {supported.describe_scales()}{proxy}{'; by name only' if supported.by_name_only else ''}"


def _parameters(recipe: Recipe, catalog: Catalog, size: str | None) -> str:
    first: dict[str, SupportedScales] = {}
    for supported in catalog.supported_scales(recipe):
        if supported.size == size or (size is None and not (supported.by_name_only and first)):
            first.setdefault(supported.size, supported)
    specs = [recipe.smallest_spec(o, catalog.gpu_type, catalog.hardware) for o in first.values()]
    rows = []
    for name, param in recipe.schema.params.items():
        defaults = [
            str(spec.params[name]).lower() if param.type is bool else str(spec.params[name])
            for spec in specs
        ]
        choices = f" ({', '.join(param.choices)})" if param.choices else ""
        rows.append([name, *defaults, param.help + choices])
    header = ["PARAMETER", *(f"{spec.model_size} {spec.dtype}" for spec in specs), "MEANING"]
    variables = [
        f"{variable} ({name})" for variable, name in recipe.schema.environment_params.items()
    ]
    return "\n".join(
        [
            "\nChange these defaults with --set NAME=VALUE:",
            table(header, rows, indent="  "),
            f"\n--set also takes the resources {', '.join(RESOURCE_NAMES)}.",
            *(
                [f"These variables set parameters too: {', '.join(variables)}."]
                if variables
                else []
            ),
        ]
    )
