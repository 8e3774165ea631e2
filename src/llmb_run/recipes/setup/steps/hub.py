"""Downloading a recipe's tokenizers, configs, models and data sets from the Hugging Face hub."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llmb_run.recipes.declarations import fingerprint
from llmb_run.recipes.setup.journal import remove
from llmb_run.recipes.setup.step import Kind, RecipeContext, SetupStep

# Each asset may need custom code, and a tokenizer's class may be named only in the config.
_PATTERNS = {
    "config": ["config.json", "generation_config.json", "*.py"],
    "tokenizer": [
        *("config.json", "*.py", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
        *("vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json", "chat_template*"),
    ],
}
_METADATA_FOLDER = ".cache"
# A repository has the asset only if it has one of these files.
_ESSENTIAL = {
    "config": ["config.json"],
    "tokenizer": ["tokenizer.json", "vocab*", "*.model", "*.tiktoken", "tekken.json"],
}


def hub_steps(context: RecipeContext) -> Iterator[SetupStep]:
    downloads = context.declared.downloads
    for entry in downloads.cached:
        in_cache = f"models--{entry.repo_id.replace('/', '--')}"
        folder = Path(context.env["HF_HUB_CACHE"], in_cache, "snapshots")
        options: dict[str, object] = {
            "repo_id": entry.repo_id,
            "repo_type": "model",
            "revision": entry.revision,
            "allow_patterns": [pattern for asset in entry.assets for pattern in _PATTERNS[asset]],
        }
        essential = [_ESSENTIAL[asset] for asset in entry.assets]
        download = _Download(context, folder, essential, options)
        yield download.step(f"{' and '.join(entry.assets)} of {entry.repo_id}", _download_to_cache)
    for repo in downloads.huggingface.repos:
        if repo.when.gpu and context.cluster.config.gpu_type not in repo.when.gpu:
            continue
        parent = context.install / "datasets" if repo.target == "shared" else context.workload_dir
        folder = parent / repo.folder_name
        options = {
            "repo_id": repo.repo_id,
            "repo_type": repo.repo_type,
            "revision": repo.revision,
            "allow_patterns": repo.include or None,
            "ignore_patterns": repo.exclude or None,
        }
        download = _Download(context, folder, [repo.include or ["*"]], options)
        yield download.step(f"download {folder.relative_to(context.install)}", _download_to_folder)


@dataclass(frozen=True)
class _Download:
    context: RecipeContext
    folder: Path
    essential: Sequence[Sequence[str]]
    # The arguments of huggingface_hub's snapshot_download.
    options: Mapping[str, object]

    def step(self, name: str, work: Callable[["_Download"], None]) -> SetupStep:
        return SetupStep(
            name=name,
            kind=Kind.RECORDED,
            fingerprint=fingerprint(self.options),
            work=partial(work, self),
            is_present=lambda: any(self.folder.glob("[!.]*")),
        )

    def run(self, **options: str) -> None:
        # Without this limit, a download takes more memory than many login nodes allow.
        env = {"HF_XET_FIXED_DOWNLOAD_CONCURRENCY": "1", **self.context.env, "HF_HUB_OFFLINE": "0"}
        request = {
            "essential": self.essential,
            "options": {**self.options, **options},
            "target": str(self.folder),
        }
        program = (sys.executable, "-m", "llmb_run.recipes.setup.steps.hub_download")
        self.context.run(*program, json.dumps(request), env=env, name="The download")


def _download_to_cache(download: _Download) -> None:
    """Download into the cache. Back up its refs, which move before the new revision arrives."""
    context = download.context
    for ref in list(download.folder.with_name("refs").rglob("[!.]*")):
        if ref.is_file():
            context.session.journal.preserve(context.recipe.key, ref)
    download.run()


def _download_to_folder(download: _Download) -> None:
    """Download into a staging folder, and move the files in once all have arrived.

    The staging folder survives a failure, so that the next attempt resumes from it.
    """
    context = download.context
    journal = context.session.journal
    folder = Path(os.path.realpath(download.folder))
    prefix = f".{folder.name}.update-"
    stage = folder.with_name(prefix + fingerprint(download.options))
    stage.mkdir(parents=True, exist_ok=True)
    for other in folder.parent.iterdir():
        if other.name.startswith(prefix) and other != stage:
            remove(other)
    _link_existing_files(folder, stage)
    # With its usual cache, the library would copy a file through our link into the real folder.
    download.run(local_dir=str(stage), cache_dir=str(stage / _METADATA_FOLDER / "unused"))
    if not folder.exists():
        for link in [path for path in stage.rglob("*") if path.is_symlink()]:
            link.unlink()
        stage.rename(folder)
        return
    journal.remove_on_success(context.recipe.key, stage)
    for path in [path for path in stage.rglob("*") if path.is_file() and not path.is_symlink()]:
        target = folder / path.relative_to(stage)
        target.parent.mkdir(parents=True, exist_ok=True)
        journal.replace(context.recipe.key, path, target, returns_on_undo=True)


def _link_existing_files(folder: Path, stage: Path) -> None:
    """Link the folder's files into the stage, so that only what has changed is fetched."""
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if not path.is_file() or os.path.lexists(stage / name):
            continue
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        if name.parts[0] == _METADATA_FOLDER:  # which the library writes in place
            shutil.copyfile(path, stage / name)
        else:
            (stage / name).symlink_to(path)
