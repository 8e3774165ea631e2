"""Dense peak rates and memory of one rank's device. Sources are in docs/metrics.md.

The L4's FP8 peak is half of a published figure with sparsity, and the H100 NVL's is twice its bf16.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

CPU = "cpu"
# In a workload's metadata, this stands for every GPU that has no entry of its own.
ANY_GPU = "any_gpu"
NVIDIA, AMD, AWS = "nvidia", "amd", "aws"
DTYPES = ("fp32", "bf16", "fp16", "fp8")
_WITHOUT_FP8 = ("fp32", "bf16", "fp16")


class Variant(NamedTuple):
    """A version of a device with the same peaks but a different memory size, and its label."""

    label: str
    memory_gb: float


@dataclass(frozen=True)
class Hardware:
    """One type of device: its peak rates, its memory and the dtypes that it supports."""

    name: str
    # Matches the name that the driver reports. A variant with other peaks must not match.
    reported_as: str
    # By dtype, and for `tf32`. A peak that is not confirmed is left out.
    peak_tflops: Mapping[str, float]
    # What the driver reports, in units of 10^9 bytes. An "80 GB" H100 has 85.
    memory_gb: float | None
    per_node: int | None
    compute_capability: float | None = None
    vendor: str = NVIDIA
    dtypes: tuple[str, ...] = DTYPES
    variant: Variant | None = None
    # Collective bandwidth in each direction in a typical system, used to rank layouts. The first is
    # 0 if a node's devices have no NVLink or equivalent.
    nvlink_gb_per_s: float = 0
    network_gb_per_s: float = 22
    # The maximum number of nodes in one NVLink domain.
    nvlink_nodes: int = 1
    # Whether it reaches its CPU over NVLink-C2C, and not over PCIe.
    has_c2c: bool = False

    def segment(self, nodes: int) -> int:
        """Return the largest divisor of a job's node count that fits in one NVLink domain."""
        return max(size for size in range(1, self.nvlink_nodes + 1) if nodes % size == 0)

    @property
    def is_gpu(self) -> bool:
        return self.vendor in (NVIDIA, AMD)

    @property
    def is_described(self) -> bool:
        """Whether its memory or a peak rate is known. If neither is, the name may be a typo."""
        return bool(self.memory_gb or self.peak_tflops)


def _peaks(half: float, **others: float) -> dict[str, float]:
    return {"bf16": half, "fp16": half, **others}


_HOPPER = _peaks(989, fp32=67, tf32=494.5, fp8=1979)
_BLACKWELL = _peaks(2250, fp32=80, tf32=1125, fp8=4500)
_GRACE_BLACKWELL = _peaks(2450, fp32=80, tf32=1250, fp8=4900)
_NVLINK4: dict[str, Any] = {"nvlink_gb_per_s": 360, "network_gb_per_s": 45}
_NVLINK5: dict[str, Any] = {"nvlink_gb_per_s": 720, "network_gb_per_s": 45}
_NVLINK5_800G: dict[str, Any] = _NVLINK5 | {"network_gb_per_s": 90}
_NVL72: dict[str, Any] = {"nvlink_nodes": 18, "has_c2c": True}
_INSTINCT: dict[str, Any] = {"vendor": AMD, "nvlink_gb_per_s": 300, "network_gb_per_s": 45}

HARDWARE = {
    "t4": Hardware(
        "T4", r"\bT4\b", {"fp16": 65, "fp32": 8.1}, 16, None, 7.5, dtypes=("fp32", "fp16")
    ),
    "l4": Hardware("L4", r"\bL4\b", _peaks(121, fp32=30.3, tf32=60, fp8=242), 24, None, 8.9),
    "l40s": Hardware("L40S", r"\bL40S\b", _peaks(362, fp32=91.6, fp8=733), 48, None, 8.9),
    "a100": Hardware(
        "A100",
        r"\bA100\b",
        _peaks(312, fp32=19.5, tf32=156),
        85,
        8,
        8.0,
        dtypes=_WITHOUT_FP8,
        variant=Variant("40g", 42),
        nvlink_gb_per_s=240,
    ),
    "h100": Hardware("H100 SXM", r"\bH100\b.*(HBM3|SXM)", _HOPPER, 85, 8, 9.0, **_NVLINK4),
    "h100-pcie": Hardware(
        "H100 PCIe", r"\bH100\b.*PCIe", _peaks(756, fp32=51, tf32=378, fp8=1513), 85, None, 9.0
    ),
    "h100-nvl": Hardware("H100 NVL", r"\bH100 NVL\b", _peaks(835, fp8=1670), 100, None, 9.0),
    "h200": Hardware("H200 SXM", r"\bH200\b(?!.*NVL)", _HOPPER, 150, 8, 9.0, **_NVLINK4),
    "gh200": Hardware(
        "GH200", r"\bGH200\b", _HOPPER, 102, None, 9.0, variant=Variant("144g", 153), has_c2c=True
    ),
    "b200": Hardware("B200", r"\bB200\b", _BLACKWELL, 192, 8, 10.0, **_NVLINK5),
    "b300": Hardware("B300", r"\bB300\b", _BLACKWELL, 288, 8, 10.3, **_NVLINK5_800G),
    "gb200": Hardware("GB200", r"\bGB200\b", _GRACE_BLACKWELL, 198, 4, 10.0, **_NVLINK5, **_NVL72),
    "gb300": Hardware(
        "GB300", r"\bGB300\b", _GRACE_BLACKWELL, 298, 4, 10.3, **_NVLINK5_800G, **_NVL72
    ),
    "mi300x": Hardware(
        "MI300X", r"\bMI300X\b", _peaks(1307, fp32=163.4, fp8=2610), 206, 8, **_INSTINCT
    ),
    "mi325x": Hardware(
        "MI325X", r"\bMI325X\b", _peaks(1300, fp32=163.4, fp8=2610), 274, 8, **_INSTINCT
    ),
    "mi355x": Hardware(
        "MI355X", r"\bMI355X\b", _peaks(2500, fp32=157.3, fp8=5000), 309, 8, **_INSTINCT
    ),
    # A Trainium rank is a half (trn1) or a quarter (trn2) of a chip.
    "trn1": Hardware(
        "Trainium1 core", r"\btrn1n?\b", _peaks(95, fp32=23.75, fp8=95), 17.18, 32, vendor=AWS
    ),
    "trn2": Hardware(
        "Trainium2 core", r"\btrn2\b", _peaks(166.75, fp32=45.25, fp8=324.75), 25.77, 64, vendor=AWS
    ),
}
# MIG instances, and virtual GPUs such as GRID A100-4C, L4-6Q or H100XM-1-10C.
_SLICE = re.compile(r"\bMIG\b|\bGRID\b|-\d+[ABCQ]$")


