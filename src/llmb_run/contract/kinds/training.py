"""What pretraining and fine-tuning share: fitting a job to its device, and tuning it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from llmb_run.contract.estimate import layout_search
from llmb_run.contract.estimate.checkpoint_size import checkpoint_bytes
from llmb_run.contract.estimate.layout_search import with_params
from llmb_run.contract.estimate.memory import estimate_gb, layers_of, peak_memory
from llmb_run.contract.estimate.step_memory import Memory
from llmb_run.contract.hardware import CPU
from llmb_run.contract.kinds.base import JobDraft, Resolved, WorkloadKind
from llmb_run.contract.model.recomputation import (
    ALL,
    recorded_recomputation,
    with_recompute_layers,
)
from llmb_run.contract.params.base import AUTO, MANUAL, Problem
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec

_TRIAL_STEPS = 10


class TrainingKind(WorkloadKind):
    """A kind whose workloads run the shared training loop."""

    params: ClassVar[type[TrainParams]]
    can_tune = True
    # What to suggest for a job that does not fit, after recomputation and before more devices.
    memory_savers: ClassVar[dict[str, object]] = {"batch_size": 1, "strategy": "fsdp2"}

    def resolve(self, draft: JobDraft) -> Resolved:
        spec = self.with_model(draft)
        layers = layers_of(spec)
        given = with_recompute_layers(draft.given, layers)
        resolved = self.fitted(spec, replace(draft, given=given))
        count = resolved.spec.params["recompute_layers"]
        if count == AUTO:
            # There is no estimate. On a GPU, a slow job is better than one that runs out of memory.
            count = 0 if spec.gpu_type == CPU else ALL
        recorded = recorded_recomputation(count, layers)
        return replace(resolved, spec=with_params(resolved.spec, **recorded))

    def with_model(self, draft: JobDraft) -> JobSpec:
        """Return the default spec, with the architecture of the model that the job will train."""
        return draft.default

    def with_given(self, spec: JobSpec, given: Mapping[str, Any]) -> JobSpec:
        return super().with_given(replace(spec, params=with_recompute_layers(spec.params)), given)

    def fitted(self, spec: JobSpec, draft: JobDraft) -> Resolved:
        """Return the first valid layout of the size that fits, with the largest micro-batch."""
        plain = self.with_given(spec, draft.given)
        if not self.can_fit(plain, draft.default):
            return Resolved(plain)
        layouts = [
            self.with_given(with_params(spec, **layout), draft.given)
            for layout in draft.gpu_layouts
        ]
        valid = [
            layout for layout in layouts if all(item.forceable for item in self.problems(layout))
        ]
        chosen = layout_search.first_that_fits([*valid, plain], self.params)
        # A pipeline needs its micro-batches.
        may_merge = chosen.params["merge_micro_batches"] and chosen.params.get("pp", 1) == 1
        if may_merge and not draft.given.keys() & {"batch_size", "grad_accum"}:
            chosen = layout_search.with_largest_micro_batch(chosen, self.params)
        return Resolved(chosen)

    def can_fit(self, spec: JobSpec, default: JobSpec) -> bool:
        """Return whether the memory estimate is reliable enough to choose parameters by."""
        return bool(spec.device_memory_gb and layers_of(spec))

    def problems(self, spec: JobSpec) -> list[Problem]:
        found = super().problems(spec)
        count, layers = spec.params["recompute_layers"], layers_of(spec)
        if layers and isinstance(count, int) and count > layers:
            found.append(Problem(f"recompute_layers={count} is more than the {layers} blocks."))
        return found

    def warnings(self, spec: JobSpec, default: JobSpec, given: Mapping[str, Any]) -> list[str]:
        found = super().warnings(spec, default, given)
        asked = {**default.params, **with_recompute_layers(given)}["recompute_layers"]
        if asked == AUTO and spec.hardware.is_gpu and not self.can_fit(spec, default):
            reason = "device_memory_gb is unknown"
            if spec.device_memory_gb:
                reason = "the defaults are not adjusted for this model"
            found.append(
                f"{reason}, so every block is recomputed. If there is enough memory, a lower "
                "recompute_layers is faster."
            )
        return found

    def memory(self, spec: JobSpec) -> Memory | None:
        return peak_memory(spec, self.params)

    def fits(self, spec: JobSpec) -> bool:
        return layout_search.fits(spec, self.params)

    def fewest_devices(self, spec: JobSpec) -> int:
        # What a checkpoint holds is on the devices throughout.
        state_gb = (checkpoint_bytes(spec, self.params) or 0) / 1e9
        return max(math.ceil(state_gb / (spec.hardware.memory_gb or math.inf)), 1)

    def memory_advice(self, spec: JobSpec, limit_gb: float, scale: int | None) -> str:
        ways = [f"--scale {scale}"] if scale else []
        for flags, changed in self._smaller_jobs(spec):
            if (estimate_gb(changed, self.params) or 0) <= limit_gb:
                ways.insert(0, flags)
                break
        if ways:
            return f"Try {', or '.join(ways)}."
        search = "--set layout=auto, or " if spec.params.get("layout") == MANUAL else ""
        return (
            f"Try {search}several of: more devices, a lower batch_size or seq_len, "
            "recompute_layers=all."
        )

    def trial_overrides(self, spec: JobSpec, steps: int | None) -> dict[str, Any]:
        params = self.params.of(spec.params)
        warmup = params.timing_warmup_steps
        own_steps = params.max_steps - warmup if params.max_steps > 0 else _TRIAL_STEPS
        return {
            "timing_warmup_steps": warmup,
            "max_steps": warmup + (steps or min(own_steps, _TRIAL_STEPS)),
            # A schedule squeezed into a few steps could make the loss diverge.
            "lr_decay_steps": params.lr_decay_steps or max(params.max_steps, 0),
            "checkpoint_interval": 0,
            "save_model": False,
            "tensorboard": False,
        }

    def _smaller_jobs(self, spec: JobSpec) -> Iterator[tuple[str, JobSpec]]:
        """Yield flags and the job they give: each setting alone, and with those before it."""
        combined: dict[str, object] = {}
        for name, value in {"recompute_layers": layers_of(spec), **self.memory_savers}.items():
            if spec.params[name] != value:
                combined[name] = value
                for changes in ({name: value}, combined):
                    flags = " ".join(f"--set {key}={changes[key]}" for key in changes)
                    yield flags, with_params(spec, **changes)
