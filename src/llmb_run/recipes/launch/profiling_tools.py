"""Mounting a recipe's pinned Nsight Systems and CUPTI over those in its image."""

import re
from functools import cache
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.recipe import for_gpu
from llmb_run.contract.errors import UserError, Warn
from llmb_run.planning.job import OutsideJob
from llmb_run.recipes.declarations import RecipeImage, Tools, image_path, tool_folder
from llmb_run.schedulers import commands

IMAGE_VARIABLE = "RUN_CONF_IMAGE"
MOUNTS_VARIABLE = "RUN_CONF_MOUNTS"
# Where NVIDIA's images keep both tools. Listing only these folders is much faster.
_SEARCHED = ("usr/local/cuda*", "opt/nvidia")


def add_tool_mounts(env: dict[str, str], cluster: Cluster, job: OutsideJob, warn: Warn) -> None:
    """Add a mount for each pinned tool that the user does not mount already."""
    config = cluster.config
    for tool in Tools.model_fields:
        version = for_gpu(job.recipe.metadata.tools.get(tool), config.gpu_type)
        if not version:
            continue
        folder = tool_folder(config.llmb_install, tool, version)
        if not folder.exists():
            raise UserError(
                f"Profiling {job.recipe.key} needs {folder}. Run `llmb-install express "
                f"--workloads {job.recipe.key}`, or drop -p."
            )
        given = env.get(MOUNTS_VARIABLE, "")
        if str(folder) in given:
            continue
        override = env.get(IMAGE_VARIABLE)
        images = [Path(override)] if override else recipe_images(cluster, job)
        files = _files_in(images[0]) if images else []
        mounts = _nsys_mounts(folder, files) if tool == "nsys" else _cupti_mounts(folder, files)
        if mounts:
            env[MOUNTS_VARIABLE] = ",".join([given, *mounts]).lstrip(",")
        else:
            warn(
                f"unsquashfs could not locate {tool} in the image, so the image's own version is "
                f"used. To use the pinned one, mount {folder} over it with {MOUNTS_VARIABLE}."
            )


def recipe_images(cluster: Cluster, job: OutsideJob) -> list[Path]:
    """Return the files of the images that the job's recipe names."""
    config = cluster.config
    return [
        image_path(config.llmb_install, RecipeImage.model_construct(**entry))
        for entry in job.recipe.image_entries(config.gpu_type)
    ]


@cache
def _files_in(image: Path) -> list[str]:
    listed = commands.run(["unsquashfs", "-ls", str(image), *_SEARCHED])
    return re.findall(r"^squashfs-root(/.*)", listed.out, re.MULTILINE)


def _nsys_mounts(folder: Path, files: list[str]) -> list[str]:
    """Return a mount for each installation, which has nsys in both bin/ and target-linux-*/."""
    found = (re.fullmatch(r"(.+)/target-linux-[^/]+/nsys", name) for name in files)
    roots = dict.fromkeys(match[1] for match in found if match)
    return [f"{folder}:{root}" for root in roots if f"{root}/bin/nsys" in files]


def _cupti_mounts(folder: Path, files: list[str]) -> list[str]:
    """Return a mount for each copy of the library that programs load, such as libcupti.so.13."""
    name = f"libcupti.so.{folder.name.partition('.')[0]}"
    library = folder / "lib" / name
    in_toolkit = rf"/usr/local/cuda[^/]*/(targets|extras/CUPTI)/.*/{re.escape(name)}"
    return [f"{library.resolve()}:{path}" for path in files if re.fullmatch(in_toolkit, path)]
