"""Making an install directory, and adding workloads to it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from llmb_run.config.cluster.edit import add_installed
from llmb_run.config.cluster.model import CONFIG_FILE, Cluster, read_cluster
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import Recipe, SupportedScales
from llmb_run.contract.errors import UserError, Warn, ignore, suggest
from llmb_run.contract.hardware import CPU, HARDWARE
from llmb_run.contract.paths import user_path
from llmb_run.recipes.declarations import needs_setup, read_setup, setup_fingerprint
from llmb_run.recipes.setup.journal import TREE
from llmb_run.recipes.setup.runner import Runner, SetupOptions
from llmb_run.recipes.setup.session import SetupSession
from llmb_run.recipes.setup.step import RecipeContext
from llmb_run.recipes.setup.tree import copy_of, copy_tree
from llmb_run.recipes.setup_record import load_record
from llmb_run.schedulers.base import scheduler_class
from llmb_run.schedulers.installer import InstallOptions, Prompt
from llmb_run.site.install.config_file import (
    InstallSettings,
    ask_settings,
    propose_settings,
    write_config,
)
from llmb_run.site.install.prepare import prepare
from llmb_run.site.link import take_over_link


@dataclass(frozen=True)
class FetchFailure:
    """A size, written KEY_SIZE, that could not be fetched, or a recipe that was not set up."""

    target: str
    message: str


@dataclass(frozen=True)
class InstallOutcome:
    """What `Installer.add_workloads` did."""

    config_path: Path
    # The keys of all workloads that the config now lists.
    installed: tuple[str, ...]
    # The sizes, written KEY_SIZE, and the recipes that can now run on an offline node.
    fetched: tuple[str, ...]
    failures: tuple[FetchFailure, ...]


@dataclass(frozen=True)
class InstallProgress:
    """Callbacks for a fetch, which can take hours and continues after a failure."""

    # Gets the size, written KEY_SIZE, or the key of an outside recipe.
    on_fetch: Callable[[str], None] = lambda target: None
    on_failure: Callable[[FetchFailure], None] = lambda failure: None
    # Gets a line about a step of an outside recipe's set-up.
    on_step: Callable[[str], None] = lambda text: None


def default_folder() -> Path:
    """Return the current directory if it is an install, else $LLMB_INSTALL or ~/llmb."""
    if (Path.cwd() / CONFIG_FILE).exists():
        return Path.cwd()
    return user_path(os.environ.get("LLMB_INSTALL") or "~/llmb")


def config_path(folder: Path) -> Path:
    """Return where an install in this folder has its config."""
    return user_path(folder).resolve() / CONFIG_FILE


def set_up(folder: Path, options: InstallOptions, warn: Warn) -> Cluster:
    """Open the install. If it has no config, write one from the options and by detection."""
    path = config_path(folder)
    gpu_type = options.gpu_type
    if gpu_type and gpu_type not in (CPU, *HARDWARE):
        warn(
            f"Peak rates are unknown for {gpu_type}.{suggest(gpu_type, [CPU, *HARDWARE])} "
            "Set peak_tflops and device_memory_gb in the config."
        )
    if not path.exists():
        return _create(path, propose_settings(path.parent, options), warn)
    cluster = read_cluster(path, warn)
    config, slurm = cluster.config, cluster.slurm.gpu
    for key, given, kept in (
        ("scheduler", options.scheduler, config.scheduler),
        ("gpu_type", gpu_type, config.gpu_type),
        ("gpus_per_node", options.gpus_per_node, config.gpus_per_node or cluster.slurm.gres[1]),
        ("gpu_partition", options.partition, slurm.get("SBATCH_PARTITION")),
        ("account", options.account, slurm.get("SBATCH_ACCOUNT")),
    ):
        if given and given != kept:
            has = f"already has {key}: {kept}" if kept else f"already exists, without {key}"
            warn(f"{path} {has}. Edit it to change that.")
    return cluster


def set_up_by_asking(folder: Path, prompt: Prompt, warn: Warn) -> Cluster:
    """Open the install. If it has no config, write one from the user's answers."""
    path = config_path(folder)
    if not path.exists():
        return _create(path, ask_settings(path.parent, prompt), warn)
    return read_cluster(path, warn)


def _create(path: Path, settings: InstallSettings, warn: Warn) -> Cluster:
    write_config(path, settings)
    cluster = read_cluster(path, warn)
    setup = scheduler_class(settings.scheduler).installer(InstallOptions())
    for concern in setup.concerns(cluster):
        warn(concern)
    return cluster


