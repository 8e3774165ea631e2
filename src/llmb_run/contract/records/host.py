"""What a job records of its node, and how it keeps its secrets out of that and out of its log."""

import os
import platform
import re
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from llmb_run import __version__
from llmb_run.contract.records.events import ECHO_PREFIX
from llmb_run.contract.records.launches import LAUNCHED_AT
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.secrets.masking import (
    masked,
    param_variable,
    scrubbed,
    secret_values,
    unmistakable,
)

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


def launched_at() -> float | None:
    """When the job's script began. None if this process was started by hand."""
    text = os.environ.get(LAUNCHED_AT, "")
    return float(text) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) else None


def process_started_at() -> float | None:
    """When this process started, before its slow imports. None where there is no /proc."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    except OSError:
        return None
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    # A sandbox such as gVisor gives every process the start time 0.
    return round(time.time() - age_s, 3) if ticks and age_s >= 0 else None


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


def with_secret_params(spec: JobSpec) -> JobSpec:
    """The spec with the real value of each parameter that is masked in spec.json."""
    secret_params = {
        name: os.environ[param_variable(name)]
        for name in spec.params
        if param_variable(name) in spec.secrets
    }
    return replace(spec, params=spec.params | secret_params)


def hide_secrets_in_output(spec: JobSpec) -> None:
    """Mask the job's secrets in what this process prints from now on, tracebacks included.

    The job's log filter does not see a rank that is started by hand, or on a node with no Python
    outside its container.
    """
    if values := secret_values(os.environ, spec.secrets):
        sys.stdout = _ScrubbingStream(sys.stdout, values)
        sys.stderr = _ScrubbingStream(sys.stderr, values)


class _ScrubbingStream:
    def __init__(self, stream: TextIO, values: Sequence[str]) -> None:
        self._stream = stream
        self._values = values

    def write(self, text: str) -> int:
        # An echoed event is a record, whose numbers must stay. Its text is masked already.
        is_event = text.lstrip().startswith(ECHO_PREFIX)
        self._stream.write(text if is_event else scrubbed(text, self._values))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
