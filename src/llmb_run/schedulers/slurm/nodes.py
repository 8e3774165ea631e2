"""Asking Slurm for a partition's nodes, their states and the switches above them."""

import re
from collections import Counter
from collections.abc import Mapping

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.slurm import gpus_by_type
from llmb_run.contract.errors import SystemFailure, UserError, suggest
from llmb_run.runs.run import Run
from llmb_run.schedulers.base import NodePool, Unavailable, UnavailableKind
from llmb_run.schedulers.slurm.client import ask_slurm
from llmb_run.schedulers.slurm.controller import SlurmHandle
from llmb_run.schedulers.slurm.detect import hinted_type
from llmb_run.schedulers.slurm.gres import without_slices
from llmb_run.topology.hostlist import expand, in_order

_KIND_OF_STATE: dict[str, UnavailableKind] = {
    **dict.fromkeys(("allocated", "mixed"), "busy"),
    **dict.fromkeys(("drained", "draining", "fail", "failing", "inval"), "drained"),
    **dict.fromkeys(("down", "future", "unknown"), "down"),
    **dict.fromkeys(("reserved", "maint"), "reserved"),
}


def node_pool(cluster: Cluster, partition: str | None, reservation: str | None) -> NodePool:
    """Return the nodes of a partition: by default the config's, or else Slurm's default one."""
    answer = ask_slurm(
        "sinfo", *_cluster_flags(cluster), "--noheader", "--all", "--Node", "--format=%P|%N|%T|%E"
    )
    if not answer.ok:
        raise SystemFailure(f"Could not list Slurm's nodes: {answer.error}")
    rows = [line.split("|", 3) for line in answer.out.splitlines() if line.count("|") >= 3]
    known = list(dict.fromkeys(row[0].rstrip("*") for row in rows))
    default = next((row[0].rstrip("*") for row in rows if row[0].endswith("*")), "")
    name = partition or cluster.slurm.gpu.get("SBATCH_PARTITION") or default
    for wanted in name.split(","):
        if wanted not in known:
            raise UserError(
                f"Slurm has no nodes in a partition '{wanted}'.{suggest(wanted, known)} Use "
                f"--partition with one of: {', '.join(known)}."
            )
    has_reservation = bool(reservation or cluster.slurm.gpu.get("SBATCH_RESERVATION"))
    reasons = {
        node: _why_unavailable(state, remark.strip(), has_reservation)
        for row_partition, node, state, remark in rows
        if row_partition.rstrip("*") in name.split(",")
    }
    unavailable = {node: reason for node, reason in reasons.items() if reason}
    listed = {node: own for node, own in _gpus_of_nodes(cluster).items() if node in reasons and own}
    kinds = {node: own.most_common(1)[0][0] or "" for node, own in listed.items()}
    types = {kind: hinted_type(kind) for kind in set(kinds.values())}
    return NodePool(
        name,
        in_order(reasons),
        unavailable,
        gpus={node: own.total() for node, own in listed.items()},
        gpu_types={node: key for node, kind in kinds.items() if (key := types[kind])},
    )


def nodes_of(run: Run) -> list[str]:
    """Return the nodes that a job was given, from the controller or else from accounting."""
    job = [*SlurmHandle.of(run).cluster_flags, "--noheader", f"--jobs={run.record.job_id}"]
    for query in (
        ("squeue", *job, "--states=all", "--format=%N"),
        ("sacct", *job, "--allocations", "--parsable2", "--format=NodeList"),
    ):
        answer = ask_slurm(*query)
        # Other lines have a space: `None assigned`, and `CLUSTER: NAME`.
        lists = re.findall(r"^\S+$", answer.out, re.MULTILINE) if answer.ok else []
        if lists:
            return expand(lists[-1])
    return []


def must_boot(cluster: Cluster) -> bool:
    """Whether a job may be given a node that is powered down, as in a cloud."""
    partition = cluster.slurm.gpu.get("SBATCH_PARTITION")
    flags = [*_cluster_flags(cluster), *([f"--partition={partition}"] if partition else [])]
    states = ask_slurm("sinfo", *flags, "--noheader", "--format=%T").out
    # sinfo's suffixes for powered down, powering up and powering down.
    return any(mark in states for mark in "~#%")


def topology(cluster: Cluster, partition: str | None) -> str:
    """Return a partition's topology as scontrol prints it. It is empty if none is configured."""
    name = _topology_name(cluster, partition)
    answer = ask_slurm("scontrol", *_cluster_flags(cluster), "show", "topology", *name)
    # scontrol exits with 0 even if it could not load the topology.
    has_failed = not answer.ok or "slurm_load_topo" in answer.error
    if has_failed and not re.search("no topology|not supported", answer.error, re.IGNORECASE):
        raise SystemFailure(f"Could not read Slurm's topology: {answer.error}")
    return answer.out


def _topology_name(cluster: Cluster, partition: str | None) -> list[str]:
    """Return the topology that a partition names, as it may from Slurm 25.05 on."""
    answer = ask_slurm(
        "scontrol", *_cluster_flags(cluster), "--all", "--oneliner", "show", "partition"
    )
    if not answer.ok:
        raise SystemFailure(f"Could not list Slurm's partitions: {answer.error}")
    wanted = partition or cluster.slurm.gpu.get("SBATCH_PARTITION")
    names = {
        keys.get("Topology", "") for keys in partitions_in(answer.out) if is_among(keys, wanted)
    }
    if len(names) > 1:
        raise UserError(
            f"The partitions {wanted} have different topologies. Choose one with --partition."
        )
    return list(filter(None, names))


def partitions_in(listing: str) -> list[dict[str, str]]:
    """Parse the output of `scontrol --oneliner show partition`."""
    return [dict(re.findall(r"(\w+)=(\S+)", line)) for line in listing.splitlines()]


def is_among(partition: Mapping[str, str], names: str | None) -> bool:
    """Whether a job with this value of --partition may go to the partition."""
    if names:
        return partition.get("PartitionName") in names.split(",")
    return partition.get("Default") == "YES"


def _gpus_of_nodes(cluster: Cluster) -> dict[str, Counter[str | None]]:
    answer = ask_slurm(
        "sinfo", *_cluster_flags(cluster), "--noheader", "--all", "--Node", "--format=%N|%G"
    )
    if not answer.ok:
        raise SystemFailure(f"Could not list the GPUs of Slurm's nodes: {answer.error}")
    rows = [line.split("|") for line in answer.out.splitlines() if line.count("|") == 1]
    return {node: +without_slices(gpus_by_type(gres)) for node, gres in rows}


def _why_unavailable(state: str, remark: str, has_reservation: bool) -> Unavailable | None:
    # The state may have a suffix, such as * for not responding and ~ for powered down.
    word = re.sub("[^a-z_].*", "", state.lower())
    kind = _KIND_OF_STATE.get(word)
    if "*" in state and kind != "drained":
        kind = "down"
        remark = "Not responding" if remark == "none" else remark
    if kind is None or (kind == "reserved" and has_reservation):
        return None
    return Unavailable(kind, "" if remark == "none" else remark)


def _cluster_flags(cluster: Cluster) -> list[str]:
    name = cluster.slurm.gpu.get("SBATCH_CLUSTERS")
    return [f"--clusters={name}"] if name else []
