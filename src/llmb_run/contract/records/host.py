"""What a job records of the node that it runs on, with or without torch."""

import os
import platform
import re
import socket

from llmb_run import __version__
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.secrets.masking import masked, secret_values, unmistakable

# Variables that tune speed are recorded even if they came from the user's shell or the image.
_TUNING = re.compile(
    r"(NCCL|RCCL|TORCH_NCCL|TORCH_CUDNN|FI|UCX|NEURON|NVTE|PYTORCH)_.*"
    r"|(CUDA|CUBLAS|CUBLASLT|CUDNN|HSA|HIP|HIPBLASLT)_.*"
    r"|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|NVIDIA_TF32_OVERRIDE|TORCH_DIST_USE_NCCL2"
    r"|TORCH_DISTRIBUTED_PIPELINE_PER_EDGE_P2P|OMP_NUM_THREADS|MASTER_ADDR"
)


def node_name() -> str:
    """The scheduler's name for this node, which is the one that `--exclude` takes."""
    return (
        os.environ.get("LLMB_NODE_NAME")
        or os.environ.get("SLURMD_NODENAME")
        or socket.gethostname()
    )


def environment(spec: JobSpec) -> dict[str, str]:
    """The job's variables and those that tune speed, with secrets masked."""
    names = [name for name in os.environ if name in spec.environment or _TUNING.fullmatch(name)]
    known = unmistakable(secret_values(os.environ, spec.secrets))
    return masked({name: os.environ[name] for name in sorted(names)}, spec.secrets, known)


def versions() -> dict[str, str]:
    """The versions of llmb-run, Python and the kernel."""
    return {
        "llmb-run": __version__,
        "python": platform.python_version(),
        "kernel": platform.release(),
    }
