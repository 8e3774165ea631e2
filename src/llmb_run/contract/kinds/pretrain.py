"""Pretraining: a model with random weights, in a parallel layout that the planner can choose."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.contract.estimate.layout_search import can_choose_layout, ranked_layouts, with_params
from llmb_run.contract.files import Json
from llmb_run.contract.kinds.base import JobDraft, Resolved
from llmb_run.contract.kinds.training import TrainingKind
from llmb_run.contract.model.architecture import Architecture
from llmb_run.contract.model.config_file import HASH_PARAM, config_hash, config_to_train
from llmb_run.contract.params.base import AUTO, MANUAL, RANDOM
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.contract.records.spec import JobSpec


class PretrainKind(TrainingKind):
    params = PretrainParams
    searches_layouts = True

    def takes_config(self, params: Container[str], architecture: Json | None) -> bool:
        return "model" in params and architecture is None

    def with_model(self, draft: JobDraft) -> JobSpec:
        """Copy the user's config.json into the spec, so that later edits do not affect the job."""
        spec = draft.default
        model = draft.given.get("model", spec.params.get("model"))
        if not self.takes_config(spec.params, spec.architecture) or model == RANDOM:
            return spec
        config = config_to_train(model, draft.hub)
        architecture = Architecture.of(config)
        limits = (spec.params["seq_len"], architecture.positions, architecture.window)
        changes: dict[str, object] = {"seq_len": min(limit for limit in limits if limit)}
        if HASH_PARAM in spec.params:
            found = changes[HASH_PARAM] = config_hash(config)
            if (expected := draft.given.get(HASH_PARAM, found)) != found:
                raise UserError(
                    f"{model} has changed: its {HASH_PARAM} is {found}, not {expected}. Restore "
                    "it, or submit the changed model as a new job."
                )
        return replace(with_params(spec, **changes), architecture=config)

    def fitted(self, spec: JobSpec, draft: JobDraft) -> Resolved:
        plain = self.with_given(spec, draft.given)
        searches = plain.params["layout"] == AUTO and can_choose_layout(plain)
        if searches and (layouts := ranked_layouts(plain, draft.given, draft.hardware)):
            return Resolved(layouts[0].spec, layouts)
        return Resolved(with_params(super().fitted(spec, draft).spec, layout=MANUAL))

    def warnings(self, spec: JobSpec, default: JobSpec, given: Mapping[str, Any]) -> list[str]:
        found = super().warnings(spec, default, given)
        default_batch = default.params["global_batch_size"]
        batch = spec.params["global_batch_size"]
        batch_is_given = "global_batch_size" in given or "grad_accum" in given
        if default_batch and batch != default_batch and not batch_is_given:
            found.append(
                f"the default batch of {default_batch} sequences cannot be divided among its "
                f"ranks, so a step has {batch}."
            )
        if given.get("layout") == AUTO and spec.params["layout"] != AUTO:
            reason = "needs FSDP2 and, on a GPU, device_memory_gb"
            if can_choose_layout(spec):
                reason = "found no layout that fits with your settings"
            found.append(f"layout=auto {reason}, so the size's own layout is used.")
        return found

    def trial_overrides(self, spec: JobSpec, steps: int | None) -> dict[str, Any]:
        return super().trial_overrides(spec, steps) | {"eval_interval": 0, "eval_iters": 1}
