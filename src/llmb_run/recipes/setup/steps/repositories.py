"""Cloning a recipe's repositories at their pinned commits."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from llmb_run.contract.files import aside_name
from llmb_run.recipes.declarations import Repository, fingerprint
from llmb_run.recipes.setup.journal import draft
from llmb_run.recipes.setup.step import Kind, RecipeContext, SetupStep
from llmb_run.schedulers import commands

# A file in .git with the pinned commit or tag, and the hash that it resolved to.
_PIN_FILE = "llmb-pin"


def clone_of(context: RecipeContext, repo_key: str) -> Path:
    """Return the folder of one of the recipe's repositories."""
    return context.workload_dir / context.declared.repositories[repo_key].folder_name


def repository_steps(context: RecipeContext) -> Iterator[SetupStep]:
    for key, repository in context.declared.repositories.items():
        folder = clone_of(context, key)
        yield SetupStep(
            name=f"repository {folder.name}",
            kind=Kind.FILE,
            fingerprint=fingerprint(repository.commit, repository.submodules),
            work=partial(_clone, context, repository, folder),
            is_present=partial(_is_at, folder, repository.commit),
            advice=f"Check that {repository.url} can be reached and has {repository.commit}.",
        )


def _is_at(folder: Path, commit: str) -> bool:
    # git itself would refuse to look into another user's clone in a shared install.
    head = folder / ".git" / "HEAD"
    if not head.is_file():
        return False
    pin = head.with_name(_PIN_FILE)
    at = head.read_text().strip()
    return at == commit or (pin.is_file() and pin.read_text() == f"{commit} {at}")


def _clone(context: RecipeContext, repository: Repository, folder: Path) -> None:
    with draft(folder) as drafts:
        clone = drafts / folder.name
        # Fetch the history, as packages take their version from tags, but skip old files' content.
        options = ("--filter=blob:none", "--no-checkout")
        context.run("git", "clone", *options, repository.url, clone, cwd=context.recipe.folder)
        revision = repository.commit
        if not commands.run(["git", "cat-file", "-e", revision], context.env, clone).ok:
            context.run("git", "fetch", "origin", revision, cwd=clone)  # no branch has it
            revision = "FETCH_HEAD"
        context.run("git", "checkout", "--quiet", "--detach", revision, cwd=clone)
        head = (clone / ".git" / "HEAD").read_text().strip()
        (clone / ".git" / _PIN_FILE).write_text(f"{repository.commit} {head}")
        if repository.submodules:
            context.run("git", "submodule", "update", "--init", "--recursive", cwd=clone)
        _fetch_large_files(context, clone)
        if kept := context.put(clone, folder, aside_name(folder)):
            context.warn(f"Cloned {folder} again at {repository.commit}. The old one is {kept}.")


def _fetch_large_files(context: RecipeContext, clone: Path) -> None:
    if not commands.run(["git", "ls-files", ":(attr:filter=lfs)"], context.env, clone).out:
        return
    if shutil.which("git-lfs", path=context.env["PATH"]):
        context.run("git", "lfs", "install", "--local", "--skip-repo", cwd=clone)
        context.run("git", "lfs", "pull", cwd=clone)
    else:
        context.warn(
            f"{clone.name} has files in Git LFS, which were skipped as git-lfs is not installed. "
            "If the recipe needs them, install it and run `git lfs pull` in the clone."
        )
