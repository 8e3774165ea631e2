"""The doctor's checks of Slurm. Some of them run a step of a second on a compute node."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from llmb_run.acceptance.evidence import DOWN
from llmb_run.acceptance.wording import some_nodes
from llmb_run.config import node_size
from llmb_run.config.cluster import Cluster
from llmb_run.config.slurm import Options, options_of
from llmb_run.contract.errors import LlmbError, UserError, suggest
from llmb_run.contract.hardware import CPU
from llmb_run.launch.checks import FAIL, OK, WARN, Check, check, problem_check
from llmb_run.launch.commands import CommandResult
from llmb_run.launch.gpus import check_against_config, find_gpus
from llmb_run.launch.runtime import job_python, needed_programs
from llmb_run.launch.slurm import detect, sbatch
from llmb_run.launch.slurm.client import ask_slurm
from llmb_run.launch.slurm.failures import Failure, classify
from llmb_run.launch.slurm.limits import exceeded_limits
from llmb_run.launch.slurm.nodes import DRAINED, node_pool
from llmb_run.launch.slurm.options import gpu_request
from llmb_run.planning.job import NativeJob

# Prints the node's name, then each argument that is neither a path nor a program there.
_PRINT_MISSING = (
    'hostname; for name; do test -e "$name" || command -v "$name" >/dev/null || echo "$name"; done'
)


def checks(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[Check]:
    """Check the controller and the config, then, if those pass, the jobs and a node."""
    controller = _controller()
    yield controller
    if controller.status == FAIL:
        return
    settings = [*_account(cluster), *_partitions(cluster)]
    yield from settings
    if all(result.status != FAIL for result in settings):
        yield from _nodes_out_of_service(cluster)
    yield from _plugins(cluster, jobs)
    if jobs and all(result.status != FAIL for result in settings):
        try:
            yield from _requests(cluster, jobs)
        except UserError as error:  # an option that no #SBATCH line can hold
            yield problem_check("request", str(error), "Correct it in the config.")
        yield from _node_files(cluster, jobs)


def _controller() -> Check:
    if not shutil.which("sbatch"):
        fix = "Use a login node, or set `scheduler: local`."
        return Check("scheduler", FAIL, "sbatch is not on the PATH", fix)
    ping = ask_slurm("scontrol", "ping")
    first_line = (ping.out.strip() or ping.error or "no answer").splitlines()[0]
    if " is UP" not in ping.out:
        fix = "Check SLURM_CONF, or ask the administrator about slurmctld."
        return Check("scheduler", FAIL, first_line, fix, system=True)
    return Check("scheduler", OK, first_line)


def _account(cluster: Cluster) -> Iterator[Check]:
    account = cluster.slurm.gpu.get("SBATCH_ACCOUNT")
    known = detect.accounts()
    if account and known:
        yield check(
            "account",
            account.lower() in known,
            good=account,
            bad=f"you have no account '{account}'",
            fix=f"Set slurm.account to one of: {', '.join(known)}.",
        )


def _partitions(cluster: Cluster) -> Iterator[Check]:
    known = {partition.name: partition for partition in detect.partitions()}
    gpu_names = cluster.slurm.gpu.get("SBATCH_PARTITION", "").split(",")
    cpu_names = cluster.slurm.cpu.get("SBATCH_PARTITION", "").split(",")
    for name in dict.fromkeys(gpu_names + cpu_names):
        if name:
            yield check(
                "partition",
                name in known,
                good=name,
                bad=f"there is no partition '{name}'",
                fix=f"Use one of: {', '.join(known)}.{suggest(name, known)}",
            )
    gpu_type = cluster.config.gpu_type
    if gpu_names[0] in known and gpu_type != CPU and not gpu_type.startswith("trn"):
        yield _gpu_request(cluster, known[gpu_names[0]])


def _nodes_out_of_service(cluster: Cluster) -> Iterator[Check]:
    try:
        pool = node_pool(cluster, None, None)
    except LlmbError as error:
        yield Check("node states", WARN, str(error), "Check the partition with sinfo.")
        return
    by_reason: dict[str, list[str]] = {}
    for node, reason in pool.unavailable.items():
        if reason.startswith((DRAINED, DOWN)):
            by_reason.setdefault(reason, []).append(node)
    listed = "; ".join(f"{some_nodes(nodes)} {reason}" for reason, nodes in by_reason.items())
    yield check(
        "node states",
        not by_reason,
        good=f"none of the {len(pool.nodes)} node(s) of {pool.name} is drained or down",
        bad=f"some of the {len(pool.nodes)} node(s) of {pool.name} take no jobs: {listed}",
        fix="Ask the administrator. `llmb-run accept` cannot pass until they are tested.",
        severity=WARN,
    )


def _gpu_request(cluster: Cluster, partition: detect.Partition) -> Check:
    available = partition.gpus_per_node
    if not gpu_request(cluster, 1, 1):
        return check(
            "gpu request",
            available == 0,
            good="none is needed",
            bad=f"jobs ask for no GPU, though {partition.name} has them as a GRES",
            fix="Set gpus_per_node, or slurm.gpu_request, unless whole nodes come with their GPUs.",
            severity=WARN,
        )
    try:
        asked = node_size.set_by_user(cluster) or 1
    except UserError as error:
        return problem_check("gpu request", error.problems[0], "Set gpus_per_node.")
    detail = f"the config has {asked} GPU(s) a node, and {partition.name} has {available}"
    fix = f"Set gpus_per_node to {available}." if available else "Set slurm.gpu_request to none."
    return check("gpu request", asked <= available, good=detail, bad=detail, fix=fix)


def _plugins(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[Check]:
    uses_mpi = any(job.uses_mpi for job in jobs)
    if uses_mpi and cluster.config.mpi_launcher == "mpirun":
        mpirun = shutil.which("mpirun")
        yield check(
            "mpi",
            mpirun is not None,
            good=str(mpirun),
            bad="mpirun is not on the PATH",
            fix="Load MPI's module, or set mpi_launcher to srun.",
        )
    elif uses_mpi:
        plugins = ask_slurm("srun", "--mpi=list")
        yield check(
            "mpi",
            "pmix" in plugins.out + plugins.error,
            good="srun has pmix",
            bad="srun has no pmix",
            fix="Set mpi_launcher to mpirun.",
        )
    containers = [cluster.container(job.recipe.key) for job in jobs]
    if any(container and container.runtime == "pyxis" for container in containers):
        yield check(
            "container",
            "--container-image" in ask_slurm("srun", "--help").out,
            good="srun has Pyxis",
            bad="srun has no Pyxis plugin",
            fix="Have Pyxis installed, or set container.runtime to apptainer.",
        )


def _requests(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[Check]:
    """Ask Slurm about each job. Only what stops even the smallest is a failure."""
    for job in jobs:
        is_smallest = job is jobs[0]
        severity = FAIL if is_smallest else WARN
        exceeded = list(exceeded_limits(cluster, [job]))
        for message in exceeded:
            fix = "Lower time_limit or the scale, or use another partition."
            yield Check("limits", severity, message, fix)
        if exceeded:
            continue
        label = f"{job.name} at scale {job.scale}"
        result = sbatch.test_only(cluster, job)
        if not result.ok:
            if classify(result) is Failure.BAD_GPU_REQUEST:
                fix = "Check slurm.gpu_request and gpu_gres in the config."
            else:
                fix = "Check the GPU request, memory, cpus_per_node and qos in the config."
            yield Check("request", severity, f"{label}: {_one_line(result.error)}", fix)
            if is_smallest:
                return
        elif is_smallest:
            yield Check("request", OK, f"Slurm would take {label}")


def _node_files(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[Check]:
    """Check that a compute node sees the install, the Pythons and the programs, then its GPUs."""
    install = cluster.config.llmb_install
    on_host = {job.recipe.key for job in jobs if not cluster.container(job.recipe.key)}
    pythons = {job_python(cluster, key) for key in on_host}
    programs = needed_programs(cluster, jobs)
    try:
        # A new file tells the install from a node's own folder of the same name.
        with tempfile.NamedTemporaryFile(dir=install, prefix=".doctor-") as marker:
            paths = [marker.name, *sorted(python for python in pythons if Path(python).exists())]
            result = _run_on_node(cluster, ["bash", "-c", _PRINT_MISSING, "-", *paths, *programs])
    except OSError:
        return  # the check of the install has reported it
    if not result.ok:
        detail = f"no node could be asked what it sees: {_one_line(result.error)}"
        yield Check("nodes", WARN, detail, "Try again when one is free.")
        return
    node, *missing = result.out.replace(marker.name, str(install)).splitlines()
    missing_paths = [name for name in missing if name not in programs]
    yield check(
        "nodes",
        not missing_paths,
        good=f"{node} sees the install",
        bad=f"{node} does not see {' or '.join(missing_paths)}",
        fix="Move it to a file system that the compute nodes share.",
    )
    for program, fix in programs.items():
        yield check(
            "programs",
            program not in missing,
            good=f"{node} has {program}",
            bad=f"{node} has no {program}",
            fix=fix,
        )
    if cluster.config.hardware.is_gpu:
        yield _node_gpus(cluster)


def _node_gpus(cluster: Cluster) -> Check:
    found = find_gpus(partial(_run_on_node, cluster), [cluster.config.hardware.vendor])
    if found is None:
        detail = "the node's SMI tool showed no GPU, so it is unchecked"
        return Check("gpu memory", WARN, detail, "Check the driver and the GPU request.")
    return check_against_config(cluster.config, found)


def _run_on_node(cluster: Cluster, command: Sequence[str]) -> CommandResult:
    site = options_of(cluster.slurm.gpu)
    options: Options = {
        name: site[name] for name in ("account", "partition", "qos", "reservation") if name in site
    }
    options |= gpu_request(cluster, 1, 1)
    return ask_slurm(
        "srun",
        "--immediate=15",
        "--nodes=1",
        "--ntasks=1",
        "--time=1",
        "--chdir=/",
        "--job-name=llmb-doctor",
        *(f"--{name}={value}" for name, value in options.items()),
        *command,
    )


def _one_line(text: str) -> str:
    return " ".join(text.split())
