"""Device-specific code for CPUs, GPUs and Trainium cores."""

import ctypes
import os
import platform
import re
import resource
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import (
    AMD,
    CPU,
    NVIDIA,
    Hardware,
    gpu_type_of,
    hardware_of,
    planned_memory_gb,
)

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def local_gpu_type() -> str:
    """Return this machine's GPU type: `gpu` if it is not in the table, `cpu` if there is none."""
    if not torch.cuda.is_available():
        return CPU
    return gpu_type_of(torch.cuda.get_device_name(0)) or "gpu"


def local_hardware(gpu_type: str) -> Hardware:
    """Return the hardware entry with this machine's vendor and memory, for a manual run."""
    if not hardware_of(gpu_type).is_gpu or not torch.cuda.is_available():
        return hardware_of(gpu_type)
    memory_gb = device_memory_gb(torch.device("cuda", 0), gpu_type)
    return hardware_of(gpu_type, AMD if torch.version.hip else NVIDIA, memory_gb)


def device_memory_gb(device: torch.device, gpu_type: str) -> float:
    """Return the GPU memory that planning may assume is available."""
    return planned_memory_gb(gpu_type, torch.cuda.get_device_properties(device).total_memory)


def claim_device(gpu_type: str, backend: str, local_rank: int) -> torch.device:
    """Choose this rank's device, and make it the current one."""
    if backend == "xla":
        import torch_xla

        device: torch.device = torch_xla.device()
        return device
    if backend == "neuron":
        import torch_neuronx  # noqa: F401  (registers the device and the backend)

        # The process group picks the core, and fails if the runtime has already started.
        return torch.device("neuron")
    if gpu_type == CPU:
        return torch.device("cpu")
    count = torch.cuda.device_count()
    # srun and mpirun can show each rank only its own GPU. The session checks that none is shared.
    index = 0 if count == 1 and not dist.is_torchelastic_launched() else local_rank
    if index >= count:
        raise UserError(
            f"Local rank {local_rank} on {socket.gethostname()} sees {count} GPU(s). Check the "
            "GPU request and the driver, or set `gpu_type: cpu`."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def gpu_id(device: torch.device) -> str | None:
    """Return a unique GPU id, or None for a MIG instance, which may report its parent's id."""
    if device.type != "cuda" or "MIG" in torch.cuda.get_device_name(device):
        return None
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.uuid}@{gpu.pci_domain_id:x}:{gpu.pci_bus_id:x}"


def uses_tf32(device: torch.device) -> bool:
    """Whether fp32 matmuls run on tensor cores, as they do by default in NVIDIA's images."""
    if device.type != "cuda" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    is_allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return is_allowed and torch.cuda.get_device_capability(device) >= (8, 0)


def keep_freed_memory(device: torch.device) -> None:
    """Make malloc keep freed memory for reuse, as CUDA's caching allocator does.

    glibc would return each large tensor to the kernel, and fault it in again in the next step.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def end_graph(device: torch.device) -> None:
    """Run the operations that XLA has recorded so far. Other devices need no such call."""
    if device.type == "xla":
        sys.modules["torch_xla"].sync()


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished all queued work."""
    if device.type == "xla":
        sys.modules["torch_xla"].sync(wait=True)
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def device_name(device: torch.device, gpu_type: str) -> str:
    """Return the name of the GPU or processor, for the run's record."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if gpu_type != CPU:
        return gpu_type
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (match := re.search(r"model name\s*: (.*)", cpuinfo.read_text())):
        return match[1]
    return f"{platform.machine()} CPU"


def peak_memory_gb(device: torch.device, gpu_type: str) -> float | None:
    """Return this rank's peak device memory, or None on trn1, whose runtime does not track it."""
    if device.type == "neuron":
        return float(sys.modules["torch_neuronx"].max_memory_allocated() / 1e9)
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return peak_resident_gb() if gpu_type == CPU else None


def peak_resident_gb() -> float:
    """Return this process's peak resident host memory."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # Linux's getrusage would count the memory of the process that started this one.
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e9


def usable_cores() -> list[int]:
    """Return the cores that this process may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
