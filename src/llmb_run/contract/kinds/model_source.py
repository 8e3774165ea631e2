"""Which model a job trains: its size's own, or the one that its `model` parameter names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.contract.estimate.fitting import with_params
from llmb_run.contract.model.architecture import Architecture
from llmb_run.contract.model.config_file import Hub, config_at_hand, config_hash, config_to_train
from llmb_run.contract.params.base import RANDOM
from llmb_run.contract.records.spec import JobSpec

HASH_PARAM = "model_hash"


def with_finetuned_model(spec: JobSpec, given: Mapping[str, Any], hub: Hub) -> JobSpec:
    """The spec with the architecture of the model to load, or with none if that is not at hand."""
    default = spec.params["model"]
    model = given.get("model", default)
    is_the_sizes = model == RANDOM or (model == default and not model.startswith("/"))
    return spec if is_the_sizes else replace(spec, architecture=config_at_hand(model, hub))


def why_no_estimate(spec: JobSpec) -> str:
    """The warning for a fine-tune whose model has no known shape."""
    model = spec.params["model"]
    if spec.architecture:
        reason = f"the configuration of {model} lacks a decoder's sizes"
    elif model.startswith("/"):
        reason = f"{model}/config.json cannot be read here"
    else:
        reason = f"the config.json of {model} is not in the cache yet"
    return f"there is no memory estimate, since {reason}. The job may not fit."


def with_configured_model(spec: JobSpec, given: Mapping[str, Any], hub: Hub) -> JobSpec:
    """The spec with the user's config.json in it, so that a later edit cannot reach the job."""
    model = given.get("model", spec.params["model"])
    if model == RANDOM:
        return spec
    config = config_to_train(model, hub)
    architecture = Architecture.of(config)
    limits = (spec.params["seq_len"], architecture.positions, architecture.window)
    changes: dict[str, object] = {"seq_len": min(limit for limit in limits if limit)}
    if HASH_PARAM in spec.params:
        found = changes[HASH_PARAM] = config_hash(config)
        if given.get(HASH_PARAM, found) != found:
            raise UserError(
                f"{model} has changed: its {HASH_PARAM} is {found}, not {given[HASH_PARAM]}. "
                "Restore it, or submit the new model by itself."
            )
    return replace(with_params(spec, **changes), architecture=config)
