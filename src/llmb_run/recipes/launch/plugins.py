"""The doctor's checks for the Slurm plugins that outside recipes need."""

import re
from collections.abc import Iterator, Sequence

from llmb_run.config.cluster.model import Cluster
from llmb_run.planning.job import OutsideJob
from llmb_run.recipes.launch.launcher_types import submits_itself
from llmb_run.schedulers.doctor.checks import DoctorCheck
from llmb_run.schedulers.slurm.doctor.plugins import pmix_check, pyxis_check


def plugin_checks(cluster: Cluster, jobs: Sequence[OutsideJob]) -> Iterator[DoctorCheck]:
    """Check Pyxis and PMIx for the outside recipes that use them."""
    with_pyxis = set()
    with_pmix = set()
    for job in jobs:
        recipe = job.recipe
        scripts = "".join(_text_of_scripts(job))
        has_images = bool(recipe.images(cluster.config.gpu_type))
        if has_images or "--container-image" in scripts:
            with_pyxis.add(recipe.key)
        # A self-submitting recipe goes through NeMo-Run, whose srun asks for PMIx.
        if (has_images and submits_itself(job)) or re.search(r"--mpi[= ]+[\"']?pmix", scripts):
            with_pmix.add(recipe.key)
    if with_pyxis:
        yield pyxis_check(f"Install Pyxis and enroot for {', '.join(sorted(with_pyxis))}.")
    if with_pmix:
        yield pmix_check(f"Build Slurm --with-pmix for {', '.join(sorted(with_pmix))}.")


def _text_of_scripts(job: OutsideJob) -> Iterator[str]:
    """Yield the lines of the recipe's shell scripts, without their comments."""
    folder = job.recipe.folder
    for path in {folder / job.recipe.script, *folder.glob("*.sh")}:
        try:
            lines = path.read_text(errors="replace").splitlines(keepends=True)
        except OSError:
            continue  # the environment check reports a missing script
        yield from (line for line in lines if not line.lstrip().startswith("#"))
