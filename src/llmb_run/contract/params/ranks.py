"""The parameters of every native workload, training or not."""

from collections.abc import Iterator
from dataclasses import dataclass

from llmb_run.contract.hardware import CPU, DTYPES, HARDWARE, NVIDIA
from llmb_run.contract.params.base import ParamGroup, Problem, param
from llmb_run.contract.records.spec import JobSpec

_DEFAULT_BACKEND = {CPU: "gloo", "trn1": "xla", "trn2": "neuron"}


@dataclass(frozen=True)
class RankParams(ParamGroup):
    """How the ranks of any native workload communicate, and when they count as hung."""

    backend: str = param(
        "auto",
        "collectives; auto chooses by the device",
        choices=("auto", "nccl", "gloo", "mpi", "xla", "neuron"),
    )
    hang_timeout_s: int = param(
        900, "a step that takes longer ends the job", minimum=1, changes_work=False
    )
    setup_timeout_s: int = param(
        3600, "the same for loading, saving and evaluating", minimum=1, changes_work=False
    )
    slow_tolerance: float = param(
        0.0,
        "the share of the others' speed that a rank may lack; 0 draws it from their spread",
        minimum=0,
        maximum=0.99,
        changes_work=False,
    )
    numa_binding: bool = param(True, "keep each rank on the cores nearest to its GPU")

    def resolved_backend(self, spec: JobSpec) -> str:
        """The backend, with `auto` replaced by the device's default."""
        return _default_backend(spec) if self.backend == "auto" else self.backend

    def modules(self, spec: JobSpec) -> list[str]:
        needs = {"mpi": ["mpi4py"], "xla": ["torch_xla"], "neuron": ["torch_neuronx"]}
        return ["torch", *needs.get(self.resolved_backend(spec), [])]

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        hardware = HARDWARE.get(spec.gpu_type)
        if spec.dtype not in DTYPES:
            yield Problem(f"There is no dtype '{spec.dtype}' here. Use {', '.join(DTYPES)}.")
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
            yield Problem("On CPUs, each XLA process sees a world of one. Use --scale 1.")
        if spec.uses_nsys and spec.hardware.vendor != NVIDIA:
            yield Problem(f"nsys traces NVIDIA's GPUs, not {spec.gpu_type}. Set profiler to torch.")


def _default_backend(spec: JobSpec) -> str:
    return _DEFAULT_BACKEND.get(spec.gpu_type, "nccl")
