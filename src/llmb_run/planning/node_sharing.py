"""Preventing the jobs of a batch from sharing a node and slowing each other down."""

import math
from collections.abc import Sequence
from dataclasses import replace

from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.layers import merged_resources
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.slurm import options_of
from llmb_run.config.placement import Options, Placement
from llmb_run.contract.errors import Warn
from llmb_run.contract.hardware import CPU
from llmb_run.planning.job import Job, NativeJob, native_jobs

# Slurm starts a job with this dependency once the user's earlier jobs of its name have ended.
_SINGLETON = "singleton"


def in_turn(cluster: Cluster, jobs: Sequence[Job], warn: Warn) -> list[Job]:
    """Return the jobs, with same-named ones that could share a node set to run one at a time."""
    sharing = [
        job for job in _on_shared_nodes(cluster, jobs) if not is_asked_to_share(cluster, job)
    ]
    by_name: dict[str, list[NativeJob]] = {}
    for job in sharing:
        by_name.setdefault(job.name, []).append(job)
    # By id(), since the repeats of a job are one object.
    queued: dict[int, Job] = {}
    at_once: list[NativeJob] = []
    for alike in by_name.values():
        dependencies = {id(job): _dependency(cluster, job) for job in alike}
        if not _fit_on_one_node(cluster, alike) or None in dependencies.values():
            at_once += alike
            continue
        at_once.append(min(alike, key=lambda job: job.ranks_per_node))
        for job in alike:
            if id(job) not in queued:
                waiting = Placement.of({"dependency": dependencies[id(job)]})
                queued[id(job)] = replace(job, placement=job.placement | waiting)
    if _fit_on_one_node(cluster, at_once):
        fix = "--set exclusive=true gives each its own nodes."
        if cluster.slurm.omits("exclusive"):
            fix = "Submit them one at a time, with --wait."
        warn(f"Some of these jobs may share a node, and then slow each other down. {fix}")
    return [queued.get(id(job), job) for job in jobs]


def may_share_a_node(cluster: Cluster, jobs: Sequence[Job]) -> bool:
    """Return whether Slurm has room for two of these jobs on one node."""
    return _fit_on_one_node(cluster, _on_shared_nodes(cluster, jobs))


def is_asked_to_share(cluster: Cluster, job: NativeJob) -> bool:
    """Return whether the user or the config has said that the job may run beside others."""
    asked = merged_resources(cluster, job.recipe.key, job.overrides)
    return asked.exclusive is False or "oversubscribe" in _given_options(job)


def _on_shared_nodes(cluster: Cluster, jobs: Sequence[Job]) -> list[NativeJob]:
    if not cluster.config.traits.takes_sbatch_options:
        return []
    return [job for job in native_jobs(jobs) if not _has_nodes_to_itself(job)]


def _has_nodes_to_itself(job: NativeJob) -> bool:
    given = _given_options(job)
    if "exclusive" in given:
        # Both of these allow the same user's other jobs on the node.
        return given["exclusive"] not in ("user", "mcs")
    return job.allocation.exclusive


def _fit_on_one_node(cluster: Cluster, jobs: Sequence[NativeJob]) -> bool:
    """Whether any two of the jobs fit on one node together."""
    if len(jobs) < 2:
        return False
    if cluster.config.gpu_type == CPU or cluster.slurm.gpu_request == "none":
        return True
    two_smallest = sorted(job.ranks_per_node for job in jobs)[:2]
    return sum(two_smallest) <= (node_size.for_native_jobs(cluster) or math.inf)


def _dependency(cluster: Cluster, job: NativeJob) -> str | None:
    """Return the job's dependency with `singleton` added, or None if Slurm would reject it."""
    given = _given_options(job).get("dependency")
    if not given:
        return None if cluster.slurm.omits("dependency") else _SINGLETON
    if "?" in given:  # Slurm cannot combine "any of" with a required dependency
        return None
    return given if _SINGLETON in given.split(",") else f"{given},{_SINGLETON}"


def _given_options(job: NativeJob) -> Options:
    return options_of(job.environment) | job.placement.as_options()
