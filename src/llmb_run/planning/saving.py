"""Preventing a job from saving an untrained model, or saving where the output would be lost."""

from collections.abc import Mapping
from typing import Any

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.estimate.fitting import with_params
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec

_SPEED_ONLY = "To measure only its speed, give --set save_model=false."


def with_safe_saving(
    cluster: Cluster,
    recipe: Recipe,
    spec: JobSpec,
    given: Mapping[str, Any],
    force: bool,
    warn: Warn,
) -> JobSpec:
    """Return the spec, with `save_model` off if the model is neither usable nor asked for.

    A user who sets `save_model` or brings a data set wants the model, so that job is refused.
    """
    params = recipe.schema.kind.params.of(spec.params)
    if not isinstance(params, TrainParams):
        return spec
    config = cluster.config
    has_storage = config.has_storage
    lost = f"would be lost with the pods. Set kubeflow.volume_claim in {cluster.path}."
    outputs = {
        "Checkpoints": params.checkpoint_interval,
        "Traces": spec.profile,
        "TensorBoard logs": given.get("tensorboard"),  # by default they only repeat the events
    }
    for output, is_written in outputs.items():
        if is_written and not has_storage:
            raise UserError(f"{output} {lost}")

    why_untrained = params.why_it_cannot_learn(spec)
    if not params.save_model or (has_storage and not why_untrained):
        return spec
    if "save_model" not in given and "dataset" not in given:
        why = "it would be nearly untrained" if has_storage else "kubeflow.volume_claim is not set"
        warn(f"{recipe.key}_{spec.model_size} at scale {spec.scale} saves no model, since {why}.")
        return with_params(spec, save_model=False)
    if not has_storage:
        raise UserError(f"The model {lost} {_SPEED_ONLY}")
    if not force:
        raise UserError(f"{why_untrained} {_SPEED_ONLY} --force saves it anyway.")
    return spec
