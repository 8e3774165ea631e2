"""Reads a node's InfiniBand and RoCE ports from sysfs, which needs no privileges."""

import contextlib
import os
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmb_run.contract.records.measurement import PORT_GUIDS, PORTS, Reporter

SYS = Path("/sys")
# An increase in one of these is a fault. The other counters also increase under congestion.
_FAULT_COUNTERS = ("link_downed", "link_error_recovery")
_COUNTERS = (
    *(f"counters/{name}" for name in _FAULT_COUNTERS),
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/port_rcv_remote_physical_errors",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",
    "hw_counters/out_of_sequence",
    "hw_counters/roce_adp_retrans",
)
# The two fault counters have eight bits, and saturate at this value.
_COUNTER_MAX = 255


@dataclass(frozen=True)
class Port:
    """A snapshot of one port's state and counters."""

    name: str
    state: str
    physical_state: str
    gbit_per_s: float
    link_layer: str
    firmware: str
    # The adapter's path in the PCI tree.
    pci_path: Path
    counters: dict[str, int]
    guid: str = ""

    @property
    def is_up(self) -> bool:
        return self.state == "ACTIVE"


def read_ports(sys: Path = SYS) -> list[Port]:
    """Return the ports that NCCL may use: NCCL_IB_HCA's, or those of the main link layer."""
    ports = []
    for folder in sorted(sys.glob("class/infiniband/*/ports/*")):
        if _is_chosen(folder.parents[1].name, folder.name, os.environ.get("NCCL_IB_HCA", "")):
            ports.append(_read_port(folder))
    if not ports or os.environ.get("NCCL_IB_HCA"):
        return ports
    link_layer = statistics.mode(port.link_layer for port in ports)
    return [port for port in ports if port.link_layer == link_layer]


def inventory_of(ports: Sequence[Port]) -> dict[str, object]:
    """Return the facts to compare across nodes. Some ports may be down by design on all nodes."""
    working = [port for port in ports if port.is_up]
    facts: dict[str, object] = {
        "ports up": len(working),
        "total port rate (Gb/s)": round(sum(port.gbit_per_s for port in working)),
        PORTS: ", ".join(f"{port.name} {_condition(port)}" for port in ports),
    }
    if ports:
        facts["port firmware"] = ", ".join(sorted({port.firmware for port in ports}))
    if guids := [f"{port.name} {port.guid}" for port in ports if port.guid]:
        facts[PORT_GUIDS] = ", ".join(guids)
    return facts


def flag_states(ports: Sequence[Port], reporter: Reporter) -> None:
    """Flag the port faults that need no comparison with other nodes."""
    choice = os.environ.get("NCCL_IB_HCA", "")
    named = {item.partition(":")[0] for item in choice.lstrip("=").split(",")}
    for port in ports:
        place = f"{reporter.node} {port.name}"
        is_needed = port.name.partition(":")[0] in named
        if not port.is_up and (is_needed or port.physical_state == "LinkUp"):
            message = f"{place}: the port is {port.state}, and its link is {port.physical_state}."
            action = "Check its cable, its switch port and the subnet manager."
            reporter.flag("port_state", message, part="link", action=action)
        for name in _FAULT_COUNTERS:
            if port.counters.get(name) == _COUNTER_MAX:
                message = f"{place}: {name} is saturated at {_COUNTER_MAX}, which hides new faults."
                action = "Clear the counters with perfquery -R, and test again."
                reporter.flag("port_errors", message, severity="warn", part="link", action=action)


def new_errors(before: Sequence[Port], after: Sequence[Port]) -> dict[str, dict[str, int]]:
    """Return, for each port, the counters that have increased and by how much."""
    earlier = {port.name: port.counters for port in before}
    return {port.name: increases(earlier.get(port.name, {}), port.counters) for port in after}


def increases(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    """Return how much each counter has risen, for those that have."""
    return {
        name: count - before[name]
        for name, count in after.items()
        if count > before.get(name, count)
    }


def flag_new_errors(rises: Mapping[str, Mapping[str, int]], reporter: Reporter) -> None:
    """Report the ports whose link has failed under load."""
    for port, counters in rises.items():
        if counters.keys() & _FAULT_COUNTERS:
            text = ", ".join(map(" ".join, rises_as_facts(counters).items()))
            message = f"{reporter.node} {port}: during the test, {text}."
            action = "Reseat or replace its cable and transceivers."
            reporter.flag("port_errors", message, part="link", kind="unsteady", action=action)


def rises_as_facts(rises: Mapping[str, int]) -> dict[str, str]:
    return {name: f"rose by {rise:,}" for name, rise in rises.items()}


def rails_of(
    gpu_addresses: Sequence[str], ports: Sequence[Port], sys: Path = SYS
) -> dict[int, list[Port]]:
    """Return each GPU's nearest ports. A port that several GPUs share goes to the first."""
    working = [port for port in ports if port.is_up]
    neighbourhoods: dict[tuple[int, ...], list[int]] = {}
    for gpu, address in enumerate(gpu_addresses):
        path = (sys / "bus/pci/devices" / address).resolve()
        closeness = [len(Path(os.path.commonpath([path, port.pci_path])).parts) for port in working]
        nearest = tuple(index for index, parts in enumerate(closeness) if parts == max(closeness))
        neighbourhoods.setdefault(nearest, []).append(gpu)
    rails = {}
    for nearest, gpus in neighbourhoods.items():
        served = gpus[: len(nearest)]
        for place, gpu in enumerate(served):
            rails[gpu] = [working[index] for index in nearest[place :: len(served)]]
    return rails


def _is_chosen(adapter: str, number: str, choice: str) -> bool:
    """Apply NCCL_IB_HCA's rules: ^ inverts the list, and without = each name is a prefix."""
    is_excluded = choice.startswith("^")
    is_exact = choice.removeprefix("^").startswith("=")
    items = [item.partition(":") for item in choice.lstrip("^=").split(",") if item]
    is_listed = any(
        (adapter == name if is_exact else adapter.startswith(name))
        and port.partition(":")[0] in ("", number)
        for name, _, port in items
    )
    return not items or is_listed != is_excluded


def _read_port(folder: Path) -> Port:
    adapter = folder.parents[1]
    counters = {}
    for name in _COUNTERS:
        if (count := _text(folder / name)).isdecimal():
            counters[Path(name).name] = int(count)
    rate = re.match(r"[\d.]+", _text(folder / "rate"))
    return Port(
        name=adapter.name if folder.name == "1" else f"{adapter.name}:{folder.name}",
        # Such as `4: ACTIVE`.
        state=_text(folder / "state").rpartition(" ")[2] or "unreadable",
        physical_state=_text(folder / "phys_state").rpartition(" ")[2] or "unreadable",
        gbit_per_s=float(rate[0]) if rate else 0,
        link_layer=_text(folder / "link_layer"),
        firmware=_text(adapter / "fw_ver") or "unknown",
        pci_path=(adapter / "device").resolve(),
        counters=counters,
        guid=_text(adapter / "node_guid"),
    )


def _condition(port: Port) -> str:
    return f"{port.gbit_per_s:g} Gb/s" if port.is_up else port.state


def _text(path: Path) -> str:
    """Read a sysfs file. Return "" if it has no value, like the rate of a port that is down."""
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
