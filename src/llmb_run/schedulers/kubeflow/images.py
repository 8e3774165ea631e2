"""The default images, what each of them has, and which one a job gets."""

import sys
from dataclasses import dataclass

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import ProblemWithFix
from llmb_run.planning.job import NativeJob

# What a job may need besides modules. Messages use these after the word "needs".
_COMPILER = "a C compiler"
_MPI = "sshd, for MPI across nodes"
_NSYS = "nsys"
_ARM = "a build for Arm"
_GRACE_GPUS = ("gh200", "gb200", "gb300")
# Both images have CUDA 13, which starts with Turing.
_MIN_COMPUTE_CAPABILITY = 7.5


@dataclass(frozen=True)
class DefaultImage:
    """A default image, and the modules and other features that it has."""

    name: str
    has: frozenset[str]


# In both images torch has an MPI backend, which replaces mpi4py.
_IN_BOTH = {
    *("torch", "torchao", "torchvision", "triton", "flash_attn", "mpi4py", "tensorboard"),
    *("datasets", "huggingface_hub", "safetensors", "tokenizers", "einops", "numpy", "scipy"),
    *("pandas", "pyarrow", "matplotlib", "PIL", "psutil", "requests", "tqdm", "yaml"),
}
# From its Dockerfile and requirements.txt in opendatahub-io/distributed-workloads.
OPEN_DATA_HUB = DefaultImage(
    "quay.io/opendatahub/odh-training-cuda130-torch210-py312-openmpi41:odh-stable",
    frozenset({*_IN_BOTH, "transformers", "peft", "bitsandbytes", "accelerate", "trl", _MPI}),
)
# The modules are from a published `pip freeze` of release 26.06.
NVIDIA_PYTORCH = DefaultImage(
    "nvcr.io/nvidia/pytorch:26.08-py3",
    frozenset({*_IN_BOTH, "transformer_engine", "pynvml", _COMPILER, _NSYS, _ARM}),
)
# The setting that removes each of these needs.
_WORKAROUNDS = {
    _COMPILER: "--set compile=false",
    _NSYS: "set profiler to torch",
}


def image_of(cluster: Cluster, job: NativeJob) -> str:
    """Return the image that the config names, or else the job's default."""
    return cluster.pod_image(job.recipe.key) or _default(cluster, job).name


def problems(cluster: Cluster, job: NativeJob) -> list[str]:
    """Return a message if the default image lacks something. A configured one is not checked."""
    key = job.recipe.key
    if cluster.pod_image(key):
        return []
    image = _default(cluster, job)
    where = f"kubeflow.image or workloads.config.{key}.container.image in {cluster.path}"
    capability = cluster.config.hardware.compute_capability
    if capability and capability < _MIN_COMPUTE_CAPABILITY:
        detail = f"The default images have CUDA 13, which does not run on {job.spec.gpu_type}"
        return [ProblemWithFix(detail, f"Set {where} to one with CUDA 12.")]
    lacking = [need for need in _needs(cluster, job) if need not in image.has]
    if not lacking:
        return []
    fix = f"Set {where} to an image that has it, such as one built from docker/Dockerfile"
    workarounds = [_workaround(job, need) for need in lacking]
    if all(workarounds):
        fix += f", or {' and '.join(filter(None, workarounds))}"
    detail = f"{key} needs {' and '.join(lacking)}, which the default image {image.name} lacks"
    return [ProblemWithFix(detail, f"{fix}.")]


def _default(cluster: Cluster, job: NativeJob) -> DefaultImage:
    """Return the usual image for the kind of job, unless only the other has all that it needs."""
    needs = set(_needs(cluster, job))
    images = [NVIDIA_PYTORCH, OPEN_DATA_HUB]
    if job.uses_mpi or "transformers" in needs:
        images.reverse()
    return next((image for image in images if needs <= image.has), images[0])


def _needs(cluster: Cluster, job: NativeJob) -> list[str]:
    modules = dict.fromkeys(job.recipe.schema.modules(job.spec))
    needs = [module for module in modules if module not in sys.stdlib_module_names]
    config = cluster.config
    if job.params.get("compile"):
        needs.append(_COMPILER)
    if job.uses_mpi and job.nodes > 1:
        needs.append(_MPI)
    if job.is_serving:
        needs.append("AIPerf")
    if job.spec.uses_nsys:
        needs.append(_NSYS)
    if config.gpu_type in _GRACE_GPUS or config.install.node_architecture in ("aarch64", "arm64"):
        needs.append(_ARM)
    return needs


def _workaround(job: NativeJob, need: str) -> str | None:
    if need == "transformer_engine" and "fp8_library" in job.params:
        return "--set fp8_library=torchao"
    return _WORKAROUNDS.get(need)
