"""All workloads that a cluster knows: the bundled ones, and the recipes in `llmb_repo`."""

import os
from collections.abc import Iterator
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.config.recipe import METADATA_FILE, Offer, Recipe
from llmb_run.contract.errors import UserError, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the workloads inside the package; a checkout keeps them beside src/.
BUNDLED = (
    _PACKAGE / "workloads"
    if (_PACKAGE / "workloads").is_dir()
    else _PACKAGE.parents[1] / "workloads"
)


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
        self.gpu_type = config.gpu_type
        self.root = config.llmb_repo or BUNDLED
        self.recipes = read_recipes(config.llmb_repo, warn)
        self.installed_keys = config.workloads.installed or []
        if config.workloads.installed is None and config.llmb_repo is None:
            self.installed_keys = list(self.recipes)
        self._warn = warn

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
                recipe.offers(self.gpu_type)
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
        return (
            f"GPU type '{self.gpu_type}' not supported for workload '{recipe.key}'. "
            f"It runs on: {', '.join(recipe.metadata.run.gpu_configs) or 'nothing'}."
        )

    def offers_of_size(self, recipe: Recipe, size: str) -> list[Offer]:
        offers = recipe.offers(self.gpu_type)
        if found := [offer for offer in offers if offer.size.lower() == size.lower()]:
            return found
        known_elsewhere = size.lower() in (known.lower() for known in recipe.sizes())
        if not offers or (known_elsewhere and all(offer.by_name_only for offer in offers)):
            raise UserError(self.unsupported(recipe))
        sizes = list(dict.fromkeys(offer.size for offer in offers))
        raise UserError(
            f"Invalid Workload / Model Size: {recipe.key}_{size}.{suggest(size, sizes)} "
            f"On {self.gpu_type} its sizes are: {', '.join(sizes)}."
        )
