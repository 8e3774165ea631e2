"""`llmb-run list`."""

from itertools import groupby

from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.terminal.output import print_json, print_out, table, warn
from llmb_run.config.resources import RESOURCE_NAMES
from llmb_run.config.workload.catalog import Catalog
from llmb_run.planning.listing import SizeInfo, WorkloadInfo, installed_workloads, named_workload

_FAMILIES = ("pretrain", "inference", "microbenchmark", "finetune")


def list_workloads(workload: options.Workload = None, as_json: options.AsJson = False) -> None:
    """List the installed workloads.

    With -w, show one workload and its parameters.
    """
    catalog = Catalog(load_cluster(), warn)
    found = [named_workload(catalog, workload)] if workload else installed_workloads(catalog, warn)
    if as_json:
        print_json(found)
    elif workload:
        [info] = found
        print_out(_summary(info))
        print_out(f"  GPU types: {', '.join(info.gpu_types)}\n  Folder: {info.folder}")
        if info.native:
            print_out(_parameters(info))
    else:
        heading = f"Installed workloads on {catalog.gpu_type}:"
        found.sort(key=_place_in_list)
        print_out("\n\n".join([heading, *map(_summary, found)]))


def _place_in_list(info: WorkloadInfo) -> tuple[int, bool]:
    """What measures a cluster comes first, and in each family what runs as it is."""
    family = info.workload.partition("_")[0]
    rank = _FAMILIES.index(family) if family in _FAMILIES else len(_FAMILIES)
    return rank, bool(info.unsupported)


def _summary(info: WorkloadInfo) -> str:
    lines = [f"{info.workload}: {info.description}" if info.description else info.workload]
    if info.unsupported:
        lines.append(f"  {info.unsupported}")
    # Dtypes with the same scales share a line.
    groups = groupby(info.sizes, key=lambda size: (size.model_size, _scales(size, info)))
    for (model_size, scales), group in groups:
        dtypes = ", ".join(size.dtype for size in group)
        lines.append(f"  {model_size:<8} {dtypes:<22} {scales}")
    return "\n".join(lines)


def _scales(size: SizeInfo, info: WorkloadInfo) -> str:
    if size.scales:
        limit = "exact" if size.exact_scales else "or more"
        text = f"scales {', '.join(map(str, size.scales))} ({limit})"
    elif info.native and not size.proxy_scales:
        return "does not fit at any listed scale"
    else:
        text = "scales none"
    if size.proxy_scales:
        text += f"; proxy scales {', '.join(map(str, size.proxy_scales))}"
    if size.by_name_only:
        text += "; by name only"
    return text


def _parameters(info: WorkloadInfo) -> str:
    sizes = [f"{item.model_size} {item.dtype}" for item in info.parameters[0].defaults]
    rows = []
    for param in info.parameters:
        defaults = [str(item.value) for item in param.defaults]
        if param.type == "bool":
            defaults = [text.lower() for text in defaults]
        meaning = f"{param.help} ({', '.join(param.choices)})" if param.choices else param.help
        rows.append([param.name, *defaults, meaning])
    lines = [
        "\nChange these defaults with --set NAME=VALUE:",
        table(["PARAMETER", *sizes, "MEANING"], rows, indent="  "),
        f"\n--set also takes the resources {', '.join(RESOURCE_NAMES)}.",
    ]
    variables = [f"{name} ({param.name})" for param in info.parameters for name in param.variables]
    if variables:
        lines.append(f"These environment variables also set parameters: {', '.join(variables)}.")
    return "\n".join(lines)
