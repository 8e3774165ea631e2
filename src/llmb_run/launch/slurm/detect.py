"""Asking Slurm for its partitions and the user's accounts."""

import re
from dataclasses import dataclass

from llmb_run.contract.hardware import HARDWARE
from llmb_run.launch.commands import login_name
from llmb_run.launch.slurm.client import ask_slurm


@dataclass(frozen=True)
class Partition:
    """A partition as sinfo shows it."""

    name: str
    is_default: bool
    gpus_per_node: int
    # None if neither its GRES, its features nor its name mention a known device.
    gpu_type: str | None
    # Of a variant, such as the 40 GB A100.
    memory_gb: float | None = None


def partitions() -> list[Partition]:
    """Return the partitions, those with GPUs first, or none if no Slurm answers."""
    found: dict[str, Partition] = {}
    for line in ask_slurm("sinfo", "--noheader", "--format=%P|%G|%f").out.splitlines():
        name, gres, features = line.split("|", 2)
        gpus = re.search(r"\bgpu(?::[^:,(]+)?:(\d+)", gres)
        gpu_type = hinted_type(gres) or hinted_type(features) or hinted_type(name)
        partition = Partition(
            name=name.rstrip("*"),
            is_default=name.endswith("*"),
            gpus_per_node=int(gpus[1]) if gpus else 0,
            gpu_type=gpu_type,
            memory_gb=hinted_memory_gb(gpu_type, line),
        )
        found.setdefault(partition.name, partition)
    return sorted(
        found.values(),
        key=lambda partition: (not partition.gpus_per_node, not partition.is_default),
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
    """Find the size of a known variant of the device. Any other, such as 512gb, is the host's."""
    size = HARDWARE[gpu_type].variant_memory_gb if gpu_type in HARDWARE else None
    if size and re.search(rf"(?<!\d){size:g}g", text.lower()):
        return size
    return None
