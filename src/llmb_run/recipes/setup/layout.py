"""Giving an install the layout that NVIDIA's recipes, and their users' habits, count on."""

import os
import sysconfig
from pathlib import Path

from llmb_run.config.cluster.model import Cluster, read_cluster
from llmb_run.contract.errors import Warn
from llmb_run.contract.files import set_aside
from llmb_run.recipes.setup.journal import Journal
from llmb_run.recipes.setup.tree import copy_of, copy_tree


def with_own_copy(cluster: Cluster, journal: Journal, warn: Warn) -> Cluster:
    """Copy the config's tree of recipes into the install, unless it is there, and use the copy."""
    install = cluster.config.llmb_install
    source = cluster.config.llmb_repo
    copy = copy_of(install)
    if source is None or source.resolve() == copy.resolve():
        return cluster
    copy_tree(source, install, journal, warn)
    warn(
        f"The recipes now run from their copy in {copy}. To take in later changes to {source}, "
        "give it to llmb-install as --repo."
    )
    return with_repo(cluster, copy, journal, warn)


def with_repo(cluster: Cluster, repo: Path, journal: Journal, warn: Warn) -> Cluster:
    """Make this the config's tree of recipes."""
    is_flat = cluster.config.schema_version == 2
    journal.set_value(
        cluster.path, ["llmb_repo"] if is_flat else ["launcher", "llmb_repo"], str(repo)
    )
    return read_cluster(cluster.path, warn)


def foreign_link(install: Path) -> Path | None:
    """Return the install's `llmb-run` link if it leads to another program, such as NVIDIA's."""
    link = install / "llmb-run"
    ours = _our_program()
    # Path.is_symlink may raise PermissionError, and Path.resolve an error for a loop.
    if os.path.islink(link) and ours.exists() and Path(os.path.realpath(link)) != ours.resolve():  # noqa: PTH114
        return link
    return None


def take_over_link(install: Path, warn: Warn) -> None:
    """Point the `llmb-run` link that NVIDIA's installer leaves in an install at this program."""
    if link := foreign_link(install):
        kept = set_aside(link)
        link.symlink_to(_our_program())
        warn(f"{link} led to another llmb-run, and now leads to this one. The old link is {kept}.")


def _our_program() -> Path:
    return Path(sysconfig.get_path("scripts"), "llmb-run")
