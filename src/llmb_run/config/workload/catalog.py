"""All workloads that a cluster knows: the bundled ones, and the recipes in `llmb_repo`."""

import os
from collections.abc import Iterator
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.metadata import OUTSIDE_MAPPED_DTYPES
from llmb_run.config.workload.recipe import BUNDLED, METADATA_FILE, Recipe, SupportedScales
from llmb_run.contract.errors import UserError, Warn, suggest
from llmb_run.contract.hardware import ANY_GPU, HARDWARE

# Only `accept` runs these, so no other command offers them.
_ACCEPT_STAGES = BUNDLED / "accept"


def read_recipes(
    repo: Path | None, warn: Warn, unseen_root: str | None = None
) -> dict[str, Recipe]:
    """Return the recipes by key. One in `repo` replaces a bundled workload with the same key."""
    recipes = {}
    for root in dict.fromkeys([BUNDLED, repo or BUNDLED]):
        seen: dict[str, Path] = {}
        for path in metadata_files(root):
            try:
                recipe = Recipe.read(path, unseen_root)
            except UserError as error:
                warn(f"{error} The file is skipped.")
                continue
            if recipe.key in seen:
                warn(f"{path} and {seen[recipe.key]} both define {recipe.key}; the first is used.")
            seen[recipe.key] = path
            recipes[recipe.key] = recipe
    return dict(sorted(recipes.items()))


