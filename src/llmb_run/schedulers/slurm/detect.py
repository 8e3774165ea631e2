"""Asking Slurm for its partitions and the user's accounts."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmb_run.config.cluster.slurm import gpus_by_type
from llmb_run.contract.hardware import HARDWARE
from llmb_run.schedulers.commands import login_name
from llmb_run.schedulers.slurm.client import ask_slurm


@dataclass(frozen=True)
class Partition:
    """A partition as sinfo shows it, described by its nodes with the most GPUs."""

    name: str
    is_default: bool
    gpus_per_node: int
    # None if neither its GRES, its features nor its name mention a known device.
    gpu_type: str | None
    # Set only for a variant, such as the 40 GB A100.
    memory_gb: float | None = None
    # For each kind of node, its GPUs by their type in the GRES.
    node_gpus: tuple[Counter[str | None], ...] = ()


def partitions(cluster_flags: Sequence[Sequence[str]] = ((),)) -> list[Partition]:
    """Return the partitions, those with GPUs first, or none if Slurm does not respond."""
    kinds_of_node: dict[str, list[Partition]] = {}
    for flags in cluster_flags:
        listing = ask_slurm("sinfo", *flags, "--noheader", "--format=%P|%G|%f").out
        # sinfo has a line for each kind of node, and with --clusters a heading.
        for line in listing.splitlines():
            if line.count("|") >= 2:
                partition = _partition(line)
                kinds_of_node.setdefault(partition.name, []).append(partition)
    found = [
        replace(
            max(kinds, key=lambda kind: kind.gpus_per_node),
            node_gpus=tuple(gpus for kind in kinds for gpus in kind.node_gpus),
        )
        for kinds in kinds_of_node.values()
    ]
    return sorted(
        found,
        key=lambda partition: (not partition.gpus_per_node, not partition.is_default),
    )


def _partition(line: str) -> Partition:
    name, gres, features = line.split("|", 2)
    gpus = gpus_by_type(gres)
    hints = [*(kind for kind, _ in gpus.most_common() if kind), features, name]
    gpu_type = next(filter(None, map(hinted_type, hints)), None)
    return Partition(
        name=name.rstrip("*"),
        is_default=name.endswith("*"),
        gpus_per_node=gpus.total(),
        gpu_type=gpu_type,
        memory_gb=hinted_memory_gb(gpu_type, line),
        node_gpus=(gpus,),
    )


def accounts() -> list[str]:
    """Return the user's accounts, the default one first, or none if Slurm keeps no accounts."""
    show = ("sacctmgr", "--noheader", "--parsable2", "show")
    user = login_name()
    default = ask_slurm(*show, "user", user, "format=defaultaccount")
    associated = ask_slurm(*show, "associations", f"user={user}", "format=account")
    if not associated.ok:
        return []
    return list(dict.fromkeys(default.out.split() + associated.out.split()))


def hinted_type(text: str) -> str | None:
    """Find a known device in a GRES, a feature or a partition's name, such as nvidia_h100_pcie."""
    for key in sorted(HARDWARE, key=len, reverse=True):
        pattern = key.replace("-", "[-_]?(?:\\d+gb?[-_])?")
        if re.search(rf"(?<![a-z]){pattern}(?!\d|[-_]?nvl\b)", text.lower()):
            return key
    return None


def hinted_memory_gb(gpu_type: str | None, text: str) -> float | None:
    """Find the memory of a known GPU variant. Any other size, such as 512gb, is the host's."""
    variant = HARDWARE[gpu_type].variant if gpu_type in HARDWARE else None
    if variant and re.search(rf"(?<!\d){variant.label}", text.lower()):
        return variant.memory_gb
    return None
