"""The parameters of pretraining."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import NVIDIA
from llmb_run.contract.megatron import read_layout
from llmb_run.contract.params.base import SYNTHETIC, Problem, param
from llmb_run.contract.params.finetune import FP8_MULTIPLE
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.shape import Shape
from llmb_run.contract.spec import JobSpec


@dataclass(frozen=True)
class PretrainParams(TrainParams):
    """What pretraining adds: tensor parallelism, the global batch and evaluation."""

    strategy: str = param("fsdp2", "data parallelism", choices=("ddp", "fsdp", "fsdp2"))
    tp: int = param(1, "ranks that share each layer", minimum=1)
    tp_engine: str = param(
        "auto", "auto: collectives on XLA", choices=("auto", "dtensor", "collectives")
    )
    async_tp: bool = param(False, "overlap tp's transfers with its matmuls, over NVLink")
    global_batch_size: int = param(0, "sequences a step; 0 follows from grad_accum", minimum=0)
    split: str = param("100,0,0", "shares of documents to train, validate and test on")
    eval_interval: int = param(
        0, "steps between validations; 0: only at the end", minimum=0, changes_work=False
    )
    eval_iters: int = param(10, "global batches in an evaluation", minimum=1, changes_work=False)
    precompile: bool = param(False, "trn1: run neuron_parallel_compile first", changes_work=False)

    @classmethod
    def derived(cls, spec: JobSpec, given: Mapping[str, Any]) -> dict[str, Any]:
        params = cls.of(spec.params)
        changed = super().derived(spec, given)
        data_ranks = max(spec.scale // params.tp, 1)
        per_pass = params.batch_size * data_ranks
        if params.global_batch_size and "grad_accum" not in given:
            changed["grad_accum"] = max(params.global_batch_size // per_pass, 1)
            # A default batch must not keep a rack of 72 GPUs from running.
            is_uneven = params.global_batch_size % data_ranks != 0
            if is_uneven and spec.hardware.is_gpu and "global_batch_size" not in given:
                changed["grad_accum"] = max(round(params.global_batch_size / per_pass), 1)
                changed["global_batch_size"] = per_pass * changed["grad_accum"]
        else:
            changed["global_batch_size"] = per_pass * params.grad_accum
        if params.resolved_backend(spec) == "xla":
            changed["tp_engine"] = "collectives"
        if given.get("tp_engine", changed.get("tp_engine")) == "collectives":
            changed["strategy"] = "ddp"
        return changed

    @property
    def tensor_parallel(self) -> int:
        return self.tp

    @property
    def plain_collectives(self) -> bool:
        return self.tp_engine == "collectives"

    @property
    def overlaps_tensor_parallel(self) -> bool:
        return self.async_tp

    @property
    def saves_shards(self) -> bool:
        return super().saves_shards or self.save_model

    def split_shares(self) -> list[float]:
        """The shares to train, validate and test on.

        Empty unless `split` is up to three weights, of which the first is above zero.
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
        if spec.architecture is None:
            yield Problem(f"Size {spec.model_size} has no architecture in metadata.yaml.")
        else:
            yield from self._shape_problems(spec, Shape.of(spec.architecture))

    def dataset_problems(self) -> Iterator[Problem]:
        if self.dataset != SYNTHETIC:
            try:
                read_layout(self.dataset)
            except UserError as error:
                yield Problem(str(error))

    def _engine_problems(self, spec: JobSpec) -> Iterator[Problem]:
        on_xla = self.resolved_backend(spec) == "xla"
        if on_xla and (not self.plain_collectives or self.compile):
            yield Problem(
                "XLA has no DTensor, and compiles by itself. Unset tp_engine and compile."
            )
        if self.precompile and spec.gpu_type != "trn1":
            yield Problem("precompile is for trn1 only. Unset it.")
        if self.plain_collectives and (self.strategy != "ddp" or spec.dtype in ("fp8", "fp16")):
            yield Problem("tp_engine=collectives runs with strategy=ddp, in bf16 or fp32.")
        if self.tp > 1 and not self.plain_collectives and self.strategy != "fsdp2":
            yield Problem(f"tp={self.tp} needs strategy=fsdp2, or tp_engine=collectives.")
        if self.tp > 1 and self.backend == "mpi":
            yield Problem("backend=mpi carries DDP only. Set tp=1 or backend=auto.")
        on_nccl = spec.hardware.vendor == NVIDIA and self.resolved_backend(spec) == "nccl"
        by_dtensor = self.tp > 1 and not self.plain_collectives
        if self.async_tp and not (on_nccl and by_dtensor and self.compile):
            yield Problem("async_tp needs NCCL on NVIDIA's GPUs, tp above 1 and compile=true.")

    def _shape_problems(self, spec: JobSpec, shape: Shape) -> Iterator[Problem]:
        splittable = math.gcd(shape.heads, shape.kv_heads, shape.mlp, shape.vocabulary)
        if splittable % self.tp:
            nearest = _nearest(self.tp, _divisors(splittable))
            yield Problem(
                f"tp={self.tp} must divide the {shape.heads} heads, {shape.kv_heads} key-value "
                f"heads and the vocabulary of {shape.vocabulary}. Use tp={nearest}."
            )
        elif spec.scale % self.tp:
            scales = _nearest_multiples(spec.scale, self.tp)
            nearest = _nearest(self.tp, _divisors(math.gcd(splittable, spec.scale)))
            yield Problem(
                f"tp={self.tp} must divide the scale. Use scale {scales}, or tp={nearest}."
            )
        elif self.global_batch_size != self.batch_size * self.grad_accum * spec.scale // self.tp:
            yield self._batch_problem(spec.scale)
        multiple = self.tp * (FP8_MULTIPLE if spec.dtype == "fp8" else 1)
        if self.seq_len % multiple:
            lengths = _nearest_multiples(self.seq_len, multiple)
            yield Problem(f"seq_len must be a multiple of {multiple}. Use {lengths}.")
        if shape.is_gpt and self.seq_len > shape.positions:
            yield Problem(f"The model has {shape.positions} positions. Lower seq_len to that.")

    def _batch_problem(self, scale: int) -> Problem:
        size = self.global_batch_size
        per_pass = self.batch_size * scale // self.tp
        if size > 0 and size % per_pass == 0:
            return Problem(
                f"global_batch_size={size} means grad_accum={size // per_pass}. Set one."
            )
        fix = f"global_batch_size={_nearest_multiples(size, per_pass)}"
        if size > 0 and size % self.batch_size == 0:
            scales = [ranks * self.tp for ranks in _divisors(size // self.batch_size)]
            fix += f", or scale {_nearest(scale, scales)}"
        return Problem(
            f"global_batch_size={size} must be a multiple of batch_size × data-parallel ranks = "
            f"{per_pass}. Use {fix}."
        )


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _nearest(value: int, valid: Sequence[int]) -> str:
    """The valid numbers on either side of `value`, for a message."""
    below = [number for number in valid if number < value]
    above = [number for number in valid if number > value]
    return " or ".join(map(str, below[-1:] + above[:1]))


def _nearest_multiples(value: int, factor: int) -> str:
    """The positive multiples on either side of `value`, for a message."""
    below = value - value % factor
    return " or ".join(str(number) for number in (below, below + factor) if number > 0)
