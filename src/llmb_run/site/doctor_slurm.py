"""The doctor's checks of Slurm. Some of them run a step of a second on a compute node."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.slurm import options_of
from llmb_run.contract.errors import suggest
from llmb_run.contract.hardware import CPU
from llmb_run.launch import commands
from llmb_run.launch.sbatch_options import gpu_request
from llmb_run.launch.scheduler import Refused
from llmb_run.launch.script import job_python
from llmb_run.launch.slurm import Slurm
from llmb_run.planning.job import Job
from llmb_run.site import detect
from llmb_run.site.checks import FAIL, OK, WARN, Check, check
from llmb_run.site.gpus import agreement, find_gpus

# Prints the paths and programs that are missing.
_LOOK_AROUND = (
    'hostname; for name; do test -e "$name" || command -v "$name" >/dev/null || echo "$name"; done'
)


def slurm_checks(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[Check]:
    if not shutil.which("sbatch"):
        yield Check(
            "scheduler",
            FAIL,
            "sbatch is not on the PATH",
            "Use a login node, or set `scheduler: local`.",
        )
        return
    ping = commands.ask_slurm("scontrol", "ping")
    if " is UP" not in ping.out:
        said = (ping.out.strip() or ping.error or "no answer").splitlines()[0]
        yield Check(
            "scheduler",
            FAIL,
            said,
            "Check SLURM_CONF, or ask the administrator about slurmctld.",
            system=True,
        )
        return
    yield Check("scheduler", OK, ping.out.splitlines()[0])
    basics = [*_account(cluster), *_partitions(cluster)]
    yield from basics
    yield from _plugins(cluster, jobs)
    if jobs and all(each.status != FAIL for each in basics):
        yield from _requests(cluster, jobs)
        yield from _seen_from_a_node(cluster, jobs)


def _account(cluster: Cluster) -> Iterator[Check]:
    account, known = cluster.slurm.gpu.get("SBATCH_ACCOUNT"), detect.accounts()
    if account and known:
        fix = f"Set slurm.account to one of: {', '.join(known)}."
        yield check(
            "account", account.lower() in known, account, f"you have no account '{account}'", fix
        )


def _partitions(cluster: Cluster) -> Iterator[Check]:
    known, config, slurm = {p.name: p for p in detect.partitions()}, cluster.config, cluster.slurm
    of_gpus, of_cpus = (
        kind.get("SBATCH_PARTITION", "").split(",") for kind in (slurm.gpu, slurm.cpu)
    )
    for name in filter(None, dict.fromkeys(of_gpus + of_cpus)):
        fix = f"Use one of: {', '.join(known)}.{suggest(name, known)}"
        yield check("partition", name in known, name, f"there is no partition '{name}'", fix)
    partition = known.get(of_gpus[0])
    if partition is None or config.gpu_type == CPU or config.gpu_type.startswith("trn"):
        return
    asked, has = config.gpus_per_node or slurm.gres[1] or 1, partition.gpus_per_node
    if not gpu_request(cluster, 1, 1):
        fix = "Set gpus_per_node, or slurm.gpu_request, unless whole nodes come with their GPUs."
        bad = f"jobs ask for no GPU, though {partition.name} has them as a GRES"
        yield check("gpu request", not has, "none is needed", bad, fix, WARN)
    else:
        fix = f"Set gpus_per_node to {has}." if has else "Set slurm.gpu_request to none."
        text = f"the config has {asked} GPU(s) a node, and {partition.name} has {has}"
        yield check("gpu request", asked <= has, text, text, fix)


def _plugins(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[Check]:
    uses_mpi = any(job.native and job.native.uses_mpi for job in jobs)
    if uses_mpi and cluster.config.mpi_launcher == "mpirun":
        found = shutil.which("mpirun")
        yield check(
            "mpi",
            found,
            f"{found}",
            "mpirun is not on the PATH",
            "Load MPI's module, or set mpi_launcher to srun.",
        )
    elif uses_mpi:
        listed = commands.ask_slurm("srun", "--mpi=list")
        yield check(
            "mpi",
            "pmix" in listed.out + listed.error,
            "srun has pmix",
            "srun has no pmix",
            "Set mpi_launcher to mpirun.",
        )
    if any((own := cluster.container(job.recipe.key)) and own.runtime == "pyxis" for job in jobs):
        is_there = "--container-image" in commands.ask_slurm("srun", "--help").out
        fix = "Have Pyxis installed, or set container.runtime to apptainer."
        yield check("container", is_there, "srun has Pyxis", "srun has no Pyxis plugin", fix)


def _requests(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[Check]:
    """Only what stops even the smallest job is a failure."""
    for job in jobs:
        status, warnings = FAIL if job is jobs[0] else WARN, list[str]()
        slurm = Slurm(cluster, warnings.append)
        slurm.preflight([job])
        for text in warnings:
            yield Check(
                "limits",
                status,
                text.rstrip("."),
                "Lower time_limit or the scale, or use another partition.",
            )
        try:
            said = "" if warnings else slurm.test_only(job)
        except Refused as refusal:
            reason = " ".join(str(refusal).split())
            keys = (
                "slurm.gpu_request and gpu_gres"
                if "gres" in reason
                else "the GPU request, memory, cpus_per_node and qos"
            )
            yield Check(
                "request",
                status,
                f"{job.name} at scale {job.scale}: {reason}",
                f"Check {keys} in the config.",
            )
            if job is jobs[0]:
                return
        else:
            if job is jobs[0] and said:
                yield Check("request", OK, f"Slurm would take {job.name} at scale {job.scale}")


def _seen_from_a_node(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[Check]:
    install, site = cluster.config.llmb_install, options_of(cluster.slurm.gpu)
    pythons = {
        job_python(cluster, j.recipe.key) for j in jobs if not cluster.container(j.recipe.key)
    }
    options = {
        name: site[name] for name in ("account", "partition", "qos", "reservation") if name in site
    }
    flags = [f"--{name}={value}" for name, value in (options | gpu_request(cluster, 1, 1)).items()]
    programs = needed_programs(cluster, jobs)

    def on_a_node(command: Sequence[str]) -> commands.CommandResult:
        step = ("--immediate=15", "--nodes=1", "--ntasks=1", "--time=1", "--chdir=/")
        return commands.ask_slurm("srun", *step, "--job-name=llmb-doctor", *flags, *command)

    try:
        with tempfile.NamedTemporaryFile(dir=install, prefix=".doctor-") as mark:
            paths = [mark.name, *sorted(p for p in pythons if Path(p).exists())]
            answer = on_a_node(["bash", "-c", _LOOK_AROUND, "-", *paths, *programs])
    except OSError:
        return  # the check of the install has said so
    if not answer.ok:
        reason = re.sub(r"\s+", " ", answer.error)
        yield Check(
            "nodes",
            WARN,
            f"no node could be asked what it sees: {reason}",
            "Try again when one is free.",
        )
        return
    node, *missing = answer.out.replace(mark.name, str(install)).splitlines()
    unseen = [name for name in missing if name not in programs]
    fix = "Move it to a file system that the compute nodes share."
    yield check(
        "nodes",
        not unseen,
        f"{node} sees the install",
        f"{node} does not see {' or '.join(unseen)}",
        fix,
    )
    for program, fix in programs.items():
        good, bad = f"{node} has {program}", f"{node} has no {program}"
        yield check("programs", program not in missing, good, bad, fix)
    hardware = cluster.config.hardware
    if hardware.is_gpu and (found := find_gpus(on_a_node, [hardware.vendor])):
        yield agreement(cluster.config, found)
    elif hardware.is_gpu:
        fix = "Check the driver and the GPU request."
        yield Check(
            "gpu memory", WARN, "the node's SMI tool showed no GPU, so it is unchecked", fix
        )


def needed_programs(cluster: Cluster, jobs: Sequence[Job]) -> dict[str, str]:
    """What the jobs outside containers run on their nodes, and what to do if it is missing."""
    config, programs = cluster.config, {}
    on_host = [job for job in jobs if not cluster.container(job.recipe.key)]
    if config.hardware.is_gpu and any(job.params.get("compile") for job in on_host):
        compiler = config.environment.get("CC") or os.environ.get("CC") or "gcc"
        programs[compiler] = "Install it with Python's headers, set CC, or use --set compile=false."
    if on_host and config.profiler == "nsys":
        programs["nsys"] = "Load Nsight Systems' module, or set profiler to torch."
    return programs
