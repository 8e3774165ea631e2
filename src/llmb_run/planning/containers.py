"""Which container a native job runs in: the config's, or else its serving engine's own image."""

import importlib.util

from llmb_run.config.cluster.model import Cluster, Container
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.hardware import NVIDIA
from llmb_run.contract.kinds.serving import ServingKind
from llmb_run.contract.params.serving import SGLANG, VLLM
from llmb_run.contract.records.spec import JobSpec

# checks/serving/engines.py has the flags of these releases.
ENGINE_IMAGES = {VLLM: "vllm/vllm-openai:v0.35.0", SGLANG: "lmsysorg/sglang:v0.5.23"}


def container_for(cluster: Cluster, recipe: Recipe, spec: JobSpec, warn: Warn) -> Container | None:
    """Return the job's container, or None if it runs on the host.

    A GPU engine gets its own image, unless the workload has settings of its own or our Python has
    the engine. The cluster's container is made for training, so only its runtime and mounts apply.
    """
    config = cluster.config
    own = cluster.workload(recipe.key)
    engine = spec.params["engine"] if isinstance(recipe.schema.kind, ServingKind) else ""
    has_image = engine in ENGINE_IMAGES and config.hardware.is_gpu
    if own.container or not has_image or config.traits.has_default_images:
        return cluster.container(recipe.key)
    if own.venv_path or (not config.container and importlib.util.find_spec(engine)):
        return None
    where = f"workloads.config.{recipe.key}"
    if config.hardware.vendor != NVIDIA:
        raise UserError(
            f"the default image of {engine} is built for CUDA. Set {where}.container to one for "
            f"ROCm, in {cluster.path}."
        )
    image = ENGINE_IMAGES[engine]
    runtime = "apptainer" if config.traits.single_machine else "pyxis"
    mounts = []
    if config.container:
        warn(f"{recipe.key} runs in {image}. To use another image, set {where}.container.")
        runtime, mounts = config.container.runtime, config.container.mounts
    address = f"docker://{image}" if runtime == "apptainer" else image
    return Container.model_validate({"image": address, "runtime": runtime, "mounts": mounts})
