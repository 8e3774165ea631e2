"""The `llmb-install` program."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llmb_run.cli import questions
from llmb_run.cli.app import new_app, run_app
from llmb_run.cli.output import error, print_err, print_out, warn
from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import CONFIG_FILE, Cluster, read_cluster
from llmb_run.config.models import as_list
from llmb_run.config.recipe import Recipe, SupportedScales
from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.hardware import CPU, HARDWARE
from llmb_run.site.config_file import write_config
from llmb_run.site.edit_config import add_installed
from llmb_run.site.prepare import prepare
from llmb_run.site.proposal import propose

app = new_app("Set up an install directory for llmb-run. With no command, it asks questions.")

Folder = Annotated[Path | None, Option("--dir", metavar="DIR", help="The install directory.")]


@app.callback(invoke_without_command=True)
def interactive(context: typer.Context, folder: Folder = None) -> None:
    if context.invoked_subcommand:
        return
    if not sys.stdin.isatty():
        raise UserError("There is no terminal to ask questions on. Use `llmb-install express`.")
    path = _config_path(folder or Path(typer.prompt("Install directory", str(_usual_folder()))))
    if path.exists():
        print_out(f"Keeping {path} and adding to it.")
    else:
        write_config(path, questions.ask_settings(path.parent), [])
    cluster = read_cluster(path, warn)
    catalog = Catalog(cluster, warn)
    chosen = questions.ask_workloads(_supported(catalog), catalog.installed_keys)
    fetch = bool(chosen) and typer.confirm(
        "Fetch their libraries, models and data now?", default=True
    )
    _finish(cluster, catalog, chosen, fetch)


@app.command()
def express(
    folder: Folder = None,
    scheduler: Annotated[
        str | None, Option("--scheduler", metavar="NAME", help="slurm, local or kubeflow.")
    ] = None,
    gpu_type: Annotated[
        str | None, Option("--gpu-type", metavar="TYPE", help="Such as h100, or cpu.")
    ] = None,
    gpus_per_node: Annotated[
        int | None, Option("--gpus-per-node", min=1, metavar="N", help="Devices in a node.")
    ] = None,
    account: Annotated[
        str | None, Option("--account", metavar="NAME", help="The Slurm account.")
    ] = None,
    partition: Annotated[
        str | None, Option("--partition", metavar="NAME", help="The Slurm GPU partition.")
    ] = None,
    repo: Annotated[
        Path | None,
        Option(
            "--repo", metavar="DIR", exists=True, file_okay=False, help="A tree of more recipes."
        ),
    ] = None,
    workloads: Annotated[
        str | None,
        Option(
            "-w",
            "--workloads",
            metavar="KEYS",
            help="Install these, or `all`, and fetch what they need. Default: all, fetching "
            "nothing.",
        ),
    ] = None,
) -> None:
    """Set up without questions. What is not given is detected."""
    path = _config_path(folder or _usual_folder())
    gpu_type = gpu_type and gpu_type.lower()
    if gpu_type and gpu_type not in (CPU, *HARDWARE):
        warn(
            f"No peak rates are on record for {gpu_type}.{suggest(gpu_type, [CPU, *HARDWARE])} "
            "Set peak_tflops and device_memory_gb in the config."
        )
    if not path.exists():
        answers = propose(path.parent, scheduler and scheduler.lower(), gpu_type, partition)
        given = {
            "gpus_per_node": gpus_per_node,
            "account": account,
            "repo": repo and repo.absolute(),
        }
        write_config(path, replace(answers, **{k: v for k, v in given.items() if v}), [])  # type: ignore[arg-type]
    cluster = read_cluster(path, warn)
    for name, asked in (("scheduler", scheduler), ("gpu_type", gpu_type)):
        if asked and asked.lower() != getattr(cluster.config, name):
            warn(f"{path} keeps {name}: {getattr(cluster.config, name)}. Edit it to change that.")
    catalog = Catalog(cluster, warn)
    everything = [recipe.key for recipe in _supported(catalog)]
    _finish(
        cluster,
        catalog,
        everything if workloads in (None, "all") else as_list(workloads),
        bool(workloads),
    )


def _finish(cluster: Cluster, catalog: Catalog, names: Sequence[str], fetch: bool) -> None:
    targets = [catalog.resolve(name) for name in names]
    wanted: dict[tuple[Recipe, str], SupportedScales] = {}
    for recipe, size in targets:
        listed = catalog.discoverable(recipe)
        for supported in catalog.scales_of_size(recipe, size) if size else listed:
            wanted.setdefault((recipe, supported.size), supported)
    add_installed(
        cluster.path, list(dict.fromkeys([*catalog.installed_keys, *(r.key for r, _ in targets)]))
    )
    failed = False
    for (recipe, size), supported in (
        wanted.items() if fetch and cluster.config.scheduler != "kubeflow" else ()
    ):
        if not recipe.native:
            warn(
                f"{recipe.key} is an outside recipe: run its own set-up, and give it a venv_path "
                "if it needs one."
            )
            continue
        print_err(f"Preparing {recipe.key}_{size}")
        try:
            prepare(cluster, recipe, supported)
        except UserError as failure:
            error(str(failure))
            failed = True
    print_out(f"The config is {cluster.path}.")
    if not fetch:
        print_out(
            "For offline nodes, fetch models and data first: llmb-install express --workloads "
            "KEY,..."
        )
    print_out(f"Next: cd {shlex.quote(str(cluster.path.parent))} && llmb-run list")
    raise typer.Exit(int(failed))


def _supported(catalog: Catalog) -> list[Recipe]:
    return [
        r for r in catalog.readable(list(catalog.recipes.values())) if catalog.supported_scales(r)
    ]


def _usual_folder() -> Path:
    if (Path.cwd() / CONFIG_FILE).exists():
        return Path.cwd()
    return Path(os.environ.get("LLMB_INSTALL") or "~/llmb").expanduser()


def _config_path(folder: Path) -> Path:
    return folder.expanduser().resolve() / CONFIG_FILE


def main() -> None:
    run_app(app, "llmb-install", sys.argv[1:])
