"""Dense peak rates and memory of one rank's device. Sources are in docs/metrics.md."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

CPU = "cpu"


@dataclass(frozen=True)
class Hardware:
    name: str
    # Matches the name that the driver reports. A variant with other peaks must not match.
    reported_as: str
    peak_tflops: Mapping[str, float]
    memory_gb: float
    per_node: int | None
    compute_capability: float | None = None


def _peaks(half: float, fp32: float, fp8: float | None = None) -> dict[str, float]:
    return {"bf16": half, "fp16": half, "fp32": fp32} | ({"fp8": fp8} if fp8 else {})


HARDWARE = {
    "t4": Hardware("T4", r"\bT4\b", {"fp16": 65, "fp32": 8.1}, 16, None, 7.5),
    "l4": Hardware("L4", r"\bL4\b", _peaks(121, 30.3, 242), 24, None, 8.9),
    "a100": Hardware("A100", r"\bA100\b", _peaks(312, 19.5), 80, 8, 8.0),
    "h100": Hardware("H100 SXM", r"\bH100\b.*(HBM3|SXM)", _peaks(989, 67, 1979), 80, 8, 9.0),
    "h100-pcie": Hardware("H100 PCIe", r"\bH100\b.*PCIe", _peaks(756, 51, 1513), 80, None, 9.0),
    "h200": Hardware("H200 SXM", r"\bH200\b(?!.*NVL)", _peaks(989, 67, 1979), 141, 8, 9.0),
    "b200": Hardware("B200", r"\bB200\b", _peaks(2250, 80, 4500), 180, 8, 10.0),
    "b300": Hardware("B300", r"\bB300\b", _peaks(2250, 80, 4500), 270, 8, 10.3),
    "gb200": Hardware("GB200", r"\bGB200\b", _peaks(2450, 80, 4900), 186, 4, 10.0),
    "gb300": Hardware("GB300", r"\bGB300\b", _peaks(2450, 80, 4900), 279, 4, 10.3),
    # A Trainium rank is a half (trn1) or a quarter (trn2) of a chip.
    "trn1": Hardware("Trainium1 core", r"\btrn1n?\b", _peaks(95, 23.75, 95), 17.18, 32),
    "trn2": Hardware("Trainium2 core", r"\btrn2\b", _peaks(166.75, 45.25, 324.75), 25.77, 64),
}


def identify(device_name: str) -> Hardware | None:
    """The table's entry for a device as its driver names it; never a guess."""
    if "MIG" in device_name:  # a slice of a GPU has only part of its peak
        return None
    return next((h for h in HARDWARE.values() if re.search(h.reported_as, device_name)), None)