def installable(catalog: Catalog) -> list[Recipe]:
    """Return the workloads that run on the cluster's device."""
    readable = catalog.readable(list(catalog.recipes.values()))
    return [recipe for recipe in readable if catalog.supported_scales(recipe)]


@contextmanager
def installing(cluster: Cluster, repo: Path | None, warn: Warn) -> Iterator["Installer"]:
    """Yield an installer that uses the recipes in `repo`.

    However the block ends, nothing that it started is left running, and any recipe whose set-up did
    not finish is restored.
    """
    with SetupSession(cluster.config.llmb_install, warn) as session:
        # Cleaning up after a killed installer may have changed the config.
        installer = Installer(read_cluster(cluster.path, ignore), session, warn)
        installer.use_repo(repo)
        yield installer


class Installer:
    """Adds workloads to an install. Create one with `installing`."""

    def __init__(self, cluster: Cluster, session: SetupSession, warn: Warn) -> None:
        self._cluster = cluster
        self._session = session
        self._warn = warn
        self._installed_before = set(cluster.config.workloads.installed or ())
        self._has_new_tree = False
        # The folders of the tree's recipes, before any update.
        self._folders_before: dict[str, Path] = {}
        if cluster.config.llmb_repo:
            with suppress(
                UserError
            ):  # the user may be giving a new tree because the old one is gone
                recipes = Catalog(cluster, ignore).recipes.values()
                self._folders_before = {r.key: r.folder for r in recipes if not r.bundled}

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self._cluster, self._warn)

    def use_repo(self, repo: Path | None) -> None:
        """Use the recipes in this tree from now on. If the install has a copy, update it."""
        cluster = self._cluster
        install = cluster.config.llmb_install
        current = cluster.config.llmb_repo
        if repo is None or (current and current.resolve() == repo.resolve()):
            return
        self._session.begin()
        self._has_new_tree = True
        journal = self._session.journal
        if current is None:
            # With no tree and no list, all bundled workloads count as installed. Keep that.
            keys = Catalog(cluster, self._warn).installed_keys
            add_installed(cluster.path, keys)
            self._installed_before.update(keys)
        if current == copy_of(install):
            copy_tree(repo, install, journal, self._warn)
        else:
            self._set_repo(repo.absolute())

    def add_workloads(
        self,
        names: Sequence[str],
        fetch: bool,
        progress: InstallProgress,
        options: SetupOptions | None = None,
    ) -> InstallOutcome:
        """List the workloads in the config, and with `fetch` get their libraries, models and data.

        A name is KEY, or KEY_SIZE to fetch only that size. An unknown one raises UserError before
        anything has changed. An outside recipe that declares a set-up is listed only once that is
        done.
        """
        cluster = self._cluster
        config = cluster.config
        catalog = self.catalog
        targets = [catalog.resolve(name) for name in names]
        sizes = _sizes(catalog, targets)
        to_set_up = {recipe.key: recipe for recipe, _ in targets if needs_setup(recipe)}
        if fetch:
            _check_can_set_up(cluster, catalog, list(to_set_up.values()))
        if self._has_new_tree and not (fetch and to_set_up):
            self._session.journal.commit(TREE)
        ready = [recipe.key for recipe, _ in targets if recipe.key not in to_set_up]
        add_installed(cluster.path, list(dict.fromkeys([*catalog.installed_keys, *ready])))
        take_over_link(config.llmb_install, self._warn)

        fetched: list[str] = []
        failures: list[FetchFailure] = []

        def attempt(target: str, work: Callable[[], None]) -> None:
            progress.on_fetch(target)
            try:
                work()
            except UserError as error:
                failures.append(FetchFailure(target, str(error)))
                progress.on_failure(failures[-1])
            else:
                fetched.append(target)

        # Fetching is pointless if the nodes cannot see this machine's files.
        if fetch and config.traits.shared_filesystem:
            for recipe, supported in sizes:
                if recipe.native:
                    work = partial(prepare, cluster, recipe, supported)
                    attempt(f"{recipe.key}_{supported.size}", work)
        if fetch and to_set_up:
            self._begin_setups(list(to_set_up), ready)
            for key in to_set_up:
                attempt(key, partial(self._set_up, key, progress, options or SetupOptions()))
        ready += [key for key in to_set_up if key in fetched]
        installed = tuple(dict.fromkeys([*self.catalog.installed_keys, *ready]))
        if not fetch and (left_out := [key for key in to_set_up if key not in installed]):
            self._warn(f"Not installed, since they must be set up first: {', '.join(left_out)}.")
        failed = {failure.target for failure in failures}
        if not to_set_up or not to_set_up.keys() <= failed:
            _warn_about_outdated(self._cluster, self.catalog, failed, self._warn)
        return InstallOutcome(cluster.path, installed, tuple(fetched), tuple(failures))

    def _begin_setups(self, keys: Sequence[str], ready: Sequence[str]) -> None:
        """Copy the tree, and record which parts of it to restore if a set-up does not finish."""
        self._session.begin()
        journal = self._session.journal
        source, install = self._cluster.config.llmb_repo, self._session.install
        copy = copy_of(install)
        if source and source.resolve() != copy.resolve():
            copy_tree(source, install, journal, self._warn)
            self._warn(
                f"The recipes now run from their copy in {copy}. To pick up later changes to "
                f"{source}, pass it to llmb-install as --repo."
            )
            self._set_repo(copy)
        del self.catalog
        recipes = self.catalog.recipes
        for key in keys:
            if self._has_worked(key):
                journal.begin(key, recipes[key].folder)
                journal.begin(key, self._folders_before.get(key, recipes[key].folder))
            else:
                journal.exempt(recipes[key].folder)
        bundled = {key for key, recipe in recipes.items() if recipe.bundled}
        # Recipes that need no set-up are listed by now, and so need the new tree.
        if self._installed_before <= bundled or not set(ready) <= bundled | self._installed_before:
            journal.commit(TREE)

    def _set_repo(self, repo: Path) -> None:
        """Change `llmb_repo` in the config, in a way that the journal can undo."""
        path = self._cluster.path
        section = [] if self._cluster.config.schema_version == 2 else ["launcher"]
        self._session.journal.set_value(path, [*section, "llmb_repo"], str(repo))
        self._cluster = read_cluster(path, self._warn)

    def _has_worked(self, key: str) -> bool:
        """Whether the recipe was usable before this run, which makes its set-up an update."""
        with suppress(UserError):  # the set-up itself reports a damaged record
            if record := load_record(self._session.install, key):
                return record.finished is not None
        return key in self._installed_before and key in self._folders_before

    def _set_up(self, key: str, progress: InstallProgress, options: SetupOptions) -> None:
        cluster = self._cluster
        recipe = self.catalog.recipes[key]
        has_worked = self._has_worked(key)
        try:
            declared = read_setup(recipe, cluster.config.gpu_type)
            context = RecipeContext(
                cluster, recipe, declared, self._warn, self._session, progress.on_step
            )
            Runner(context, options, has_worked).run()
        except UserError as error:
            for note in self._session.journal.undo(key):
                self._warn(note)
            outcome = "was not updated" if has_worked else "was not set up"
            raise UserError(f"{key} {outcome}: {error}") from None
        add_installed(cluster.path, [key])


