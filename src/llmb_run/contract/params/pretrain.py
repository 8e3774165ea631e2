"""The parameters of pretraining."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import NVIDIA, has_grouped_matmul
from llmb_run.contract.megatron import read_layout
from llmb_run.contract.model.architecture import Architecture
from llmb_run.contract.model.families import unused_settings
from llmb_run.contract.model.layout import Layout
from llmb_run.contract.model.shape import Shape
from llmb_run.contract.params import splitting
from llmb_run.contract.params.base import AUTO, MANUAL, RANDOM, SYNTHETIC, Problem, param
from llmb_run.contract.params.finetune import FP8_MULTIPLE
from llmb_run.contract.params.splitting import divisors, nearest, nearest_multiples
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec

# A grouped matmul needs rows of a multiple of 16 bytes.
_GROUPED_MULTIPLE = 8
_NEEDS_FSDP2 = "needs strategy=fsdp2 and tp_engine=dtensor, over NCCL or gloo."


@dataclass(frozen=True)
class PretrainParams(TrainParams):
    """What pretraining adds: model parallelism, the global batch and evaluation."""

    strategy: str = param("fsdp2", "data-parallel strategy", choices=("ddp", "fsdp", "fsdp2"))
    layout: str = param(
        MANUAL,
        "auto chooses the parallelism, micro-batch and recomputation that you have not set",
        choices=(MANUAL, AUTO),
        changes_work=False,
    )
    tp: int = param(1, "tensor-parallel degree", minimum=1)
    tp_engine: str = param(
        "auto",
        "tensor-parallel implementation; auto uses collectives on XLA, else dtensor",
        choices=("auto", "dtensor", "collectives"),
    )
    async_tp: bool = param(False, "overlap tensor-parallel transfers with matmuls; needs NVLink")
    cp: int = param(1, "context-parallel degree", minimum=1)
    pp: int = param(1, "pipeline-parallel degree", minimum=1)
    pp_schedule: str = param(
        "1f1b",
        "pipeline schedule; interleaved gives each rank two stages",
        choices=("1f1b", "interleaved"),
    )
    ep: int = param(1, "expert-parallel degree", minimum=1)
    dp_replicate: int = param(1, "replicas of the sharded model (HSDP)", minimum=1)
    routing: str = param(
        "balanced",
        "expert routing; balanced assigns tokens to experts round-robin",
        choices=("balanced", "learned"),
    )
    global_batch_size: int = param(0, "sequences per step; 0 derives it from grad_accum", minimum=0)
    split: str = param("100,0,0", "proportions of documents for training, validation and testing")
    eval_interval: int = param(
        0, "steps between validations; 0 validates only at the end", minimum=0, changes_work=False
    )
    eval_iters: int = param(10, "global batches in an evaluation", minimum=1, changes_work=False)
    precompile: bool = param(
        False, "on trn1, run neuron_parallel_compile first", changes_work=False
    )

    @classmethod
    def derived(cls, spec: JobSpec, given: Mapping[str, Any]) -> dict[str, Any]:
        params = cls.of(spec.params)
        changed = super().derived(spec, given) | params._batch_settings(spec, given)
        if params.resolved_backend(spec) == "xla":
            changed["tp_engine"] = "collectives"
        if given.get("tp_engine", changed.get("tp_engine")) == "collectives":
            changed["strategy"] = "ddp"
        if params.pp > 1 and params.strategy == "fsdp2":
            changed["keep_unsharded"] = True  # torch's pipeline stages always do
        return changed

    def layout_at(self, scale: int) -> Layout:
        others = self.dp_replicate * self.tp * self.cp * self.pp
        return Layout(
            dp_replicate=self.dp_replicate,
            dp_shard=max(scale // others, 1),
            tp=self.tp,
            cp=self.cp,
            pp=self.pp,
            ep=self.ep,
            interleaved=self.pp_schedule == "interleaved",
        )

    @property
    def plain_collectives(self) -> bool:
        return self.tp_engine == "collectives"

    @property
    def overlaps_tensor_parallel(self) -> bool:
        return self.async_tp

    @property
    def saves_shards(self) -> bool:
        return super().saves_shards or self.save_model

    @property
    def is_balanced(self) -> bool:
        return self.routing == "balanced"

    def has_fsdp2_and_dtensor(self, spec: JobSpec) -> bool:
        """Return whether the settings support pp, cp, ep, dp_replicate and experts."""
        backend = self.resolved_backend(spec)
        is_plain = self.plain_collectives or self.strategy != "fsdp2"
        return backend in ("nccl", "gloo") and not is_plain

    def split_shares(self) -> list[float]:
        """Return the fractions of the data for training, validation and testing.

        The list is empty unless `split` has up to three weights, of which the first is above zero.
        """
        words = re.split(r"\s*[,/]\s*", self.split)
        if len(words) > 3 or not all(re.fullmatch(r"\d+(\.\d+)?", word) for word in words):
            return []
        weights = [*map(float, words), 0, 0][:3]
        return [weight / sum(weights) for weight in weights] if weights[0] else []

    def modules(self, spec: JobSpec) -> list[str]:
        needed = super().modules(spec)
        if spec.dtype == "fp8":
            needed.append("torchao")
        return needed

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        yield from super().problems(spec)
        if not self.split_shares():
            yield Problem(f"split must be three weights such as 98,1,1, not '{self.split}'.")
        yield from self._engine_problems(spec)
        if spec.architecture is None and spec.params.get("model") == RANDOM:
            yield Problem(
                "It needs a model. Use --set model=MODEL, with a config.json, a folder or a hub id."
            )
            return
        if spec.architecture is None:
            yield Problem(f"Size {spec.model_size} has no architecture in metadata.yaml.")
            return
        try:
            architecture = Architecture.of(spec.architecture)
        except UserError as error:
            where = f"In metadata.yaml, under sizes.{spec.model_size}.architecture"
            yield from (Problem(f"{where}: {problem}") for problem in error.problems)
            return
        yield from map(Problem, self._expert_faults(spec, architecture.shape))
        yield from map(Problem, self._layout_faults(spec, architecture.shape))
        yield from map(Problem, self._length_faults(spec, architecture))

    def dataset_problems(self) -> Iterator[Problem]:
        if self.dataset != SYNTHETIC:
            try:
                read_layout(self.dataset)
            except UserError as error:
                yield Problem(str(error))

    def warnings(self, spec: JobSpec) -> Iterator[str]:
        yield from super().warnings(spec)
        assert spec.architecture
        architecture = Architecture.of(spec.architecture)
        if unknown := architecture.unknown_keys:
            yield (
                f"a {spec.architecture['model_type']} model has no {', '.join(unknown[:10])}, so "
                "that is ignored, as in transformers. If you added it, check its spelling."
            )
        yield from unused_settings(spec.architecture)
        gpu = spec.hardware
        dtype = self.compute_dtype(spec.dtype)
        has_kernel = has_grouped_matmul(gpu.vendor, gpu.compute_capability, dtype)
        if gpu.is_gpu and not has_kernel and (fix := self._way_to_equal_loads(architecture.shape)):
            yield (
                "torch has a grouped matmul only for bf16 on Hopper and Blackwell. Here each "
                "expert gets its own matmul and each block waits for the host, so the result "
                f"partly depends on the host's speed. {fix} avoids that."
            )

    def _way_to_equal_loads(self, shape: Shape) -> str | None:
        """Return the setting with which all experts get equally many rows, unless they do."""
        if not shape.experts:
            return None
        if not self.is_balanced:
            return "routing=balanced"
        multiple = (
            self.tp * self.cp * shape.experts // math.gcd(shape.experts, shape.active_experts)
        )
        if self.seq_len % multiple:
            return f"seq_len={nearest_multiples(self.seq_len, multiple)}"
        return None

    def _batch_settings(self, spec: JobSpec, given: Mapping[str, Any]) -> dict[str, int]:
        """Make grad_accum and the global batch agree."""
        data_ranks = self.layout_at(spec.scale).data_ranks
        batch_size = self.batch_size
        total = self.global_batch_size
        if "grad_accum" in given:
            return {"global_batch_size": batch_size * data_ranks * self.grad_accum}
        if not total:
            # Add micro-batches to make up for the ranks that pp and cp use, so that the global
            # batch stays the same.
            passes = self.grad_accum * self.pp * self.cp
            return {"grad_accum": passes, "global_batch_size": batch_size * data_ranks * passes}
        if self.pp > 1 and total < batch_size * data_ranks * self.pp and "batch_size" not in given:
            batch_size = 1  # a pipeline needs a micro-batch for each of its ranks
        per_pass = batch_size * data_ranks
        # Round a default batch, so that a scale such as a rack of 72 GPUs can still run.
        if total % data_ranks and spec.hardware.is_gpu and "global_batch_size" not in given:
            total = per_pass * max(round(total / per_pass), 1)
        passes = max(total // per_pass, 1)
        return {"batch_size": batch_size, "grad_accum": passes, "global_batch_size": total}

    def _engine_problems(self, spec: JobSpec) -> Iterator[Problem]:
        on_xla = self.resolved_backend(spec) == "xla"
        if on_xla and (not self.plain_collectives or self.compile):
            yield Problem(
                "XLA does not support DTensor, and does its own compiling. Unset tp_engine and "
                "compile."
            )
        if self.precompile and spec.gpu_type != "trn1":
            yield Problem("precompile is for trn1 only. Unset it.")
        if self.plain_collectives and (self.strategy != "ddp" or spec.dtype in ("fp8", "fp16")):
            yield Problem("tp_engine=collectives needs strategy=ddp, and bf16 or fp32.")
        if self.tp > 1 and not self.plain_collectives and self.strategy != "fsdp2":
            yield Problem(f"tp={self.tp} needs strategy=fsdp2, or tp_engine=collectives.")
        if self.tp > 1 and self.backend == "mpi":
            yield Problem("backend=mpi supports only DDP. Set tp=1 or backend=auto.")
        on_nccl = spec.hardware.vendor == NVIDIA and self.resolved_backend(spec) == "nccl"
        by_dtensor = self.tp > 1 and not self.plain_collectives
        if self.async_tp and not (on_nccl and by_dtensor and self.compile):
            yield Problem("async_tp needs NCCL on NVIDIA GPUs, tp above 1 and compile=true.")
        for name in ("cp", "pp", "ep", "dp_replicate"):
            if (degree := getattr(self, name)) > 1 and not self.has_fsdp2_and_dtensor(spec):
                yield Problem(f"{name}={degree} {_NEEDS_FSDP2} Set those, or unset {name}.")
        if self.pp > 1 and self.compute_dtype(spec.dtype) == "fp16":
            yield Problem("Pipeline stages cannot share fp16's loss scale. Use bf16 or fp32.")
        if self.pp > 1 and self.strategy == "fsdp2" and not self.keep_unsharded:
            yield Problem(
                "Pipeline stages always keep their weights unsharded. Unset keep_unsharded."
            )
        if self.pp == 1 and self.pp_schedule != "1f1b":
            yield Problem(f"pp_schedule={self.pp_schedule} needs pp above 1. Set that.")

    def _expert_faults(self, spec: JobSpec, shape: Shape) -> Iterator[str]:
        if not shape.experts:
            if not self.is_balanced:
                yield f"routing={self.routing} needs a mixture of experts. Unset it."
            return
        if not self.has_fsdp2_and_dtensor(spec):
            yield f"A mixture of experts {_NEEDS_FSDP2}"
        if spec.dtype in ("fp8", "fp16"):
            yield f"A mixture of experts does not support {spec.dtype}. Use bf16 or fp32."
        if shape.hidden % _GROUPED_MULTIPLE or shape.mlp % _GROUPED_MULTIPLE:
            yield (
                f"Grouped matmuls need hidden_size and the experts' width to be multiples of "
                f"{_GROUPED_MULTIPLE}, not {shape.hidden} and {shape.mlp}."
            )

    def _layout_faults(self, spec: JobSpec, shape: Shape) -> list[str]:
        """Return the faults from the first check that fails, since they cause the later ones."""
        layout = self.layout_at(spec.scale)
        return (
            list(splitting.model_faults(layout, shape))
            or list(splitting.scale_faults(layout, shape, spec.scale))
            or list(self._batch_faults(layout))
            or list(splitting.pipeline_faults(layout, self.grad_accum))
        )

    def _batch_faults(self, layout: Layout) -> Iterator[str]:
        size = self.global_batch_size
        per_pass = self.batch_size * layout.data_ranks
        if size == per_pass * self.grad_accum:
            return
        if size > 0 and size % per_pass == 0:
            yield f"global_batch_size={size} means grad_accum={size // per_pass}. Set one."
            return
        fix = f"global_batch_size={nearest_multiples(size, per_pass)}"
        if size > 0 and size % self.batch_size == 0:
            model_ranks = layout.size // layout.data_ranks
            scales = [ranks * model_ranks for ranks in divisors(size // self.batch_size)]
            fix += f", or scale {nearest(layout.size, scales)}"
        yield (
            f"global_batch_size={size} must be a multiple of batch_size × data-parallel ranks = "
            f"{per_pass}. Use {fix}."
        )

    def _length_faults(self, spec: JobSpec, architecture: Architecture) -> Iterator[str]:
        shape = architecture.shape
        multiple = self.tp * self.cp
        if spec.dtype == "fp8":
            multiple *= FP8_MULTIPLE
        if self.seq_len % multiple:
            lengths = nearest_multiples(self.seq_len, multiple)
            yield f"seq_len must be a multiple of {multiple}. Use {lengths}."
        if shape.is_gpt and self.seq_len > shape.positions:
            yield f"The model has {shape.positions} positions. Lower seq_len to that."
        if 0 < architecture.window < self.seq_len:
            yield (
                f"sliding_window={architecture.window} changes the computation for longer "
                "sequences, and llmb-run does not support it. Lower seq_len to that, or set the "
                "key to null."
            )