def metadata_files(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        # An install inside the tree holds thousands of runs and no recipe.
        if ".llmb" in folders and folder != str(root):
            folders.clear()
        if root != _ACCEPT_STAGES and folder == str(_ACCEPT_STAGES):
            folders.clear()
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if METADATA_FILE in files:
            yield Path(folder, METADATA_FILE)


class Catalog:
    """The recipes of one cluster, and the sizes, dtypes and scales that its device supports."""

    def __init__(self, cluster: Cluster, warn: Warn) -> None:
        config = cluster.config
        if config.llmb_repo and not config.llmb_repo.is_dir():
            raise UserError(
                f"{cluster.path}: llmb_repo {config.llmb_repo} is not a folder. "
                "Correct it, or remove the key to use only the bundled workloads."
            )
        self.gpu_type = config.gpu_type
        self.hardware = config.hardware
        self.root = config.llmb_repo or BUNDLED
        self.recipes = read_recipes(config.llmb_repo, warn, config.unseen_root)
        self.installed_keys = config.workloads.installed or []
        if config.workloads.installed is None and config.llmb_repo is None:
            self.installed_keys = list(self.recipes)
        self._warn = warn
        self._warned_of: set[str] = set()

    @classmethod
    def for_acceptance(cls, cluster: Cluster, warn: Warn) -> "Catalog":
        """Return a catalog of the bundled workloads and `accept`'s stages, installed or not."""
        catalog = cls(cluster, warn)
        catalog.recipes = read_recipes(_ACCEPT_STAGES, warn, cluster.config.unseen_root)
        catalog.installed_keys = list(catalog.recipes)
        return catalog

    def supported_scales(self, recipe: Recipe) -> list[SupportedScales]:
        """Return every size and dtype for this cluster's device, even if no listed scale fits."""
        self._warn_of_ignored_dtypes(recipe)
        return recipe.supported_scales(self.gpu_type, self.hardware)

    def discoverable(self, recipe: Recipe) -> list[SupportedScales]:
        """Return the sizes and dtypes that run without being named."""
        return [
            option
            for option in self.supported_scales(recipe)
            if not option.by_name_only and (option.scales or option.proxy_scales)
        ]

    def when_named(self, recipe: Recipe) -> list[SupportedScales]:
        """Return the sizes and dtypes that run if the workload is named, and no size is."""
        if len(recipe.sizes()) == 1 and not recipe.own_model_size():
            return [
                item for item in self.supported_scales(recipe) if item.scales or item.proxy_scales
            ]
        own = {entry.model_size for entry in recipe.gpu_config(self.gpu_type).model_configs}
        if recipe.native and len(own) == 1 and not recipe.own_model_size():
            named = [item for item in self.supported_scales(recipe) if item.size in own]
            return self.discoverable(recipe) or [item for item in named if item.scales]
        return self.discoverable(recipe)

    def installed(self) -> list[Recipe]:
        """Return the installed recipes that can be read, and warn about each of the others."""
        for key in self.installed_keys:
            if key not in self.recipes:
                hint = suggest(key, self.recipes)
                self._warn(f"workloads.installed lists '{key}', which has no recipe.{hint}")
        return self.readable(
            [recipe for key, recipe in self.recipes.items() if key in self.installed_keys]
        )

    def readable(self, recipes: list[Recipe]) -> list[Recipe]:
        """Leave out broken recipes with a warning, so that one cannot hide the others."""
        valid = []
        for recipe in recipes:
            try:
                self.supported_scales(recipe)
                valid.append(recipe)
            except UserError as error:
                self._warn(f"{error} {recipe.key} is skipped.")
        return valid

    def resolve(self, name: str) -> tuple[Recipe, str | None]:
        """Find the recipe and any size in a name that is KEY or KEY_SIZE, ignoring case."""
        keys = {key.lower(): recipe for key, recipe in self.recipes.items()}
        if name.lower() in keys:
            return keys[name.lower()], None
        for key in sorted(keys, key=len, reverse=True):
            if name.lower().startswith(key + "_"):
                return keys[key], name[len(key) + 1 :]
        hint = suggest(name, self.recipes) or suggest(name.rpartition("_")[0], self.recipes)
        raise UserError(
            f"Invalid Workload / Model Size: {name}. No workload has this name.{hint} "
            "`llmb-run list` shows the installed ones."
        )

    def require_installed(self, recipe: Recipe) -> None:
        """Refuse a recipe that the config does not list as installed."""
        if recipe.key not in self.installed_keys:
            raise UserError(
                f"Workload '{recipe.key}' is not installed on this cluster. Add it with "
                "`llmb-install`, or to workloads.installed in cluster_config.yaml."
            )

    def unsupported(self, recipe: Recipe) -> str:
        """Return a message that says why the recipe does not run on this cluster's device."""
        if recipe.own_model_size() and self.supported_scales(recipe):
            return f"{recipe.key} needs your model: -w {recipe.key} --set model=config.json."
        refusal = f"GPU type '{self.gpu_type}' not supported for workload '{recipe.key}'."
        configs = recipe.metadata.run.gpu_configs
        if ANY_GPU not in configs or not self.hardware.is_gpu:
            return f"{refusal} It runs on: {', '.join(configs) or 'nothing'}."
        if not self.hardware.is_described:
            return (
                f"{refusal}{suggest(self.gpu_type, HARDWARE)} For a GPU that llmb-run does not "
                "know, set peak_tflops and device_memory_gb in the config."
            )
        if any(not option.by_name_only for option in self.supported_scales(recipe)):
            return (
                f"{refusal} It does not fit in {self.hardware.memory_gb:g} GB at any listed scale."
            )
        dtypes = (dtype for entry in configs[ANY_GPU].model_configs for dtype in entry.dtypes)
        return f"{refusal} It needs {' or '.join(dict.fromkeys(dtypes))}."

    def scales_of_size(self, recipe: Recipe, size: str) -> list[SupportedScales]:
        """Return the scales of one size in each dtype. Raise UserError for an unknown size."""
        options = self.supported_scales(recipe)
        if found := [option for option in options if option.size.lower() == size.lower()]:
            return found
        known_elsewhere = size.lower() in (known.lower() for known in recipe.sizes())
        only_smoke_tests = all(option.by_name_only for option in options)
        if not options or (known_elsewhere and only_smoke_tests):
            raise UserError(self.unsupported(recipe))
        sizes = list(dict.fromkeys(option.size for option in options))
        raise UserError(
            f"Invalid Workload / Model Size: {recipe.key}_{size}.{suggest(size, sizes)} "
            f"On {self.gpu_type} its sizes are: {', '.join(sizes)}."
        )

    def _warn_of_ignored_dtypes(self, recipe: Recipe) -> None:
        if recipe.key in self._warned_of:
            return
        self._warned_of.add(recipe.key)
        for ignored in recipe.ignored_dtypes:
            if ignored.gpu_type == self.gpu_type:
                self._warn(
                    f"{recipe.path}:{ignored.line}: '{ignored.name}' is ignored: an outside "
                    f"recipe's `dtypes` mapping takes only {', '.join(OUTSIDE_MAPPED_DTYPES)}. For "
                    "any other dtype, add a separate entry with `dtypes` as a list."
                )