def _check_can_set_up(cluster: Cluster, catalog: Catalog, recipes: Sequence[Recipe]) -> None:
    config = cluster.config
    for recipe in recipes:
        if not config.traits.runs_outside_recipes:
            raise UserError(f"{recipe.key} is an outside recipe, which needs `scheduler: slurm`.")
        if not catalog.supported_scales(recipe):
            raise UserError(catalog.unsupported(recipe))


def _warn_about_outdated(cluster: Cluster, catalog: Catalog, failed: set[str], warn: Warn) -> None:
    """Warn about the recipes whose set-up the new tree changes, since `submit` will refuse them."""
    config = cluster.config
    for key, recipe in catalog.recipes.items():
        with suppress(UserError):  # a damaged record is reported when its recipe is used
            record = load_record(config.llmb_install, key)
            if key in failed or not record or not record.finished:
                continue
            if record.finished != setup_fingerprint(recipe, config.gpu_type):
                warn(f"The set-up of {key} has changed. Pass it to llmb-install --workloads.")


def _sizes(
    catalog: Catalog, targets: Sequence[tuple[Recipe, str | None]]
) -> list[tuple[Recipe, SupportedScales]]:
    """Return the targets' sizes without duplicates, each in its first dtype."""
    sizes: dict[tuple[str, str], tuple[Recipe, SupportedScales]] = {}
    # Asking for all workloads does not name those that run only by name, such as serving.
    is_all = {each.key for each in installable(catalog)} <= {each.key for each, _ in targets}
    usual = catalog.discoverable if is_all else catalog.when_named
    for recipe, size in targets:
        listed = catalog.scales_of_size(recipe, size) if size else usual(recipe)
        for supported in listed:
            sizes.setdefault((recipe.key, supported.size), (recipe, supported))
    return list(sizes.values())
