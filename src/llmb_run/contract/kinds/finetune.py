"""Supervised fine-tuning of a model from the hub or a folder."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from llmb_run.contract.estimate.memory import layers_of
from llmb_run.contract.kinds.base import InputReport, JobDraft
from llmb_run.contract.kinds.finetune_inputs import Inputs, check_inputs
from llmb_run.contract.kinds.training import TrainingKind
from llmb_run.contract.model.config_file import local_config
from llmb_run.contract.params.base import RANDOM
from llmb_run.contract.params.finetune import FinetuneParams
from llmb_run.contract.records.spec import JobSpec


class FinetuneKind(TrainingKind):
    params = FinetuneParams
    memory_savers = TrainingKind.memory_savers | {"adapter": "qlora"}

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata)
        # Most jobs of a sweep have the same inputs.
        self._check_inputs = cache(check_inputs)

    def with_model(self, draft: JobDraft) -> JobSpec:
        """Use the architecture of the model to load, or none if reading it needs a download."""
        spec = draft.default
        model = draft.given.get("model", spec.params["model"])
        if model == RANDOM or (model == spec.params["model"] and not model.startswith("/")):
            return spec
        return replace(spec, architecture=local_config(model, draft.hub))

    def can_fit(self, spec: JobSpec, default: JobSpec) -> bool:
        """The model must be of the size's own type, and must not be another one from the hub.

        For another hub model, the same request would give a different job once it is cached.
        """
        model = spec.params["model"]
        is_stable = model in (RANDOM, default.params["model"]) or model.startswith("/")
        types = [(each.architecture or {}).get("model_type") for each in (spec, default)]
        return super().can_fit(spec, default) and is_stable and types[0] == types[1]

    def warnings(self, spec: JobSpec, default: JobSpec, given: Mapping[str, Any]) -> list[str]:
        found = super().warnings(spec, default, given)
        if spec.hardware.memory_gb and not layers_of(spec):
            found.append(
                f"there is no memory estimate, since {_why_unknown(spec)}. The job may not fit."
            )
        return found

    def check_inputs(self, spec: JobSpec, is_bundled: bool) -> InputReport:
        reads_conversations = bool(self.metadata.get("reads_conversations"))
        report = self._check_inputs(Inputs.of(spec, reads_conversations, is_bundled))
        if is_bundled:
            return report
        # A user's workload may read the data, or change the tokenizer, in its own way.
        return replace(report, refusals=(), warnings=[*report.refusals, *report.warnings])


def _why_unknown(spec: JobSpec) -> str:
    """Return why the model's dimensions are unknown."""
    model = spec.params["model"]
    if spec.architecture:
        return f"the configuration of {model} does not give the model's dimensions"
    if model.startswith("/"):
        return f"{model}/config.json cannot be read here"
    return f"the config.json of {model} is not in the cache yet"
