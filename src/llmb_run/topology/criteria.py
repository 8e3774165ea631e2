"""The speeds that `accept` judges, and the advice for a part that is too slow."""

from dataclasses import dataclass

from llmb_run.contract.records import storage
from llmb_run.contract.records.measurement import Better, Part
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.topology.fabric import PORT_TOLERANCE
from llmb_run.topology.peers import MIN_TOLERANCE

MATMUL = "matmul"
MEMORY = "memory_bandwidth"
TO_DEVICE = "host_to_device"
TO_HOST = "device_to_host"
NODE_ALL_REDUCE = "node_all_reduce"
NVLINK_ALL_REDUCE = "nvlink_all_reduce"
LATENCY = "pair_latency"
CROSS_RAIL = "cross_rail_bandwidth"
BURN_IN = "burn_in"
TRAINING = "training"
SCALING = "weak_scaling"
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
# Appended to a collective's name for its test at a middle size.
MID_SIZE = "_mid"
# For a node that has a file system to itself.
STORAGE_TOLERANCE = 0.15


@dataclass(frozen=True)
class Criterion:
    """How one measured speed is judged."""

    title: str
    unit: str
    part: Part
    action: str
    # The parameters that make its test stronger as they grow.
    sizes: tuple[str, ...]
    # The minimum tolerance relative to peers. None for a cluster-wide measurement.
    tolerance: float | None = None
    # The same for a CPU rank, which shares caches and memory with other processes.
    cpu_tolerance: float | None = None
    # Whether a pass needs a reference other than the peers. The other limits derive from these.
    needs_reference: bool = False
    # False if nothing says how fast it should be unless the site does.
    needs_limit: bool = True
    better: Better = "higher"
    # The factor by which all parts may change from one job to the next, if it is more than usual.
    drift: float | None = None

    def min_tolerance(self, on_cpu: bool) -> float | None:
        return self.cpu_tolerance if on_cpu and self.cpu_tolerance else self.tolerance


_DEVICE = "Check its cooling, power limit and clocks, and replace it if it stays slow."
_PCIE = "Check its PCIe link and the host's NUMA settings, and reseat it."
_STORAGE = "Check the mount, and the network to the file servers."
_FABRIC = "Check the routing, the congestion control and NCCL's settings."
_LINK = "Check the port's rate and counters, and reseat or replace its cable and transceivers."
_MATMULS = ("matmul_size", "matmul_seconds")
_COPIES = ("copy_mb", "copy_seconds")
_PAIRS = ("pair_message_mb", "pair_seconds", "soak_seconds", "rails")
_COLLECTIVE_TITLES = ("All-reduce", "All-gather", "Reduce-scatter", "All-to-all")

CRITERIA = {
    MATMUL: Criterion("Matmul", "TFLOPS", "device", _DEVICE, _MATMULS, MIN_TOLERANCE, None, True),
    MEMORY: Criterion("Memory bandwidth", "GB/s", "device", _DEVICE, _COPIES, MIN_TOLERANCE, 0.3),
    TO_DEVICE: Criterion("Host-to-device copy", "GB/s", "device", _PCIE, _COPIES, 0.1),
    TO_HOST: Criterion("Device-to-host copy", "GB/s", "device", _PCIE, _COPIES, 0.1),
    NODE_ALL_REDUCE: Criterion(
        "All-reduce within the node",
        "GB/s",
        "host",
        "Check its NVLinks and NVSwitches, and that the fabric manager is running.",
        ("all_reduce_mb", "iterations"),
        MIN_TOLERANCE,
        0.5,
    ),
    # All nodes use the file system at once, and get uneven shares of it.
    **{
        f"storage_{verb}": Criterion(
            f"Shared storage, {verb}",
            "GB/s",
            "storage",
            _STORAGE,
            ("storage_mb",),
            0.9,
            0.9,
            needs_limit=False,
        )
        for verb in ("write", "read")
    },
    **{
        check: Criterion(
            title,
            unit,
            "storage",
            _STORAGE,
            ("storage_seconds",),
            tolerance,
            needs_limit=False,
            drift=2,
        )
        for check, title, unit, tolerance in (
            (storage.WRITE_ALONE, "Writing from one node", "GB/s", STORAGE_TOLERANCE),
            (storage.READ_ALONE, "Reading from one node", "GB/s", STORAGE_TOLERANCE),
            # All nodes do these at once.
            (storage.CREATE_FILES, "Creating small files", "files/s", 0.8),
            (storage.READ_FILES, "Reading small files", "files/s", 0.8),
        )
    },
    **{
        check: Criterion(
            f"{title} from all nodes",
            "GB/s",
            "storage",
            "Check the file servers, their network and the striping, and who else is using them.",
            ("storage_total_seconds",),
            needs_limit=False,
            drift=2,
        )
        for check, title in ((storage.WRITE_TOTAL, "Writing"), (storage.READ_TOTAL, "Reading"))
    },
    storage.COLD_IMPORT: Criterion(
        "A cold import of torch",
        "s",
        "storage",
        _STORAGE,
        (),
        0.8,
        needs_limit=False,
        better="lower",
    ),
    PAIR_BANDWIDTH: Criterion(
        "Link bandwidth", "GB/s", "link", _LINK, _PAIRS, PORT_TOLERANCE, None, True
    ),
    LATENCY: Criterion(
        "Link latency",
        "µs",
        "link",
        "Check the port's counters, and the host's power saving and interrupt settings.",
        ("rails",),
        0.5,
        0.9,
        better="lower",
    ),
    CROSS_RAIL: Criterion(
        "Bandwidth across rails",
        "GB/s",
        "link",
        "Check that each of its cables goes to the right switch, and the routing between rails.",
        ("pair_message_mb", "rails"),
        0.5,
        0.9,
    ),
    **{
        name + suffix: Criterion(
            f"{title} {scope}", "GB/s", "switch", _FABRIC, ("collective_mb", "iterations")
        )
        for suffix, scope in (("", "across nodes"), (MID_SIZE, "at a middle size"))
        for name, title in zip(COLLECTIVES, _COLLECTIVE_TITLES, strict=True)
    },
    NVLINK_ALL_REDUCE: Criterion(
        "All-reduce within the NVLink domain",
        "GB/s",
        "switch",
        "Check the rack's NVLink switch trays, and that nvidia-imex runs on all of its nodes.",
        ("collective_mb", "iterations"),
        MIN_TOLERANCE,
    ),
    TRAINING: Criterion(
        "Training on one node",
        "tokens/s/device",
        "host",
        "Look for other processes, and compare its BIOS and CPU settings with a healthy node's.",
        ("max_steps",),
        MIN_TOLERANCE,
        0.15,
    ),
    SCALING: Criterion("Weak scaling of training", "%", "switch", _FABRIC, ("max_steps",)),
    BURN_IN: Criterion(
        "Matmul during burn-in",
        "TFLOPS",
        "device",
        _DEVICE,
        ("matmul_size", "burn_in_s"),
        MIN_TOLERANCE,
        0.15,
    ),
}
