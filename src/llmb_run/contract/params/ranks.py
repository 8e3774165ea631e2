"""The parameters of every workload whose ranks form a process group."""

from collections.abc import Iterator
from dataclasses import dataclass

from llmb_run.contract.hardware import CPU, DTYPES, HARDWARE, NVIDIA
from llmb_run.contract.params.base import ParamGroup, Problem, param
from llmb_run.contract.records.spec import JobSpec

_DEFAULT_BACKEND = {CPU: "gloo", "trn1": "xla", "trn2": "neuron"}


@dataclass(frozen=True)
class RankParams(ParamGroup):
    """How the ranks communicate, and when they count as hung or slow."""

    backend: str = param(
        "auto",
        "communication backend; auto chooses it for the device",
        choices=("auto", "nccl", "gloo", "mpi", "xla", "neuron"),
    )
    hang_timeout_s: int = param(
        900, "seconds after which a step times out and ends the job", minimum=1, changes_work=False
    )
    setup_timeout_s: int = param(
        3600, "timeout in seconds for loading, saving and evaluating", minimum=1, changes_work=False
    )
    slow_tolerance: float = param(
        0.0,
        "fraction by which a rank may be slower than the others; 0 derives it from their spread",
        minimum=0,
        maximum=0.99,
        changes_work=False,
    )
    numa_binding: bool = param(True, "pin each rank to the cores nearest to its GPU")

    def resolved_backend(self, spec: JobSpec) -> str:
        """Return the backend, with `auto` replaced by the device's default."""
        return _default_backend(spec) if self.backend == "auto" else self.backend

    def modules(self, spec: JobSpec) -> list[str]:
        needs = {"mpi": ["mpi4py"], "xla": ["torch_xla"], "neuron": ["torch_neuronx"]}
        return ["torch", *needs.get(self.resolved_backend(spec), [])]

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        hardware = HARDWARE.get(spec.gpu_type)
        if spec.dtype not in DTYPES:
            yield Problem(f"dtype '{spec.dtype}' is not supported. Use {', '.join(DTYPES)}.")
        elif hardware and spec.dtype not in hardware.dtypes:
            needed = 8.9 if spec.dtype == "fp8" else 8.0
            yield Problem(
                f"{spec.dtype} needs compute capability {needed}, and the {hardware.name} has "
                f"{hardware.compute_capability}. Use {' or '.join(hardware.dtypes)}."
            )
        default = _default_backend(spec)
        alternatives = {"gloo": ("mpi", "xla"), "nccl": ("gloo", "mpi")}.get(default, ())
        if self.resolved_backend(spec) not in (default, *alternatives):
            yield Problem(f"backend={self.backend} does not run on {spec.gpu_type}. Use {default}.")
        if self.backend == "xla" and spec.gpu_type == CPU and spec.scale > 1:
            yield Problem("On CPUs, XLA cannot run more than one rank. Use --scale 1.")
        if spec.uses_nsys and spec.hardware.vendor != NVIDIA:
            yield Problem(
                f"nsys can only trace NVIDIA GPUs, not {spec.gpu_type}. Set profiler to torch."
            )


def _default_backend(spec: JobSpec) -> str:
    return _DEFAULT_BACKEND.get(spec.gpu_type, "nccl")
