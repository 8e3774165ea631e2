"""Making an install directory, and adding workloads to it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import CONFIG_FILE, Cluster, read_cluster
from llmb_run.config.models import Warn
from llmb_run.config.recipe import Recipe, SupportedScales
from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.hardware import CPU, HARDWARE
from llmb_run.launch.installer import InstallOptions, Prompt
from llmb_run.site.config_file import write_config
from llmb_run.site.edit_config import add_installed
from llmb_run.site.prepare import prepare
from llmb_run.site.proposal import ask_settings, propose_settings


@dataclass(frozen=True)
class FetchFailure:
    """A size, written KEY_SIZE, whose libraries, model or data could not be fetched."""

    target: str
    message: str


@dataclass(frozen=True)
class InstallOutcome:
    """What `add_workloads` did."""

    config_path: Path
    # The keys of all workloads that the config now lists.
    installed: tuple[str, ...]
    # The sizes, written KEY_SIZE, that are now ready to run on an offline node.
    fetched: tuple[str, ...]
    failures: tuple[FetchFailure, ...]


@dataclass(frozen=True)
class InstallProgress:
    """Callbacks for a fetch, which can take hours and goes on after a failure."""

    # Gets the size, written KEY_SIZE.
    on_fetch: Callable[[str], None] = lambda target: None
    on_failure: Callable[[FetchFailure], None] = lambda failure: None


def default_folder() -> Path:
    """Return the current directory if it is an install, else $LLMB_INSTALL or ~/llmb."""
    if (Path.cwd() / CONFIG_FILE).exists():
        return Path.cwd()
    return Path(os.environ.get("LLMB_INSTALL") or "~/llmb").expanduser()


def config_path(folder: Path) -> Path:
    """Return where an install in this folder has its config."""
    return folder.expanduser().resolve() / CONFIG_FILE


def set_up(folder: Path, options: InstallOptions, warn: Warn) -> Cluster:
    """Open the install. If it has no config, write one from the options and by detection."""
    path = config_path(folder)
    gpu_type = options.gpu_type
    if gpu_type and gpu_type not in (CPU, *HARDWARE):
        warn(
            f"No peak rates are on record for {gpu_type}.{suggest(gpu_type, [CPU, *HARDWARE])} "
            "Set peak_tflops and device_memory_gb in the config."
        )
    if not path.exists():
        write_config(path, propose_settings(path.parent, options))
    cluster = read_cluster(path, warn)
    config = cluster.config
    if options.scheduler and options.scheduler != config.scheduler:
        warn(f"{path} keeps scheduler: {config.scheduler}. Edit it to change that.")
    if gpu_type and gpu_type != config.gpu_type:
        warn(f"{path} keeps gpu_type: {config.gpu_type}. Edit it to change that.")
    return cluster


def set_up_by_asking(folder: Path, prompt: Prompt, warn: Warn) -> Cluster:
    """Open the install. If it has no config, write one from the user's answers."""
    path = config_path(folder)
    if not path.exists():
        write_config(path, ask_settings(path.parent, prompt))
    return read_cluster(path, warn)


def installable(catalog: Catalog) -> list[Recipe]:
    """Return the workloads that run on the cluster's device."""
    readable = catalog.readable(list(catalog.recipes.values()))
    return [recipe for recipe in readable if catalog.supported_scales(recipe)]


def add_workloads(
    cluster: Cluster,
    catalog: Catalog,
    names: Sequence[str],
    fetch: bool,
    warn: Warn,
    progress: InstallProgress,
) -> InstallOutcome:
    """List the workloads in the config, and with `fetch` get their libraries, models and data.

    A name is KEY, or KEY_SIZE to fetch only that size. An unknown one raises UserError before
    anything has changed.
    """
    targets = [catalog.resolve(name) for name in names]
    sizes = _sizes(catalog, targets)
    keys = [*catalog.installed_keys, *(recipe.key for recipe, _ in targets)]
    installed = tuple(dict.fromkeys(keys))
    add_installed(cluster.path, installed)
    # What is fetched here is of no use to nodes that cannot see it.
    if not fetch or not cluster.config.traits.shared_filesystem:
        return InstallOutcome(cluster.path, installed, fetched=(), failures=())

    fetched = []
    failures = []
    for recipe, supported in sizes:
        if not recipe.native:
            warn(
                f"{recipe.key} is an outside recipe: run its own set-up, and give it a venv_path "
                "if it needs one."
            )
            continue
        target = f"{recipe.key}_{supported.size}"
        progress.on_fetch(target)
        try:
            prepare(cluster, recipe, supported)
        except UserError as error:
            failures.append(FetchFailure(target, str(error)))
            progress.on_failure(failures[-1])
        else:
            fetched.append(target)
    return InstallOutcome(cluster.path, installed, tuple(fetched), tuple(failures))


def _sizes(
    catalog: Catalog, targets: Sequence[tuple[Recipe, str | None]]
) -> list[tuple[Recipe, SupportedScales]]:
    """Return each size that the targets name once, in its first dtype."""
    sizes: dict[tuple[str, str], tuple[Recipe, SupportedScales]] = {}
    for recipe, size in targets:
        listed = catalog.scales_of_size(recipe, size) if size else catalog.discoverable(recipe)
        for supported in listed:
            sizes.setdefault((recipe.key, supported.size), (recipe, supported))
    return list(sizes.values())
