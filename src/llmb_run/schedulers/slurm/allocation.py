"""Asking the controller about an allocation: whether it runs, and what it holds on each node."""

import os
import re
from collections import Counter
from dataclasses import dataclass, replace

from llmb_run.config.cluster.slurm import gpus_by_type
from llmb_run.contract.errors import SystemFailure, UserError
from llmb_run.runs.run import COMPLETING, ENDED, RUNNING
from llmb_run.schedulers.slurm.client import SlurmFailure, ask_slurm, classify
from llmb_run.schedulers.slurm.controller import Controller
from llmb_run.topology.hostlist import expand

# `scontrol --details` prints such a line for each group of nodes that are alike.
_SHARE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=(\S+) .*GRES=(\S*)", re.MULTILINE)


@dataclass(frozen=True)
class NodeShare:
    """What an allocation holds on one node."""

    cpus: int
    # By their type in the GRES.
    gpus: Counter[str | None]


@dataclass(frozen=True)
class SlurmAllocation:
    """A Slurm job, as the controller shows it."""

    id: str
    state: str
    uid: int
    partition: str
    reservation: str | None
    is_exclusive: bool
    # In the order in which Slurm numbers the nodes.
    nodes: dict[str, NodeShare]

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED or self.state == COMPLETING


def current_allocation() -> SlurmAllocation | None:
    """Return the allocation that this process is in, or None if it has none that still runs."""
    job_id = os.environ.get("SLURM_JOB_ID", "")
    if not job_id.isdecimal():
        return None
    # On another cluster, the same id belongs to another job.
    if theirs := os.environ.get("SLURM_CLUSTER_NAME"):
        ours = Controller.ask().cluster_name
        if ours and ours != theirs:
            raise UserError(
                f"Allocation {job_id} is on the cluster {theirs}, and Slurm's commands here go to "
                f"{ours}. Run this on one of the allocation's nodes, or unset SLURM_JOB_ID."
            )
    found = find_allocation(job_id)
    if found is None or found.state != RUNNING or found.uid != os.getuid():
        return None
    usable = _usable_cpus()
    nodes = {
        node: replace(share, cpus=min(share.cpus, usable.get(node, share.cpus)))
        for node, share in found.nodes.items()
    }
    return replace(found, nodes=nodes)


def granted_nodes() -> list[str]:
    """Return the nodes that this process's allocation began with, if its variables say."""
    listed = os.environ.get("SLURM_JOB_NODELIST")
    return expand(listed) if listed else []


def _usable_cpus() -> dict[str, int]:
    """Read a list such as 72(x2),36. Unlike scontrol's, it respects --threads-per-core."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    counts = [int(cpus) for cpus, repeats in groups for _ in range(int(repeats or 1))]
    return dict(zip(granted_nodes(), counts, strict=False))


def find_allocation(job_id: str) -> SlurmAllocation | None:
    """Return the job, or None if the controller does not show it. Raises if it does not answer."""
    answer = ask_slurm("scontrol", "--details", "show", "job", job_id)
    if not answer.ok and classify(answer) is not SlurmFailure.UNKNOWN_JOB:
        raise SystemFailure(f"Could not ask Slurm about allocation {job_id}: {answer.error}")
    # The id of an array or a heterogeneous job also lists its other parts.
    for text in re.split(r"^(?=JobId=)", answer.out, flags=re.MULTILINE):
        if text.startswith(f"JobId={job_id} "):
            return _parsed(job_id, text)
    return None


def _parsed(job_id: str, text: str) -> SlurmAllocation:
    # Each of these begins a line, so a job's name or comment cannot be mistaken for it.
    fields = dict(reversed(re.findall(r"^ +(\w+)=(\S*)", text, re.MULTILINE)))
    uid = re.search(r"\((\d+)\)$", fields.get("UserId", ""))
    if uid is None or not {"JobState", "Partition"} <= fields.keys():
        raise SystemFailure(f"Could not read the output of `scontrol show job {job_id}`.")
    reservation = re.search(r"^ .*\bReservation=(?!\(null\))(\S+)", text, re.MULTILINE)
    return SlurmAllocation(
        id=job_id,
        state=fields["JobState"],
        uid=int(uid[1]),
        partition=fields["Partition"],
        reservation=reservation[1] if reservation else None,
        is_exclusive=fields.get("OverSubscribe") == "NO",
        nodes={
            node: NodeShare(_count(cpu_ids), gpus_by_type(gres))
            for nodes, cpu_ids, gres in _SHARE.findall(text)
            for node in expand(nodes)
        },
    )


def _count(ranges: str) -> int:
    """Count the numbers in a list such as 0-3,8."""
    found = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return sum(int(last or first) - int(first) + 1 for first, last in found)
