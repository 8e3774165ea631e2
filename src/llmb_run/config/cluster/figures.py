"""Reads the figures of the `acceptance` section as people write them, such as `5%` and `2:1`."""

import re
from typing import Any

# A tolerance that allows any speed.
ANY_SPEED = 1.0
_NUMBER = r"(\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d*\.?\d+(?:[eE][-+]?\d+)?)"
# By the unit that a figure is stored in: the other units that it may be written in.
_UNITS: dict[str, dict[str, float]] = {
    "TFLOPS": {"TFLOP/s": 1, "TFLOPs": 1, "tflops": 1, "PFLOPS": 1e3, "GFLOPS": 1e-3},
    "GB/s": {
        "GBps": 1,
        "TB/s": 1e3,
        "MB/s": 1e-3,
        "GiB/s": 2**30 / 1e9,
        "MiB/s": 2**20 / 1e9,
        **dict.fromkeys(("Gb/s", "Gbps", "Gbit/s"), 1 / 8),
        **dict.fromkeys(("Mb/s", "Mbps", "Mbit/s"), 1 / 8e3),
    },
    "Gb/s": {**dict.fromkeys(("G", "Gb", "Gbps", "Gbit", "Gbit/s", "GbE"), 1), "Tb/s": 1e3},
    "µs": {"us": 1, "ms": 1e3},
}


def quantity(written: Any, unit: str) -> Any:
    """Return a number in this unit, from text such as `1,550`, `48 GB/s` or `400 Gb/s`."""
    if not isinstance(written, str):
        return written
    factors = {"": 1.0, unit: 1.0, **_UNITS.get(unit, {})}
    found = re.fullmatch(rf"(-?){_NUMBER}\s*(.*)", written.strip())
    if not found or found[3] not in factors:
        raise ValueError(f"must be a number in {unit}")
    return float(found[1] + found[2].replace(",", "")) * factors[found[3]]


def tolerance(written: Any, most: float) -> float:
    """Return the fraction by which a part may fall short, from `0.05`, `5%` or `any`."""
    text = str(written).strip()
    if text.lower() == "any":
        return ANY_SPEED
    found = re.fullmatch(rf"{_NUMBER}\s*(%?)", text)
    if not found:
        raise ValueError("must be the share that a part may fall short by, such as 5% or 0.05")
    share = float(found[1].replace(",", "")) / (100 if found[2] else 1)
    if 1 <= share <= 100 * most and not found[2]:
        raise ValueError(f"must be a share. For {share:g} percent, write {share:g}%")
    if share > most:
        fix = f"To ask for {share:.0%} of the speed, write {1 - share:.0%}. " if share < 1 else ""
        raise ValueError(
            f"is the share that a part may fall short by, and must be at most {most:.0%}. {fix}"
            "To allow any speed, write `any`"
        )
    return share


def ratio(written: Any) -> Any:
    """Return the number for text such as `2:1`."""
    if isinstance(written, str) and (found := re.fullmatch(rf"{_NUMBER}\s*:\s*{_NUMBER}", written)):
        if not float(found[2]):
            raise ValueError("must be a ratio such as 2:1")
        return float(found[1]) / float(found[2])
    return written
