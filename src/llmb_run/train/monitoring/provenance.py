"""Collects the device's peak TFLOP/s and the library versions for a run's record."""

import re
import sys
from pathlib import Path

import torch

from llmb_run.contract.hardware import identify
from llmb_run.contract.libraries import installed_version
from llmb_run.contract.records import host
from llmb_run.contract.records.event_types import PeakInfo
from llmb_run.contract.records.spec import JobSpec

_LIBRARIES = (
    "transformers",
    "kernels",
    "peft",
    "bitsandbytes",
    "torchao",
    "transformer_engine",
    "triton",
    "mpi4py",
    "torch_xla",
    "torch_neuronx",
)
_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
_AMD_DRIVER = Path("/sys/module/amdgpu/version")


def peak(spec: JobSpec, device_name: str, dtype: str) -> PeakInfo | None:
    """Return the device's peak TFLOP/s in this dtype and its source, or None if unknown."""
    if dtype in spec.peak_tflops:
        return {"tflops": spec.peak_tflops[dtype], "dtype": dtype, "source": "cluster_config.yaml"}
    hardware = identify(device_name)
    if hardware and dtype in hardware.peak_tflops:
        return {"tflops": hardware.peak_tflops[dtype], "dtype": dtype, "source": hardware.name}
    return None


def versions(device: torch.device) -> dict[str, str]:
    """Return the versions of Python, the kernel, the driver and the loaded libraries."""
    found = host.versions() | {"torch": str(torch.__version__)}
    for name in _LIBRARIES:
        if name == "triton" and device.type != "cuda":
            continue
        if module := sys.modules.get(name):
            # Images rename some packages, as with pytorch-triton.
            found[name] = installed_version(name) or getattr(module, "__version__", "unknown")
    if "mpi4py.MPI" in sys.modules:
        found["mpi"] = sys.modules["mpi4py.MPI"].Get_library_version().split(",")[0].strip()
    if device.type == "cuda":
        found |= _gpu_versions()
    return found


def _gpu_versions() -> dict[str, str]:
    """Return the GPU stack's versions. ROCm's torch calls its GPUs `cuda` and RCCL `nccl`."""
    collectives = ".".join(map(str, torch.cuda.nccl.version()))
    if torch.version.hip:
        return {"rocm": torch.version.hip, "rccl": collectives, "driver": _driver(_AMD_DRIVER)}
    return {
        "cuda": str(torch.version.cuda),
        "cudnn": str(torch.backends.cudnn.version()),
        "nccl": collectives,
        "driver": _driver(_NVIDIA_DRIVER),
    }


def _driver(path: Path) -> str:
    if path.exists() and (match := re.search(r"\d+\.\d+(\.\d+)?", path.read_text())):
        return match[0]
    return "unknown"
