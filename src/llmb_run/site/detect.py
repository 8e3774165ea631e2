"""What Slurm offers, as proposals for a new config."""

import getpass
import re
from dataclasses import dataclass

from llmb_run.launch.commands import ask_slurm
from llmb_run.site.gpus import hinted_memory_gb, hinted_type


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    gpus_per_node: int
    gpu_type: str | None
    # Of a variant, such as the 40 GB A100.
    memory_gb: float | None = None


def partitions() -> list[Partition]:
    """Those with GPUs first. Empty where no Slurm answers."""
    found: dict[str, Partition] = {}
    for line in ask_slurm("sinfo", "--noheader", "--format=%P|%G|%f").out.splitlines():
        name, gres, features = line.split("|", 2)
        gpus = re.search(r"\bgpu(?::([^:,(]+))?:(\d+)", gres)
        known = hinted_type(gres) or hinted_type(features) or hinted_type(name)
        memory_gb = hinted_memory_gb(known, line)
        count = int(gpus[2]) if gpus else 0
        partition = Partition(name.rstrip("*"), name.endswith("*"), count, known, memory_gb)
        found.setdefault(partition.name, partition)
    return sorted(found.values(), key=lambda p: (not p.gpus_per_node, not p.is_default))


def accounts() -> list[str]:
    """The user's default account first. Empty where Slurm keeps no accounts."""
    query = ("sacctmgr", "--noheader", "--parsable2", "show")
    default = ask_slurm(*query, "user", getpass.getuser(), "format=defaultaccount")
    others = ask_slurm(*query, "associations", f"user={getpass.getuser()}", "format=account")
    return list(dict.fromkeys(default.out.split() + others.out.split())) if others.ok else []
