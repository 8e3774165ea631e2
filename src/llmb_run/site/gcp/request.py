"""The flags of `cluster gcp`, checked now so that a half-hour deployment does not fail on them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.hardware import CPU
from llmb_run.contract.text import as_list
from llmb_run.site.gcp.capacity import Capacity, parse_capacity
from llmb_run.site.gcp.home_disk import HomeDisk

_USUAL_MACHINE = {
    "t4": "n1-standard-96",
    "l4": "g2-standard-96",
    "a100": "a2-ultragpu-8g",
    "h100": "a3-highgpu-8g",
    "h200": "a3-ultragpu-8g",
    CPU: "n2-standard-4",
}
# The kind and number of GPUs in each machine type.
_MACHINES = {
    **{f"g2-standard-{cores}": ("l4", 1) for cores in (4, 8, 12, 16, 32)},
    **{f"g2-standard-{12 * gpus}": ("l4", gpus) for gpus in (2, 4, 8)},
    **{f"a2-{line}gpu-{n}g": ("a100", n) for line in ("high", "ultra") for n in (1, 2, 4, 8)},
    "a2-megagpu-16g": ("a100", 16),
    **{f"a3-highgpu-{gpus}g": ("h100", gpus) for gpus in (1, 2, 4, 8)},
    "a3-megagpu-8g": ("h100", 8),
    "a3-ultragpu-8g": ("h200", 8),
}
# Most regions have a, b and c. These do not.
_ZONE_LETTERS = {"us-east1": "bcd", "europe-west1": "bcd"}


@dataclass(frozen=True)
class GcpPartition:
    """Nodes of one machine type. `kind` is their GPU type or `cpu`, and names the partition."""

    kind: str
    machine_type: str
    gpus_per_node: int
    nodes: int
    capacity: Capacity = field(default_factory=Capacity)


@dataclass(frozen=True)
class GcpRequest:
    """The cluster to deploy, and where."""

    project: str
    bucket: str
    name: str
    region: str
    zones: list[str]
    # The default partition comes first, and the CPU partition last.
    partitions: list[GcpPartition]
    home: HomeDisk


def parse_request(
    project: str,
    bucket: str,
    name: str,
    region: str | None,
    zones: str | None,
    gpus: str,
    machine_types: Sequence[str],
    nodes: Sequence[str],
    *,
    spot: bool,
    flex_start: bool,
    reservations: Sequence[str],
    home: HomeDisk,
) -> GcpRequest:
    """Check the flags of `cluster gcp`, and fill in the defaults."""
    zone_list: list[str] = as_list((zones or "").lower())
    if not region:
        region = zone_list[0][:-2] if zone_list else "us-central1"
    region = region.lower()
    zone_list = zone_list or [f"{region}-{letter}" for letter in _ZONE_LETTERS.get(region, "abc")]
    bucket = bucket.removeprefix("gs://").rstrip("/")
    _require(
        "--project",
        project,
        r"([a-z0-9.-]+:)?[a-z]([a-z0-9-]{0,28}[a-z0-9])?",
        "a project id such as my-project-123",
    )
    _require(
        "--bucket",
        bucket,
        r"(?!goog)[a-z0-9][a-z0-9_-]{0,29}",
        "up to 30 lower-case letters, digits and hyphens",
    )
    _require(
        "--name",
        name,
        r"[a-z]([a-z0-9-]{0,18}[a-z0-9])?",
        "up to 20 lower-case letters, digits and hyphens",
    )
    _require("--region", region, r"[a-z]+-[a-z]+\d+", "a region such as us-central1")
    for zone in zone_list:
        _require("--zones", zone, rf"{region}-[a-z]", f"zones of {region}, such as {region}-b")
    partitions = _partitions(gpus, machine_types, nodes)
    machines = {partition.kind: partition.machine_type for partition in partitions}
    capacities = parse_capacity(machines, zone_list, spot, flex_start, reservations)
    partitions = [replace(each, capacity=capacities[each.kind]) for each in partitions]
    return GcpRequest(project, bucket, name, region, zone_list, partitions, home)


def _partitions(
    gpus: str, machine_types: Sequence[str], nodes: Sequence[str]
) -> list[GcpPartition]:
    machines = {}
    for kind in [*as_list(gpus.lower()), CPU]:
        _require("--gpus", kind, "|".join(_USUAL_MACHINE), f"one of {', '.join(_USUAL_MACHINE)}")
        machines[kind] = _USUAL_MACHINE[kind]
    machines |= {_gpus_of(machine.lower())[0]: machine.lower() for machine in machine_types}
    counts = dict.fromkeys(machines, 2)
    # A count for one partition wins over a count for all.
    for text in sorted(nodes, key=lambda text: "=" in text):
        pattern = rf"(({'|'.join(machines)})=)?[1-9]\d{{0,4}}"
        _require(
            "--nodes", text, pattern, f"a positive count, alone or after {'=, '.join(machines)}="
        )
        kind, _, count = text.rpartition("=")
        counts |= dict.fromkeys([kind] if kind else machines, int(count))
    return [
        GcpPartition(kind, machines[kind], _gpus_of(machines[kind])[1], counts[kind])
        for kind in sorted(machines, key=lambda kind: kind == CPU)
    ]


def _gpus_of(machine: str) -> tuple[str, int]:
    """Return the kind and number of GPUs in a node of this machine type."""
    if machine in _MACHINES:
        return _MACHINES[machine]
    plain = re.fullmatch(r"([necm]\dd?)-(?:standard|highmem|highcpu)-(\d+)", machine)
    if plain is None:
        raise UserError(
            f"--machine-type {machine} is unknown.{suggest(machine, _MACHINES)} Use an n1 for "
            "T4s, a g2, a2 or a3, or a CPU type."
        )
    if plain[1] != "n1":
        return CPU, 0
    cores = int(plain[2])
    if cores >= 32:
        return "t4", 4
    if cores >= 16:
        return "t4", 2
    return "t4", 1


def _require(flag: str, value: str, pattern: str, expected: str) -> None:
    if not re.fullmatch(pattern, value):
        raise UserError(f"{flag} must be {expected}, not '{value}'.")