def identify(device_name: str) -> Hardware | None:
    """Return the table's entry for the name that the driver reports, or None."""
    return HARDWARE.get(gpu_type_of(device_name) or "")


def gpu_type_of(device_name: str) -> str | None:
    """Return the table's key for the name that the driver reports, or None."""
    if _SLICE.search(device_name):  # it has only part of its GPU's peak
        return None
    for gpu_type, hardware in HARDWARE.items():
        if re.search(hardware.reported_as, device_name):
            return gpu_type
    return None


def is_gpu(device_name: str, wanted: str) -> bool:
    """Whether the driver's name for a GPU is the one that a person wrote, such as `H100 SXM`."""
    key = gpu_type_of(wanted)
    for name, hardware in HARDWARE.items():
        if _letters(wanted).removeprefix("nvidia") in (_letters(name), _letters(hardware.name)):
            return gpu_type_of(device_name) == name
    if key and key != gpu_type_of(device_name):
        return False
    # A word may be written without its spaces, as in `rtx4090`.
    words = (r"[\s-]?".join(_letters(word)) for word in re.split(r"[\s_-]+", wanted))
    return all(re.search(rf"\b{word}\b", device_name, re.IGNORECASE) for word in words if word)


def _letters(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())


def hardware_of(
    gpu_type: str,
    vendor: str | None = None,
    memory_gb: float | None = None,
    peak_tflops: Mapping[str, float] | None = None,
) -> Hardware:
    """Return the table's entry for a device, with the cluster config's overrides applied."""
    peaks = peak_tflops or {}
    listed = HARDWARE.get(gpu_type) or _unlisted(gpu_type, peaks)
    if vendor in (None, listed.vendor) and memory_gb in (None, listed.memory_gb) and not peaks:
        return listed  # planning calls this thousands of times
    return replace(
        listed,
        vendor=vendor if vendor and listed.is_gpu else listed.vendor,
        memory_gb=memory_gb or listed.memory_gb,
        peak_tflops={**listed.peak_tflops, **peaks},
    )


def planned_memory_gb(gpu_type: str, reported_bytes: float) -> float:
    """Return the memory to plan for, given the size that the driver reports.

    The reported size varies a little between drivers, so the table's figure is used if it is within
    3%.
    """
    hardware = hardware_of(gpu_type)
    reported_gb = reported_bytes / 1e9
    for listed in (hardware.memory_gb, hardware.variant and hardware.variant.memory_gb):
        if listed and abs(reported_gb / listed - 1) < 0.03:
            return listed
    return math.floor(reported_gb)


def has_grouped_matmul(vendor: str, compute_capability: float | None, dtype: str) -> bool:
    """Return whether torch has a grouped matmul kernel for a GPU: bf16 on Hopper and Blackwell.

    An NVIDIA GPU whose compute capability is unknown is assumed to have one.
    """
    is_supported = compute_capability is None or int(compute_capability) in (9, 10)
    return vendor == NVIDIA and dtype == "bf16" and is_supported


def _unlisted(gpu_type: str, peaks: Mapping[str, float]) -> Hardware:
    if gpu_type == CPU:
        return Hardware(CPU, CPU, {}, None, None, vendor=CPU)
    # Infer its dtypes from its peaks. Every GPU has fp32 and fp16, and recent ones have bf16.
    missing = set()
    if "fp8" not in peaks:
        missing.add("fp8")
    if "fp16" in peaks and "bf16" not in peaks:
        missing.add("bf16")
    dtypes = tuple(dtype for dtype in DTYPES if dtype not in missing)
    vendor = AMD if re.match(r"mi\d", gpu_type) else NVIDIA
    return Hardware(gpu_type, gpu_type, {}, None, None, vendor=vendor, dtypes=dtypes)
