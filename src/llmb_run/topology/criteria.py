"""The speeds that `accept` judges, and the advice for a part that is too slow."""

from dataclasses import dataclass

from llmb_run.contract.records.measurement import Part
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.topology.fabric import PORT_TOLERANCE
from llmb_run.topology.peers import MIN_TOLERANCE

MATMUL = "matmul"
BURN_IN = "burn_in"
TRAINING = "training"
SCALING = "weak_scaling"
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


@dataclass(frozen=True)
class Criterion:
    """How one measured speed is judged. Higher is better."""

    title: str
    unit: str
    part: Part
    action: str
    # The minimum tolerance relative to peers. None for a cluster-wide measurement.
    tolerance: float | None = None
    # The same for a CPU rank, which shares caches and memory with other processes.
    cpu_tolerance: float | None = None
    # Whether a pass needs a reference other than the peers.
    needs_reference: bool = False

    def min_tolerance(self, on_cpu: bool) -> float | None:
        return self.cpu_tolerance if on_cpu and self.cpu_tolerance else self.tolerance


_DEVICE = "Check its cooling, power limit and clocks, and replace it if it stays slow."
_PCIE = "Check its PCIe link and the host's NUMA settings, and reseat it."
_STORAGE = "Check the mount, and the network to the file servers."
_FABRIC = "Check the routing, the congestion control and NCCL's settings."

CRITERIA = {
    MATMUL: Criterion("Matmul", "TFLOPS", "device", _DEVICE, MIN_TOLERANCE, None, True),
    "memory_bandwidth": Criterion(
        "Memory bandwidth", "GB/s", "device", _DEVICE, MIN_TOLERANCE, 0.3
    ),
    "host_to_device": Criterion("Host-to-device copy", "GB/s", "device", _PCIE, 0.1),
    "device_to_host": Criterion("Device-to-host copy", "GB/s", "device", _PCIE, 0.1),
    "node_all_reduce": Criterion(
        "All-reduce within the node",
        "GB/s",
        "host",
        "Check its NVLinks and NVSwitches, and that the fabric manager is running.",
        MIN_TOLERANCE,
        0.5,
    ),
    # All nodes use the file system at once, and get uneven shares of it.
    "storage_write": Criterion("Shared storage, write", "GB/s", "storage", _STORAGE, 0.9),
    "storage_read": Criterion("Shared storage, read", "GB/s", "storage", _STORAGE, 0.9),
    PAIR_BANDWIDTH: Criterion(
        "Link bandwidth",
        "GB/s",
        "link",
        "Check the port's rate and counters, and reseat or replace its cable and transceivers.",
        PORT_TOLERANCE,
        None,
        True,
    ),
    "all_reduce": Criterion("All-reduce across nodes", "GB/s", "switch", _FABRIC),
    "all_gather": Criterion("All-gather across nodes", "GB/s", "switch", _FABRIC),
    "reduce_scatter": Criterion("Reduce-scatter across nodes", "GB/s", "switch", _FABRIC),
    "all_to_all": Criterion("All-to-all across nodes", "GB/s", "switch", _FABRIC),
    TRAINING: Criterion(
        "Training on one node",
        "tokens/s/device",
        "host",
        "Look for other processes, and compare its BIOS and CPU settings with a healthy node's.",
        MIN_TOLERANCE,
        0.15,
    ),
    SCALING: Criterion("Weak scaling of training", "%", "switch", _FABRIC),
    BURN_IN: Criterion("Matmul during burn-in", "TFLOPS", "device", _DEVICE, MIN_TOLERANCE, 0.15),
}
