"""The GPUs of a machine, as nvidia-smi or amd-smi tells them, and as Slurm's names hint at them."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmb_run.config.cluster import ClusterConfig
from llmb_run.contract.hardware import AMD, HARDWARE, NVIDIA, gpu_type_of, nominal_memory_gb
from llmb_run.launch import commands
from llmb_run.site.checks import WARN, Check, check

Runner = Callable[[Sequence[str]], commands.CommandResult]


@dataclass(frozen=True)
class Gpus:
    gpu_type: str
    count: int
    vendor: str
    memory_gb: float | None


def find_gpus(run: Runner = commands.run, vendors: Sequence[str] = (NVIDIA, AMD)) -> Gpus | None:
    """Those of this machine, or of the one on which `run` runs a command."""
    for vendor in vendors:
        if devices := _LISTERS[vendor](run):
            name = devices[0][0]
            gpu_type = gpu_type_of(name) or _type_named(name)
            sizes = [mib for _, mib in devices if mib]
            memory_gb = nominal_memory_gb(gpu_type, min(sizes) / 1024) if sizes else None
            return Gpus(gpu_type, len(devices), vendor, memory_gb)
    return None


def hinted_type(text: str) -> str | None:
    """The table's device in a GRES, a feature or a partition's name, such as nvidia_h100_pcie."""
    for key in sorted(HARDWARE, key=len, reverse=True):
        pattern = key.replace("-", "[-_]?(?:\\d+gb?[-_])?")
        if re.search(rf"(?<![a-z]){pattern}(?!\d|[-_]?nvl\b)", text.lower()):
            return key
    return None


def hinted_memory_gb(gpu_type: str | None, text: str) -> float | None:
    """Only the size of a known variant counts, since a feature such as 512gb is the host's."""
    size = HARDWARE[gpu_type].variant_memory_gb if gpu_type in HARDWARE else None
    return size if size and re.search(rf"(?<!\d){size:g}g", text.lower()) else None


def agreement(config: ClusterConfig, found: Gpus) -> Check:
    """Whether jobs are planned for the device that they will run on."""
    planned, seen = config.hardware.memory_gb, f"{found.gpu_type} with {found.memory_gb} GB"
    if found.gpu_type != config.gpu_type and found.gpu_type in HARDWARE:
        bad = f"the GPUs are {seen}, and the config has {config.gpu_type}"
        return Check("gpu type", WARN, bad, f"Set gpu_type to {found.gpu_type}.")
    is_enough = not found.memory_gb or (planned and planned <= 1.1 * found.memory_gb)
    room = f"{planned:g} GB" if planned else "an unknown size"
    bad = f"the GPUs are {seen}, but jobs are planned for {room}"
    return check("gpu memory", is_enough, seen, bad, f"Set device_memory_gb to {found.memory_gb}.")


def _nvidia(run: Runner) -> list[tuple[str, float | None]]:
    """Each GPU's name and MiB. One that shares the host's memory reports [N/A]."""
    answer = run(["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"])
    rows = [line.partition(",") for line in answer.out.splitlines() if answer.ok and line]
    return [(name, _number(memory)) for name, _, memory in rows]


def _amd(run: Runner) -> list[tuple[str, float | None]]:
    answer = run(["amd-smi", "static", "--asic", "--vram", "--json"])
    # Notices may come first. From ROCm 7 on, the list is inside an object.
    document = re.search(r"^[\[{].*", answer.out, re.MULTILINE | re.DOTALL)
    try:
        listed = json.loads(document[0]) if answer.ok and document else []
        gpus = listed["gpu_data"] if isinstance(listed, dict) else listed
        return [(gpu["asic"]["market_name"], _number(str(gpu["vram"]["size"]))) for gpu in gpus]
    except (ValueError, KeyError, TypeError):
        return []


_LISTERS = {NVIDIA: _nvidia, AMD: _amd}


def _number(text: str) -> float | None:
    digits = re.search(r"\d+", text)
    return float(digits[0]) if digits else None


def _type_named(device_name: str) -> str:
    """For a device that the table lacks. It never collides with a key of the table."""
    name = re.sub(r"nvidia|geforce|amd|instinct|[^a-z0-9]", "", device_name.lower())
    return f"{name}-other" if name in HARDWARE else name
