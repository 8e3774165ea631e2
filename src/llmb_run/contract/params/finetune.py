"""The parameters of supervised fine-tuning."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llmb_run.contract.hardware import NVIDIA
from llmb_run.contract.params.base import RANDOM, Problem, param
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec

# FP8 matmuls need every dimension to be a multiple of this.
FP8_MULTIPLE = 16


@dataclass(frozen=True)
class FinetuneParams(TrainParams):
    """What fine-tuning adds: the model, how examples are batched, and adapters."""

    model: str = param(
        RANDOM,
        "hub id or folder of the model; 'random' uses random weights as a stand-in",
        path=True,
    )
    dataset_config: str = param("default", "configuration of a hub data set")
    prompt_completion: str = param(
        "chat",
        "treat a text prompt and completion as chat turns, or join them as TRL does",
        choices=("chat", "plain"),
    )
    num_examples: int = param(2048, "number of examples in a synthetic data set", minimum=1)
    max_examples: int = param(0, "maximum number of rows to read; 0 reads all", minimum=0)
    max_steps: int = param(50, "optimizer steps; -1 runs for `epochs`", minimum=-1)
    epochs: float = param(
        1.0, "passes over the data; used if you set it, or if max_steps is -1", minimum=1e-6
    )
    batching: str = param(
        "unpadded",
        "pad examples to seq_len, or pack them without padding",
        choices=("padded", "unpadded"),
    )
    adapter: str = param(
        "none", "adapter to train; none trains all weights", choices=("none", "lora", "qlora")
    )
    lora_r: int = param(16, "rank of the adapters", minimum=1)
    lora_alpha: float = param(
        32.0, "the adapters' output is scaled by lora_alpha / lora_r", minimum=0
    )
    lora_dropout: float = param(0.05, "dropout on the adapters' input", minimum=0, maximum=1)
    lora_target_modules: str = param("q_proj,v_proj", "layers that get adapters")
    fp8_library: str = param(
        "auto",
        "FP8 library; auto uses transformer_engine for adapters on NVIDIA GPUs, else torchao",
        choices=("auto", "transformer_engine", "torchao"),
    )
    save_model: bool = param(True, "save the model or adapter", changes_work=False)

    @classmethod
    def derived(cls, spec: JobSpec, given: Mapping[str, Any]) -> dict[str, Any]:
        changed: dict[str, Any] = {"max_steps": -1} if "epochs" in given else {}
        if spec.dtype == "fp8":
            changed["disable_amp"] = "amp_precision_mode" not in given
        return super().derived(spec, given) | changed

    @property
    def has_packed_weights(self) -> bool:
        return self.adapter == "qlora"

    @property
    def trains_base_weights(self) -> bool:
        return self.adapter == "none"

    def why_it_cannot_learn(self, spec: JobSpec) -> str | None:
        if self.adapter != "none" and (self.lora_alpha == 0 or self.lora_dropout == 1):
            return "lora_alpha=0 or lora_dropout=1 turns the adapters off, so they learn nothing."
        return super().why_it_cannot_learn(spec)

    def resolved_fp8_library(self, spec: JobSpec) -> str:
        """Return the FP8 library, with `auto` replaced by the one that suits the job."""
        if self.fp8_library != "auto":
            return self.fp8_library
        return "transformer_engine" if self._suits_transformer_engine(spec) else "torchao"

    def precision(self, dtype: str) -> str:
        if dtype == "fp8" and self.adapter != "none":
            return f"{self.compute_dtype(dtype)}, with only the adapters in fp8"
        return super().precision(dtype)

    def peak_dtype(self, dtype: str) -> str:
        # FP8 on the adapters alone leaves nearly all of the work in the base dtype.
        return super().peak_dtype(dtype) if self.adapter == "none" else self.compute_dtype(dtype)

    def modules(self, spec: JobSpec) -> list[str]:
        adapters = {"lora": ["peft"], "qlora": ["peft", "bitsandbytes"]}.get(self.adapter, [])
        fp8 = [self.resolved_fp8_library(spec)] if spec.dtype == "fp8" else []
        return [*super().modules(spec), "transformers", *adapters, *fp8]

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        yield from super().problems(spec)
        if self.max_steps == 0:
            yield Problem("max_steps=0 trains nothing. Give at least 1, or -1 to run for `epochs`.")
        if self.model == RANDOM and spec.architecture is None:
            yield Problem(f"Size {spec.model_size} has no architecture for model={RANDOM}.")
        if (spec.architecture or {}).get("num_experts_per_tok"):
            yield Problem("A mixture of experts cannot be fine-tuned. Use a dense model.")
        if self.resolved_backend(spec) in ("xla", "neuron"):
            yield Problem("Fine-tunes run on CPUs and GPUs only.")
        if spec.dtype == "fp8":
            yield from self._fp8_problems(spec)

    def warnings(self, spec: JobSpec) -> Iterator[str]:
        yield from super().warnings(spec)
        computes_in = self.compute_dtype(spec.dtype)
        if spec.dtype == "fp8" and computes_in == "fp32" and spec.hardware.is_gpu:
            yield (
                f"with AMP off, it computes in {self.precision(spec.dtype)}. Expect it to be "
                "several times slower than bf16."
            )
        if reason := self.why_it_cannot_learn(spec):
            yield reason

    def _suits_transformer_engine(self, spec: JobSpec) -> bool:
        return spec.hardware.vendor == NVIDIA and self.adapter != "none"

    def _fp8_problems(self, spec: JobSpec) -> Iterator[Problem]:
        sizes = {} if self.adapter == "none" else {"lora_r": self.lora_r}
        if self.batching == "padded":
            sizes["seq_len"] = self.seq_len
        for name, value in sizes.items():
            if value % FP8_MULTIPLE:
                above = math.ceil(value / FP8_MULTIPLE) * FP8_MULTIPLE
                yield Problem(
                    f"With fp8, {name} must be a multiple of 16, not {value}. Try {above}."
                )
        if self.fp8_library == "transformer_engine" and not self._suits_transformer_engine(spec):
            yield Problem(
                "Transformer Engine needs an NVIDIA GPU and an adapter. Use fp8_library=torchao."
            )
        unstable = self.adapter == "qlora" or (self.adapter == "lora" and self.strategy == "ddp")
        if unstable and not self.disable_amp:
            yield Problem(
                f"fp8 with AMP, adapter={self.adapter} and strategy={self.strategy} is known to "
                "give NaN losses. Set disable_amp=true.",
                forceable=True,
            )
