"""Finding jobs that exceed their partition's limits, which Slurm would leave pending for ever."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.resources import clock, seconds
from llmb_run.planning.job import Job, NativeJob
from llmb_run.schedulers.slurm.client import ask_slurm, cluster_flags
from llmb_run.schedulers.slurm.options import sbatch_options


def exceeded_limits(cluster: Cluster, jobs: Sequence[Job]) -> Iterator[str]:
    """Yield a message for each reason that one of the jobs can never start."""
    partitions_of = cache(_partitions)
    for job in jobs:
        options = job.placement.as_options()
        if isinstance(job, NativeJob):
            options = sbatch_options(cluster, job, Path())
        name = options.get("partition") or cluster.slurm.gpu.get("SBATCH_PARTITION")
        if cluster.slurm.omits("partition") and not options.get("partition"):
            continue  # the site routes the job
        reasons = [
            list(_reasons(job, partition, has_time="time" in options))
            for flags in cluster_flags(cluster, options)
            for partition in partitions_of(*flags)
            if _is_used(partition, name)
        ]
        # Where Slurm has a choice, one place that can run the job is enough.
        if all(reasons):
            for reason in dict.fromkeys(chain(*reasons)):
                yield f"{job.name} at scale {job.scale} can never start: {reason}"


def _partitions(*flags: str) -> list[dict[str, str]]:
    listing = ask_slurm("scontrol", *flags, "--oneliner", "show", "partition").out
    return [dict(re.findall(r"(\w+)=(\S+)", line)) for line in listing.splitlines()]


def _is_used(partition: Mapping[str, str], names: str | None) -> bool:
    if names:
        return partition.get("PartitionName") in names.split(",")
    return partition.get("Default") == "YES"


def _reasons(job: Job, partition: Mapping[str, str], has_time: bool) -> Iterator[str]:
    label = f"partition {partition['PartitionName']}"
    # A limit may also be UNLIMITED.
    node_limits = [
        int(partition[key])
        for key in ("MaxNodes", "TotalNodes")
        if partition.get(key, "").isdecimal()
    ]
    if node_limits and job.nodes and job.nodes > min(node_limits):
        yield f"it needs {job.nodes} nodes, and {label} allows {min(node_limits)}"
    max_time = partition.get("MaxTime", "")
    if isinstance(job, NativeJob) and has_time and max_time[:1].isdecimal():
        time_limit_s = job.allocation.time_limit_s
        if time_limit_s > seconds(max_time):
            yield f"its time_limit is {clock(time_limit_s)}, and {label} allows {max_time}"
    if partition.get("State", "UP") != "UP":
        yield f"{label} is {partition['State']}"
