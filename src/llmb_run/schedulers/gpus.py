"""Finding a machine's GPUs through nvidia-smi or amd-smi."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmb_run.config.cluster.model import ClusterConfig
from llmb_run.contract.hardware import AMD, HARDWARE, NVIDIA, gpu_type_of, planned_memory_gb
from llmb_run.schedulers import commands
from llmb_run.schedulers.doctor.checks import WARN, DoctorCheck, check

Runner = Callable[[Sequence[str]], commands.CommandResult]
# A GPU's name and its memory in MiB, which is None if it shares the host's memory.
_FoundGpu = tuple[str, float | None]


@dataclass(frozen=True)
class Gpus:
    """The GPUs of one machine. If they differ, it has the most common type and least memory."""

    gpu_type: str
    count: int
    vendor: str
    memory_gb: float | None
    # The distinct model names.
    names: tuple[str, ...] = ()


def find_gpus(run: Runner = commands.run, vendors: Sequence[str] = (NVIDIA, AMD)) -> Gpus | None:
    """Return the GPUs of the machine on which `run` runs a command: by default, this one."""
    for vendor in vendors:
        if devices := _LISTERS[vendor](run):
            names = Counter(name for name, _ in devices)
            [(name, _)] = names.most_common(1)
            gpu_type = gpu_type_of(name) or _unlisted_type(name)
            sizes = [memory_mib for _, memory_mib in devices if memory_mib]
            memory_gb = planned_memory_gb(gpu_type, min(sizes) * 2**20) if sizes else None
            return Gpus(gpu_type, len(devices), vendor, memory_gb, tuple(names))
    return None


def check_against_config(config: ClusterConfig, found: Gpus) -> DoctorCheck:
    """Check that jobs are planned for the device that they will run on."""
    seen = f"{found.gpu_type} with {found.memory_gb} GB"
    if found.gpu_type != config.gpu_type and found.gpu_type in HARDWARE:
        detail = f"the GPUs are {seen}, and the config has {config.gpu_type}"
        return DoctorCheck("gpu type", WARN, detail, f"Set gpu_type to {found.gpu_type}.")
    planned_gb = config.hardware.memory_gb
    is_enough = not found.memory_gb or (
        planned_gb is not None and planned_gb <= 1.1 * found.memory_gb
    )
    planned = f"{planned_gb:g} GB" if planned_gb else "an unknown size"
    if is_enough and len(found.names) > 1:
        detail = f"the GPUs differ: {', '.join(found.names)}"
        return DoctorCheck(
            "gpu type", WARN, detail, "Give jobs one kind of GPU, or the slowest sets the pace."
        )
    return check(
        "gpu memory",
        is_enough,
        good=seen,
        bad=f"the GPUs are {seen}, but jobs are planned for {planned}",
        fix=f"Set device_memory_gb to {found.memory_gb}.",
    )


def _list_nvidia(run: Runner) -> list[_FoundGpu]:
    result = run(["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"])
    if not result.ok:
        return []
    rows = [line.partition(",") for line in result.out.splitlines() if line]
    return [(name, _first_number(memory)) for name, _, memory in rows]


def _list_amd(run: Runner) -> list[_FoundGpu]:
    result = run(["amd-smi", "static", "--asic", "--vram", "--json"])
    # Notices may come before the JSON.
    document = re.search(r"^[\[{].*", result.out, re.MULTILINE | re.DOTALL)
    if not result.ok or not document:
        return []
    try:
        listed = json.loads(document[0])
        # From ROCm 7 on, the list is inside an object.
        gpus = listed["gpu_data"] if isinstance(listed, dict) else listed
        return [(gpu["asic"]["market_name"], _first_number(gpu["vram"]["size"])) for gpu in gpus]
    except (ValueError, KeyError, TypeError):
        return []


_LISTERS = {NVIDIA: _list_nvidia, AMD: _list_amd}


def _first_number(value: object) -> float | None:
    digits = re.search(r"\d+", str(value))
    return float(digits[0]) if digits else None


def _unlisted_type(device_name: str) -> str:
    """Return a gpu_type for a device that is not in the hardware table, avoiding its keys."""
    name = re.sub(r"nvidia|geforce|amd|instinct|[^a-z0-9]", "", device_name.lower())
    return f"{name}-other" if name in HARDWARE else name
