"""Making a recipe's virtual environment with uv, and putting uv where its scripts look for it.

A venv cannot be moved, since its scripts contain its path. So each is built in its own folder, and
`venvs/KEY_venv` is a link that is switched to a new build only when the whole set-up is done.
"""

import importlib.metadata
import os
import platform
import shutil
import sys
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from uv import find_uv_bin

from llmb_run.config.cluster.edit import set_value
from llmb_run.recipes.declarations import GitDependency, PipDependency, fingerprint
from llmb_run.recipes.setup.journal import draft, remove
from llmb_run.recipes.setup.step import Kind, RecipeContext, SetupStep, with_path
from llmb_run.recipes.setup.steps.repositories import clone_of
from llmb_run.schedulers import commands

# The version that NVIDIA's recipes are written for.
_PYTHON = "3.12"
# A repository whose code contains the key needs the constraint: it breaks with newer releases that
# its own requirements allow. This one is for NeMo-Run.
_CONSTRAINTS = {"leptonai.api.v1": "leptonai<0.27"}
# Imports each argument that names a module. A package's name may differ from its module's.
_IMPORT = (
    "import importlib.util, sys\n"
    "for name in filter(importlib.util.find_spec, sys.argv[1:]): __import__(name)"
)


def _own_venv(context: RecipeContext) -> Path:
    """Return the link to the installer's venv, which is the path that the config and jobs use."""
    return context.install / "venvs" / f"{context.recipe.key}_venv"


def active_venv(context: RecipeContext) -> Path:
    """Return the venv that tasks run in: the user's, a new build, or the current one."""
    link = _own_venv(context)
    return _users_venv(context) or context.new_venvs.get(link, link)


def configure_venv(context: RecipeContext) -> None:
    """Put a newly built venv into use, and record the recipe's venv in the config."""
    if not context.declared.setup.needs_venv:
        return
    _publish_venv(context)
    key = context.recipe.key
    section = ("workloads", "config", key)
    path = context.cluster.path
    if not (kept := _users_venv(context)):
        set_value(path, (*section, "venv_type"), "uv")
        set_value(path, (*section, "venv_path"), str(_own_venv(context)))
    elif not context.cluster.workload(key).venv_type:
        set_value(path, (*section, "venv_type"), "conda" if _is_conda(kept) else "venv")


def _is_conda(venv: Path) -> bool:
    return (venv / "conda-meta").is_dir()


def _publish_venv(context: RecipeContext) -> None:
    """Point the link to the venv that this set-up built, if it built one."""
    link = _own_venv(context)
    if not (build := context.new_venvs.get(link)):
        return
    # A process that was started from the previous build may still need it. Delete older ones.
    in_use = (build.resolve(), Path(os.path.realpath(link)))
    for older in build.parent.iterdir():
        if older.resolve() not in in_use:
            context.session.journal.remove_on_success(context.recipe.key, older)
    with draft(link) as drafts:
        (drafts / link.name).symlink_to(build.relative_to(link.parent))
        # A folder in the link's place becomes the previous build.
        keep_as = None if link.is_symlink() else build.with_name(uuid.uuid4().hex[:8])
        context.put(drafts / link.name, link, keep_as)


def _users_venv(context: RecipeContext) -> Path | None:
    """Return the recipe's venv if the config names one that the installer did not make."""
    path = context.cluster.workload(context.recipe.key).venv_path
    is_users = path and path != _own_venv(context) and (path / "bin/python3").exists()
    return path if is_users else None


def uv_folder(context: RecipeContext, architecture: str) -> Path:
    """Return the folder that has uv for machines of this architecture."""
    return context.install / "bin" / architecture


def login_node_env(context: RecipeContext) -> dict[str, str]:
    """Return the variables with uv on the PATH, and the recipe's venv active if it has one."""
    env = with_path(context.env, [uv_folder(context, platform.machine())])
    if not context.declared.setup.needs_venv:
        return env
    venv = active_venv(context)
    return with_path(env, [venv / "bin"]) | {
        "CONDA_PREFIX" if _is_conda(venv) else "VIRTUAL_ENV": str(venv),
        # Otherwise uv would prefer the user's UV_PYTHON to the venv.
        "UV_PYTHON": str(venv / "bin/python3"),
    }


def uv_steps(context: RecipeContext) -> Iterator[SetupStep]:
    for architecture in dict.fromkeys([platform.machine(), context.node_architecture]):
        yield SetupStep(
            name=f"uv for {architecture}",
            kind=Kind.TOOL,
            fingerprint=fingerprint(architecture),
            work=partial(_install_uv, context, architecture),
            is_present=(uv_folder(context, architecture) / "uv").exists,
        )


