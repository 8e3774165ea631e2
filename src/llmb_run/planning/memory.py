"""The peak of a device's live tensors in a training step, worked out without torch.

benchmarks/simulate.py holds it against torch's memory tracker.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from llmb_run.contract.finetune import FinetuneParams
from llmb_run.contract.params import RANDOM
from llmb_run.contract.pretrain import PretrainParams
from llmb_run.contract.shape import Shape
from llmb_run.contract.spec import JobSpec
from llmb_run.contract.training import LOGITS_PER_CHUNK, TrainParams

_KINDS: dict[str, type[TrainParams]] = {"finetune": FinetuneParams, "pretrain": PretrainParams}
_NF4_BYTES = 0.516  # four bits, and the twice-quantised scales


def estimate_gb(spec: JobSpec) -> float | None:
    """None where the job does not train, or its model's shape is not known here."""
    model = spec.params.get("model", RANDOM)
    architecture = _saved_configuration(model) if model.startswith("/") else spec.architecture
    kind = _KINDS.get(spec.workload.split("_")[0])
    try:
        shape = architecture and Shape.of(architecture)
    except KeyError:
        return None
    if not (kind and shape):
        return None
    params = kind.of(spec.params)
    return _Step(shape, params, spec.scale, params.compute_dtype(spec.dtype)).peak() / 1e9


def suggestion(spec: JobSpec, limit_gb: float) -> str:
    """The first change that would make the job fit."""
    for advice, changed in _changes(spec):
        if (estimate_gb(changed) or 0) <= limit_gb:
            return f"Try {advice}."
    return "Try several of: more devices, a lower batch_size or seq_len, gradient_checkpointing."


def _changes(spec: JobSpec) -> Iterator[tuple[str, JobSpec]]:
    settings: list[dict[str, object]] = [
        {"gradient_checkpointing": True},
        {"batch_size": 1},
        {"strategy": "fsdp2"},
    ]
    settings += [{"adapter": "qlora"}] * ("adapter" in spec.params)
    together: dict[str, object] = {}
    for setting in settings:
        together |= setting
        for tried in (setting, together):
            if new := {name: value for name, value in tried.items() if spec.params[name] != value}:
                words = " ".join(f"--set {name}={value}".lower() for name, value in new.items())
                yield words, replace(spec, params=spec.params | new)
    for doublings in range(1, 12):
        yield f"--scale {spec.scale << doublings}", replace(spec, scale=spec.scale << doublings)


@cache
def _saved_configuration(folder: str) -> dict[str, object] | None:
    try:
        return dict(json.loads(Path(folder, "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


@dataclass(frozen=True)
class _Step:
    """All in bytes. Every sequence is taken to be seq_len long."""

    shape: Shape
    params: TrainParams
    scale: int
    dtype: str

    def peak(self) -> float:
        shape, params, tp = self.shape, self.params, self.params.tensor_parallel
        trained, frozen = self._weights()
        kept = 4 if params.master_weights else self._width
        shards = tp if params.strategy == "ddp" else self.scale
        state, gradients = (3 * kept * trained + frozen) / shards, kept * trained / shards
        block, outer = shape.block_parameters / tp, shape.outer_parameters / tp
        whole = transient = 0.0
        if params.strategy == "ddp":
            # DDP's buckets are the gradients, and stay. Autocast keeps its copies for backward.
            state, gradients = state + gradients, 0
            whole = (kept != self._width) * self._width * trained / tp
        elif params.keep_unsharded:
            whole = (self._width * trained + frozen) / tp
            # The sharded gradients appear only as the whole ones go.
            gradients = (kept if params.grad_accum > 1 else self._width) * trained / tp
        else:
            whole = self._width * (outer + block)
            # The next block arrives while this one's gradient is cast and scattered.
            transient = block * (self._width + (self._width + kept) * (frozen == 0))
        one = self._block_activations()
        saved = self._tokens * shape.hidden * self._width / tp
        activations = shape.layers * (saved if params.gradient_checkpointing else one)
        head_gradient = self._width * shape.vocabulary * shape.hidden / tp * (frozen == 0)
        carried = gradients * (params.grad_accum > 1)
        backward = head_gradient + transient + one * (1 if params.gradient_checkpointing else 0.25)
        outer_reduced = (self._width + kept) * outer * (frozen == 0 and params.strategy != "ddp")
        return (
            state
            + whole
            + max(
                carried + activations + max(head_gradient + self._logits(), backward),
                gradients + max(backward, outer_reduced),
            )
        )

    @property
    def _width(self) -> int:
        return 4 if self.dtype == "fp32" else 2

    @property
    def _tokens(self) -> int:
        return self.params.batch_size * self.params.seq_len

    def _weights(self) -> tuple[float, float]:
        """The number that train, and the bytes of those that do not."""
        shape, params = self.shape, self.params
        if not isinstance(params, FinetuneParams) or params.adapter == "none":
            return shape.parameters, 0
        matrices = shape.layers * shape.block_matrices
        each = _NF4_BYTES if params.adapter == "qlora" else self._width
        named = params.lora_target_modules.replace(",", " ").split()
        layers = shape.layers * (7 if named == ["all-linear"] else len(named))
        frozen = matrices * each + (shape.parameters - matrices) * self._width
        return layers * params.lora_r * 2 * shape.hidden, frozen

    def _block_activations(self) -> float:
        """What one block saves for its backward pass."""
        shape, tp = self.shape, self.params.tensor_parallel
        # Each norm keeps its input, and RMSNorm two fp32 tensors. Its output is gathered whole.
        norms = 2 * (self._width if shape.is_gpt else 8) * shape.hidden / tp
        inner = 2 * shape.hidden + 2 * shape.kv_width + (2 if shape.is_gpt else 4) * shape.mlp
        return self._tokens * (norms + self._width * (2 * shape.hidden + inner / tp))

    def _logits(self) -> float:
        """The logits, and their logarithms and gradients in fp32."""
        count = self._tokens * self.shape.vocabulary / self.params.tensor_parallel
        if self.params.tensor_parallel > 1 or getattr(self.params, "batching", "") == "padded":
            return (16 if self.params.tensor_parallel > 1 else 12) * count
        return (4 + 2 * self._width) * min(count, LOGITS_PER_CHUNK)
