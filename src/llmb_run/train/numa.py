"""Binds a rank to the CPU cores nearest to its GPU.

torchrun's own binding fails the job if numactl is missing, and does not cover MPI jobs.
"""

import contextlib
import os
from pathlib import Path

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
# With fewer cores, as on a shared node, using distant cores beats waiting for near ones.
_MIN_CORES_PER_GPU = 4


def bind_to_near_cores(device: torch.device) -> None:
    """Bind this rank's threads to the cores nearest its GPU, if the job has enough of them."""
    near = _near_cores(device.index)
    allowed = near & os.sched_getaffinity(0)
    neighbours = [index for index in range(torch.cuda.device_count()) if _near_cores(index) == near]
    if len(allowed) >= _MIN_CORES_PER_GPU * len(neighbours):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):  # the thread has exited
                os.sched_setaffinity(int(thread.name), allowed)


def pci_address(index: int) -> str:
    """Return a GPU's PCI address in sysfs format."""
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def _near_cores(index: int) -> set[int]:
    try:
        cpulist = (_PCI_DEVICES / pci_address(index) / "local_cpulist").read_text()
    except OSError:  # a sandbox may hide it
        return set()
    cores = set[int]()
    for span in cpulist.replace(",", " ").split():
        first, _, last = span.partition("-")
        cores.update(range(int(first), int(last or first) + 1))
    return cores
