"""All workloads that a cluster knows: the bundled ones, and the recipes in `llmb_repo`."""

import os
from collections.abc import Iterator
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.config.recipe import BUNDLED, METADATA_FILE, Recipe, SupportedScales
from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.hardware import ANY_GPU, HARDWARE


def read_recipes(repo: Path | None, warn: Warn) -> dict[str, Recipe]:
    recipes = {}
    for root in dict.fromkeys([BUNDLED, repo or BUNDLED]):
        seen: dict[str, Path] = {}
        for path in _metadata_files(root):
            try:
                recipe = Recipe.read(path)
            except UserError as error:
                warn(f"{error} The file is skipped.")
                continue
            if recipe.key in seen:
                warn(f"{path} and {seen[recipe.key]} both define {recipe.key}; the first is used.")
            seen[recipe.key] = path
            recipes[recipe.key] = recipe
    return dict(sorted(recipes.items()))


def _metadata_files(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        # An install inside the tree holds thousands of runs and no recipe.
        is_install = ".llmb" in folders and folder != str(root)
        folders[:] = [] if is_install else sorted(f for f in folders if not f.startswith("."))
        if METADATA_FILE in files:
            yield Path(folder, METADATA_FILE)


class Catalog:
    def __init__(self, cluster: Cluster, warn: Warn) -> None:
        config = cluster.config
        if config.llmb_repo and not config.llmb_repo.is_dir():
            raise UserError(
                f"{cluster.path}: llmb_repo {config.llmb_repo} is not a folder. "
                "Correct it, or remove the key to use only the bundled workloads."
            )
        self.gpu_type, self.hardware = config.gpu_type, config.hardware
        self.root = config.llmb_repo or BUNDLED
        self.recipes = read_recipes(config.llmb_repo, warn)
        self.installed_keys = config.workloads.installed or []
        if config.workloads.installed is None and config.llmb_repo is None:
            self.installed_keys = list(self.recipes)
        self._warn = warn

    def supported_scales(self, recipe: Recipe) -> list[SupportedScales]:
        """Every size and dtype that this cluster's device has, even if no listed scale fits."""
        return recipe.supported_scales(self.gpu_type, self.hardware)

    def discoverable(self, recipe: Recipe) -> list[SupportedScales]:
        """Those that run without being named."""
        supported_scales = [
            supported for supported in self.supported_scales(recipe) if not supported.by_name_only
        ]
        return [
            supported
            for supported in supported_scales
            if supported.scales or supported.proxy_scales
        ]

    def installed(self) -> list[Recipe]:
        for key in self.installed_keys:
            if key not in self.recipes:
                hint = suggest(key, self.recipes)
                self._warn(f"workloads.installed lists '{key}', which has no recipe.{hint}")
        return self.readable([r for key, r in self.recipes.items() if key in self.installed_keys])

    def readable(self, recipes: list[Recipe]) -> list[Recipe]:
        """One broken recipe must not hide the others."""
        sound = []
        for recipe in recipes:
            try:
                self.supported_scales(recipe)
                sound.append(recipe)
            except UserError as error:
                self._warn(f"{error} {recipe.key} is skipped.")
        return sound

    def resolve(self, name: str) -> tuple[Recipe, str | None]:
        """A name is a whole key, or KEY_SIZE. Case does not matter."""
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
        if recipe.key not in self.installed_keys:
            raise UserError(
                f"Workload '{recipe.key}' is not installed on this cluster. Add it with "
                "`llmb-install`, or to workloads.installed in cluster_config.yaml."
            )

    def unsupported(self, recipe: Recipe) -> str:
        refusal = f"GPU type '{self.gpu_type}' not supported for workload '{recipe.key}'."
        configs = recipe.metadata.run.gpu_configs
        if ANY_GPU not in configs or not self.hardware.is_gpu:
            return f"{refusal} It runs on: {', '.join(configs) or 'nothing'}."
        if not self.hardware.is_described:
            return (
                f"{refusal}{suggest(self.gpu_type, HARDWARE)} For a GPU that llmb-run does not "
                "know, set peak_tflops and device_memory_gb in the config."
            )
        if any(not supported.by_name_only for supported in self.supported_scales(recipe)):
            return f"{refusal} At no listed scale does it fit in {self.hardware.memory_gb:g} GB."
        dtypes = (dtype for entry in configs[ANY_GPU].model_configs for dtype in entry.dtypes)
        return f"{refusal} It needs {' or '.join(dict.fromkeys(dtypes))}."

    def scales_of_size(self, recipe: Recipe, size: str) -> list[SupportedScales]:
        supported_scales = self.supported_scales(recipe)
        if found := [
            supported for supported in supported_scales if supported.size.lower() == size.lower()
        ]:
            return found
        known_elsewhere = size.lower() in (known.lower() for known in recipe.sizes())
        if not supported_scales or (
            known_elsewhere and all(supported.by_name_only for supported in supported_scales)
        ):
            raise UserError(self.unsupported(recipe))
        sizes = list(dict.fromkeys(supported.size for supported in supported_scales))
        raise UserError(
            f"Invalid Workload / Model Size: {recipe.key}_{size}.{suggest(size, sizes)} "
            f"On {self.gpu_type} its sizes are: {', '.join(sizes)}."
        )
