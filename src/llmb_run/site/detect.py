"""What this machine and its Slurm offer, as proposals for a new config."""

import getpass
import re
from collections.abc import Iterable
from dataclasses import dataclass

from llmb_run.contract.hardware import CPU, HARDWARE, identify
from llmb_run.launch.commands import ask_slurm, run


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    gpus_per_node: int
    gpu_type: str | None


def partitions() -> list[Partition]:
    """Those with GPUs first. Empty where no Slurm answers."""
    found: dict[str, Partition] = {}
    for line in ask_slurm("sinfo", "--noheader", "--format=%P|%G|%f").out.splitlines():
        name, gres, features = line.split("|", 2)
        gpus = re.search(r"\bgpu(?::([^:,(]+))?:(\d+)", gres)
        known = _known_type([gres, features, name])
        partition = Partition(
            name.rstrip("*"), name.endswith("*"), int(gpus[2]) if gpus else 0, known
        )
        found.setdefault(partition.name, partition)
    return sorted(found.values(), key=lambda p: (not p.gpus_per_node, not p.is_default))


def accounts() -> list[str]:
    """The user's default account first. Empty where Slurm keeps no accounts."""
    query = ("sacctmgr", "--noheader", "--parsable2", "show")
    default = ask_slurm(*query, "user", getpass.getuser(), "format=defaultaccount")
    others = ask_slurm(*query, "associations", f"user={getpass.getuser()}", "format=account")
    return list(dict.fromkeys(default.out.split() + others.out.split())) if others.ok else []


def local_gpus() -> tuple[str, int | None]:
    answer = run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"])
    names = answer.out.splitlines() if answer.ok else []
    if not names:
        return CPU, None
    key = next((key for key, hardware in HARDWARE.items() if hardware is identify(names[0])), None)
    return key or re.sub(r"nvidia|geforce|[^a-z0-9]", "", names[0].lower()), len(names)


def _known_type(texts: Iterable[str]) -> str | None:
    words = [word for text in texts for word in re.findall(r"[a-z]+\d+", text.lower())]
    return next((word for word in words if word in HARDWARE), None)
