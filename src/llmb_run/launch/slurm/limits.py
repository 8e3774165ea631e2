"""Finding jobs that exceed their partition's limits, which Slurm lets wait for ever."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.resources import clock, seconds
from llmb_run.launch.slurm.client import ask_slurm
from llmb_run.launch.slurm.options import sbatch_options
from llmb_run.planning.job import Job, NativeJob


def exceeded_limits(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[str]:
    """Yield a message for each reason that one of the jobs can never start."""
    listing = ask_slurm("scontrol", "--oneliner", "show", "partition").out
    partitions = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in listing.splitlines()]
    for job in jobs:
        name = _partition_name(cluster, job)
        for partition in partitions:
            if name:
                is_used = partition.get("PartitionName") == name
            else:
                is_used = partition.get("Default") == "YES"
            if is_used:
                for reason in _reasons(job, partition):
                    yield f"{job.name} at scale {job.scale} can never start: {reason}"


def _partition_name(cluster: Cluster, job: Job) -> str | None:
    if isinstance(job, NativeJob):
        options = sbatch_options(cluster, job, Path())
    else:
        options = job.slurm_extras
    return options.get("partition") or cluster.slurm.gpu.get("SBATCH_PARTITION")


def _reasons(job: Job, partition: Mapping[str, str]) -> Iterator[str]:
    label = f"partition {partition['PartitionName']}"
    # A limit may also be UNLIMITED.
    node_limits = [
        int(partition[key])
        for key in ("MaxNodes", "TotalNodes")
        if partition.get(key, "").isdecimal()
    ]
    if node_limits and job.nodes and job.nodes > min(node_limits):
        yield f"it needs {job.nodes} nodes, and {label} gives a job {min(node_limits)}"
    max_time = partition.get("MaxTime", "")
    if isinstance(job, NativeJob) and max_time[:1].isdecimal():
        time_limit_s = job.allocation.time_limit_s
        if time_limit_s > seconds(max_time):
            yield f"its time_limit is {clock(time_limit_s)}, and {label} allows {max_time}"
    if partition.get("State", "UP") != "UP":
        yield f"{label} is {partition['State']}"
