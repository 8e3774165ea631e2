"""All that differs between a CPU, a GPU and a Trainium core."""

import ctypes
import os
import platform
import re
import resource
import socket
import sys
from pathlib import Path

import torch

from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import CPU, HARDWARE, identify

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def local_gpu_type() -> str:
    if not torch.cuda.is_available():
        return CPU
    found = identify(torch.cuda.get_device_name(0))
    return next((key for key, hardware in HARDWARE.items() if hardware is found), "gpu")


def claim_device(gpu_type: str, backend: str, local_rank: int) -> torch.device:
    if backend == "xla":
        import torch_xla

        device: torch.device = torch_xla.device()
        return device
    if backend == "neuron":
        import torch_neuronx

        torch_neuronx.set_device(local_rank)
        return torch.device("neuron", local_rank)
    if gpu_type == CPU:
        return torch.device("cpu")
    if local_rank >= (count := torch.cuda.device_count()):
        raise UserError(
            f"Local rank {local_rank} on {socket.gethostname()} sees {count} GPU(s). Check the "
            "GPU request and the driver, or set `gpu_type: cpu`."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def keep_freed_memory(device: torch.device) -> None:
    """As CUDA's allocator does. glibc would return each large tensor and fault it in next step."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc, mmap_max, trim_threshold = ctypes.CDLL(None), -4, -1
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def end_graph(device: torch.device) -> None:
    """XLA records operations and runs them only when told to."""
    if device.type == "xla":
        sys.modules["torch_xla"].sync()


def synchronize(device: torch.device) -> None:
    if device.type == "xla":
        sys.modules["torch_xla"].sync(wait=True)
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def device_name(device: torch.device, gpu_type: str) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if gpu_type != CPU:
        return gpu_type
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else f"{platform.machine()} CPU"


def peak_memory_gb(device: torch.device, gpu_type: str) -> float | None:
    """None on Trainium, whose runtime keeps no peak."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return peak_resident_gb() if gpu_type == CPU else None


def peak_resident_gb() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # Linux's getrusage would count the memory of the process that started this one.
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e9


def usable_cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
