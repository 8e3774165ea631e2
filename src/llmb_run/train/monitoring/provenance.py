"""What a run's record says of its platform: the peak TFLOP/s, versions and attention kernel."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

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
# The operators behind scaled_dot_product_attention and varlen_attn. Compiled code calls them too.
_KERNELS = {
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_cudnn_attention_forward": "cudnn",
    "_scaled_dot_product_flash_attention": "flash",
    "_flash_attention_forward": "flash",
    "_scaled_dot_product_efficient_attention": "memory-efficient",
    "_scaled_dot_product_flash_attention_for_cpu": "flash-cpu",
}
# Every call passes this dispatch key just before its kernel, and these operators leave it unused.
_KEY = torch._C.DispatchKey.BackendSelect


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


class AttentionKernel:
    """Records the kernel that runs during `watching`. `name` stays None on Trainium."""

    def __init__(self, device: torch.device) -> None:
        self._can_detect = device.type in ("cpu", "cuda")
        self.name: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap a step. Only the first is observed, so timed steps have no overhead."""
        if self.name or not self._can_detect:
            yield
            return
        seen: set[str] = set()
        later_keys = torch._C._dispatch_keyset_full_after(_KEY)

        def call(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
            seen.add(_KERNELS[name])
            operator = getattr(torch.ops.aten, name).default
            return operator.redispatch(keys & later_keys, *args, **kwargs)

        library = torch.library.Library("aten", "IMPL")
        try:
            for name in _KERNELS:
                library.impl(name, partial(call, name), _KEY.name, with_keyset=True)
            yield
        finally:
            library._destroy()
        self.name = " and ".join(sorted(seen)) or "unfused"