def venv_steps(context: RecipeContext) -> Iterator[SetupStep]:
    setup = context.declared.setup
    if not setup.needs_venv:
        return
    if kept := _users_venv(context):
        context.warn(
            f"{context.recipe.key} uses its own venv_path, {kept}, so no libraries are installed. "
            f"To have the installer build a venv, remove that key from {context.cluster.path}."
        )
        return
    entries: list[PipDependency | GitDependency] = [*setup.dependencies.pip, *setup.install_scripts]
    keys = [entry.repo_key for entry in entries if entry.repo_key]
    commits = [context.declared.repositories[key].commit for key in keys]
    venv = _own_venv(context)
    yield SetupStep(
        name="venv",
        kind=Kind.RECORDED,
        # A venv cannot be moved, so its path is part of the fingerprint.
        fingerprint=fingerprint(str(venv), [entry.model_dump() for entry in entries], commits),
        work=partial(_make_venv, context, venv),
        is_present=lambda: (context.new_venvs.get(venv, venv) / "bin/python3").exists(),
        advice="UV_PYTHON chooses the Python, and UV_CONSTRAINT a file of version constraints.",
    )


def _install_uv(context: RecipeContext, architecture: str) -> None:
    folder = uv_folder(context, architecture)
    with draft(folder) as drafts:
        source = Path(find_uv_bin()).parent
        if architecture != platform.machine():
            source = drafts / "wheel" / "bin"
            context.run(
                *(find_uv_bin(), "pip", "install", "--python", sys.executable),
                *("--target", source.parent, "--python-platform", f"{architecture}-manylinux_2_28"),
                f"uv=={importlib.metadata.version('uv')}",
            )
        folder.mkdir(exist_ok=True)
        for program in ("uvx", "uv"):
            Path(shutil.copy(source / program, drafts)).replace(folder / program)


def _make_venv(context: RecipeContext, link: Path) -> None:
    key = context.recipe.key
    build = link.parent / ".builds" / key / uuid.uuid4().hex[:8]
    build.parent.mkdir(parents=True, exist_ok=True)
    context.new_venvs[link] = build
    if os.path.lexists(link):
        context.session.journal.add(key, build)
        _build(context, build)
        return
    # With no old venv to protect, use the new one at once, so that a later failure keeps it.
    try:
        _build(context, build)
    except BaseException:
        remove(build)
        raise
    _publish_venv(context)
    del context.new_venvs[link]


def _build(context: RecipeContext, venv: Path) -> None:
    uv = find_uv_bin()
    setup = context.declared.setup
    python = context.env.get("UV_PYTHON") or _PYTHON
    # Recipes' scripts call pip too.
    context.run(uv, "venv", "--no-project", "--seed", "--python", python, venv)
    env = login_node_env(context)
    for git in setup.install_scripts:
        clone = clone_of(context, git.repo_key)
        script = str(git.install_method.path)
        context.run_to_end("bash", script, cwd=clone, env=env, name=script)
    if not setup.dependencies.pip:
        return
    constraints = venv / "constraints.txt"
    constraints.write_text("".join(f"{line}\n" for line in _constraints(context)))
    given = env.get("UV_CONSTRAINT", "").split()
    options = [f"--constraints={path}" for path in (constraints, *given)]
    # One by one, since recipes rely on a later entry replacing what an earlier one installed.
    for entry in setup.dependencies.pip:
        folder = clone_of(context, entry.repo_key) if entry.repo_key else context.recipe.folder
        target = entry.install_target if entry.repo_key else entry.package
        editable = ["--editable"] if entry.editable else ["--"]
        context.run(uv, "pip", "install", *options, *editable, target, cwd=folder, env=env)
    # A package from a repository seldom pins its libraries, and may no longer work with them.
    modules = [entry.package for entry in setup.dependencies.pip if entry.repo_key]
    names = [name for name in modules if name.isidentifier()]
    context.run(venv / "bin/python3", "-c", _IMPORT, *names, cwd=venv, env=env, name="The import")


def _constraints(context: RecipeContext) -> Iterator[str]:
    keys = {entry.repo_key for entry in context.declared.setup.dependencies.pip if entry.repo_key}
    for text, constraint in _CONSTRAINTS.items():
        search = ["grep", "-rqF", "--include=*.py", text]
        if any(commands.run([*search, str(clone_of(context, key))]).ok for key in keys):
            yield constraint
