"""The doctor's checks of the plugins and programs that start MPI ranks and containers."""

import re
from collections.abc import Iterator, Sequence

from llmb_run.config.cluster.model import Cluster
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers.doctor.checks import DoctorCheck, check, program_check
from llmb_run.schedulers.slurm.client import ask_slurm

# Matches a whole line, since an error may also name the plugin. Older releases add `srun:`.
_PMIX_IS_LISTED = re.compile(r"^(srun:)?\s*pmix(_v\d+)?\s*$", re.MULTILINE)


def native_checks(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
    """Check MPI's launcher and Pyxis, if a job uses them."""
    uses_mpi = any(job.uses_mpi for job in jobs)
    if uses_mpi and cluster.config.mpi_launcher == "mpirun":
        yield program_check("mpi", "mpirun", "Load MPI's module, or set mpi_launcher to srun.")
    elif uses_mpi and not cluster.slurm.omits("mpi"):
        yield pmix_check("Set mpi_launcher to mpirun.")
    containers = [job.container for job in jobs]
    if any(container and container.runtime == "pyxis" for container in containers):
        yield pyxis_check("Have Pyxis installed, or set container.runtime to apptainer.")


def has_pyxis() -> bool:
    """Whether srun accepts Pyxis's options."""
    return "--container-image" in ask_slurm("srun", "--help").out


def pyxis_check(fix: str) -> DoctorCheck:
    """Check that srun has Pyxis."""
    return check(
        "container", has_pyxis(), good="srun has Pyxis", bad="srun has no Pyxis plugin", fix=fix
    )


def pmix_check(fix: str) -> DoctorCheck:
    """Check that srun lists PMIx."""
    plugins = ask_slurm("srun", "--mpi=list")
    is_listed = _PMIX_IS_LISTED.search(f"{plugins.out}\n{plugins.error}") is not None
    return check("mpi", is_listed, good="srun has pmix", bad="srun has no pmix", fix=fix)
