"""Importing a recipe's container images with enroot."""

import shlex
import shutil
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.recipes.declarations import RecipeImage, fingerprint, image_path
from llmb_run.recipes.setup.journal import draft
from llmb_run.recipes.setup.step import Kind, RecipeContext, SetupStep

# The start of a squashfs file: its magic number, and at byte 40 its length.
_SUPERBLOCK = struct.Struct("<4s36xQ")
_JOB_TIME_LIMIT = "1:00:00"


def image_steps(context: RecipeContext, in_job: bool) -> Iterator[SetupStep]:
    """Yield a step for each image. It runs as a job if asked to, or if enroot is not here."""
    architecture = context.node_architecture
    in_job = in_job or not shutil.which("enroot", path=context.env["PATH"])
    for image in context.declared.container.images:
        path = image_path(context.install, image)
        yield SetupStep(
            name=f"image {image.file_name}",
            kind=Kind.FILE,
            fingerprint=fingerprint(image.enroot_uri, architecture),
            work=partial(_import, context, image, path, in_job),
            is_present=partial(is_complete, path),
            advice=(
                "Check the registry's entry in ~/.config/enroot/.credentials, or import "
                f"{image.url} for {architecture} elsewhere and copy it to {path}."
            ),
        )


def is_complete(path: Path) -> bool:
    """Whether the file is a complete squashfs, and not an interrupted import or copy."""
    try:
        with path.open("rb") as file:
            magic, length = _SUPERBLOCK.unpack(file.read(_SUPERBLOCK.size))
    except (FileNotFoundError, struct.error):
        return False
    return bool(magic == b"hsqs" and length <= path.stat().st_size)


def _import(context: RecipeContext, image: RecipeImage, path: Path, in_job: bool) -> None:
    with draft(path) as drafts:
        new = drafts / path.name
        options = ("--arch", context.node_architecture, "--output", str(new))
        command = ["enroot", "import", *options, image.enroot_uri]
        if in_job:
            _import_in_job(context, command)
            # NFS may report the file as missing until the folder is changed from this machine.
            (drafts / ".written").touch()
        else:
            context.run(*command)
        if not is_complete(new):
            raise UserError("enroot succeeded, but did not write a complete image.")
        context.put(new, path)


def _import_in_job(context: RecipeContext, command: list[str]) -> None:
    # Unpacking takes more memory than a site gives to one core.
    exclusive = "" if "exclusive" in context.cluster.slurm.omitted else "--exclusive "
    env = {"SBATCH_TIMELIMIT": _JOB_TIME_LIMIT, **context.env, **context.slurm_variables(False)}
    context.run_job(f"--nodes=1 {exclusive}--wrap={shlex.quote(shlex.join(command))}", env)
