"""Building the null device for this Python's torch, and the environment that preloads it."""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SITE = Path(sysconfig.get_path("purelib"))
CUDA_HEADERS = SITE / "nvidia/cu13/include"
DRIVER_HEADERS = SITE / "triton/backends/nvidia/include"
SOURCES = [*sorted(HERE.glob("*.c")), HERE.parent / "support/nvml.c", Path(__file__)]
# These need no device, so the real libraries answer them.
REAL_CALLS = re.compile("(?<!cupti)Get(Cudart)?Version|GetProperty|Error(String|Name)")
TORCH_LIBRARIES = ("torch_cpu", "torch_cuda", "c10_cuda", "torch_python")
# CUPTI fails as it does where profiling is not permitted, so a trace has no kernels.
CUPTI_NOT_INITIALIZED = 15


def why_unavailable():
    """None if the null device can run in this Python."""
    if not (SITE / "torch/lib/libtorch_cuda.so").exists() or not CUDA_HEADERS.exists():
        return f"The null device needs torch's CUDA 13 wheel, which {sys.executable} lacks."
    return None


def environment():
    """The variables that put a process and its children on the null device."""
    folder = built()
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not re.fullmatch("(?i).*_proxy|HF_HUB_OFFLINE|CUDA_VISIBLE_DEVICES", name)
    }
    return inherited | {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": _joined(folder, os.environ.get("LD_LIBRARY_PATH")),
        "PYTHONPATH": _joined(HERE / "site", os.environ.get("PYTHONPATH"), HERE.parents[1] / "src"),
        "TRITON_LIBCUDA_PATH": str(folder),
        # Kernels that were tuned here must never reach a GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "inductor"),
        "TRITON_CACHE_DIR": str(folder.parent / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def built():
    """The folder with the libraries, which are compiled on first use."""
    if reason := why_unavailable():
        sys.exit(reason)
    version = (SITE / "torch/version.py").read_bytes()
    digest = hashlib.sha256(b"".join([version, *map(Path.read_bytes, SOURCES)])).hexdigest()
    parent = Path(tempfile.gettempdir(), f"llmb-null-gpu-{os.getuid()}")
    parent.mkdir(mode=0o700, exist_ok=True)
    if parent.stat().st_uid != os.getuid():
        sys.exit(f"{parent} belongs to another user. Set TMPDIR to a folder of your own.")
    folder = parent / digest[:12]
    folder.mkdir(exist_ok=True)
    if not (folder / "libcuda.so.1").exists():
        _compile(folder / "libnvidia-ml.so.1", HERE / "nvml.c")
        _compile(folder / "libcuda.so.1", HERE / "device.c", HERE / "offline.c", stubs=_calls())
    return folder


def _calls():
    """Every call that torch, bitsandbytes or Triton could make."""
    users = [SITE / f"torch/lib/lib{name}.so" for name in TORCH_LIBRARIES]
    users += SITE.glob("bitsandbytes/libbitsandbytes_cuda13*.so")
    undefined = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *users], text=True)
    names = set(re.findall(r" ((?:__cuda|cuda[A-Z]|cublas|cudnn|cupti|nccl)\w+)", undefined))
    names = {name for name in names if not REAL_CALLS.search(name)}
    for name in re.findall(r"CUDAAPI (cu\w+)", (DRIVER_HEADERS / "cuda.h").read_text()):
        names |= {name, f"{name}_v2"}
    return names


def _compile(library, *sources, stubs=()):
    """Several processes may do this at once, so the library appears by a rename."""
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        weak = Path(scratch, "stubs.c")
        weak.write_text("".join(map(_stub, stubs)))
        draft = Path(scratch, library.name)
        flags = ["-shared", "-fPIC", "-O1", f"-Wl,-soname,{library.name}"]
        flags += [f"-I{CUDA_HEADERS}", f"-I{DRIVER_HEADERS}"]
        subprocess.run(["gcc", *flags, *sources, weak, "-o", draft], check=True)
        draft.replace(library)


def _stub(name):
    status = CUPTI_NOT_INITIALIZED if name.startswith("cupti") else 0
    return f"__attribute__((weak)) int {name}() {{ return {status}; }}\n"


def _joined(*paths):
    return os.pathsep.join(str(path) for path in paths if path)
