"""The parameters of the shared training loop."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llmb_run.contract.hardware import AWS
from llmb_run.contract.model.layout import Layout
from llmb_run.contract.model.recomputation import ALL
from llmb_run.contract.params.base import AUTO, SYNTHETIC, Problem, param
from llmb_run.contract.params.ranks import RankParams
from llmb_run.contract.records.spec import JobSpec

# The output layer is computed in chunks of this many logits.
LOGITS_PER_CHUNK = 2**27
NO_SAVES_IN_BACKGROUND = "checkpoint_background has no effect, since checkpoint_interval is 0."


# Half the gap between bf16 numbers near 0.02, a typical weight. Adam's updates are about as large
# as the learning rate, so below this they round away.
_MIN_BF16_UPDATE = 6e-5


@dataclass(frozen=True)
class TrainParams(RankParams):
    """What fine-tuning and pretraining share: batches, optimizer, precision and outputs."""

    dataset: str = param(
        SYNTHETIC, "hub id or path of the data set; 'synthetic' generates stand-in data", path=True
    )
    max_steps: int = param(50, "optimizer steps", minimum=1)
    batch_size: int = param(1, "examples per device and micro-batch", minimum=1)
    grad_accum: int = param(1, "micro-batches per optimizer step", minimum=1)
    merge_micro_batches: bool = param(
        False,
        "raise batch_size and lower grad_accum as far as memory allows, unless you set either",
        changes_work=False,
    )
    seq_len: int = param(512, "maximum sequence length, in tokens", minimum=2)
    learning_rate: float = param(2e-5, "peak learning rate", minimum=0)
    lr_warmup_fraction: float = param(
        0.0, "fraction of the schedule used for learning rate warm-up", minimum=0, maximum=1
    )
    lr_schedule: str = param(
        "constant", "learning rate schedule after warm-up", choices=("constant", "linear", "cosine")
    )
    lr_decay_steps: int = param(
        0, "length of the learning rate schedule in steps; 0 is the whole run", minimum=0
    )
    min_learning_rate: float = param(0.0, "learning rate at the end of the decay", minimum=0)
    adam_beta1: float = param(0.9, "AdamW's beta1", minimum=0, maximum=0.999999)
    adam_beta2: float = param(0.999, "AdamW's beta2", minimum=0, maximum=0.999999)
    weight_decay: float = param(0.01, "AdamW's weight decay, applied to matrices only", minimum=0)
    max_grad_norm: float = param(
        1.0, "gradient clipping threshold; 0 turns clipping off", minimum=0
    )
    seed: int = param(
        0, "random seed for weights, data order and dropout", minimum=0, maximum=2**31
    )
    timing_warmup_steps: int = param(5, "number of initial steps that are not timed", minimum=0)
    strategy: str = param("ddp", "data-parallel strategy", choices=("ddp", "fsdp", "fsdp2"))
    keep_unsharded: bool = param(
        False,
        "keep FSDP's weights and gradients unsharded during a step: less traffic, more memory",
    )
    reshard_weights: bool = param(
        True, "if false, FSDP2 gathers the weights once per step, but still shards the gradients"
    )
    master_weights: bool = param(True, "keep trained weights and optimizer state in fp32")
    disable_amp: bool = param(False, "compute everything except FP8 layers in fp32")
    amp_precision_mode: str = param(
        "bf16", "AMP's dtype for the other layers of an FP8 run", choices=("bf16", "fp16")
    )
    gradient_checkpointing: bool = param(False, "the same as recompute_layers=all")
    recompute_layers: int | str = param(
        0,
        "blocks to recompute in the backward pass, or all; auto uses as few as memory allows",
        minimum=0,
        keywords=(AUTO, ALL),
    )
    compile: bool = param(False, "compile each block with torch.compile")
    checkpoint_interval: int = param(
        0, "steps between checkpoints; 0 writes none", minimum=0, changes_work=False
    )
    restart_drill: bool = param(
        False, "kill a rank once, between two checkpoints, and time the job's recovery"
    )
    # It changes the work, since steps that share their node with a save are timed too.
    checkpoint_background: bool = param(
        False, "write checkpoints while the steps go on, from a copy in host memory"
    )
    save_model: bool = param(False, "save the trained weights", changes_work=False)
    log_interval: int = param(1, "steps between log lines", minimum=1, changes_work=False)
    tensorboard: bool = param(False, "write TensorBoard logs", changes_work=False)
    profile_steps: int = param(
        2, "with -p, the number of final steps to trace", minimum=1, changes_work=False
    )
    profile_ranks: str = param("0", "with -p, ranks to trace, or 'all'", changes_work=False)

    @classmethod
    def derived(cls, spec: JobSpec, given: Mapping[str, Any]) -> dict[str, Any]:
        params = cls.of(spec.params)
        changed: dict[str, Any] = {}
        # A short trial should still have steps to time.
        if 0 < params.max_steps <= params.timing_warmup_steps:
            changed["timing_warmup_steps"] = params.max_steps // 2
        if spec.dtype == "fp16":
            changed["master_weights"] = True
        return changed

    def layout_at(self, scale: int) -> Layout:
        """Return the parallel layout for `scale` ranks."""
        return Layout(dp_shard=scale)

    @property
    def plain_collectives(self) -> bool:
        """Whether the model is split and its gradients reduced without DTensor, DDP or FSDP."""
        return False

    @property
    def overlaps_tensor_parallel(self) -> bool:
        """Whether tensor parallelism's transfers overlap its matmuls."""
        return False

    @property
    def saves_shards(self) -> bool:
        """Whether all ranks will write through torch.distributed.checkpoint."""
        return self.checkpoint_interval > 0

    @property
    def keeps_weights(self) -> bool:
        """Whether FSDP2 keeps the gathered weights for the whole step."""
        return self.keep_unsharded or not self.reshard_weights

    @property
    def has_packed_weights(self) -> bool:
        """Whether some frozen weights are quantised, and so only look like floats."""
        return False

    def recomputed(self, layers: int) -> int:
        """Return how many of a model's blocks are recomputed in the backward pass."""
        return layers if self.recompute_layers == ALL else min(int(self.recompute_layers), layers)

    def compute_dtype(self, dtype: str) -> str:
        """Return the dtype of everything except FP8 layers."""
        if self.disable_amp:
            return "fp32"
        return self.amp_precision_mode if dtype == "fp8" else dtype

    def peak_dtype(self, dtype: str) -> str:
        """Return the dtype of the peak FLOP rate from which MFU is computed."""
        return "fp8" if dtype == "fp8" else self.compute_dtype(dtype)

    def precision(self, dtype: str) -> str:
        """Return a description of the dtypes that the run computes in."""
        around = self.compute_dtype(dtype)
        return f"fp8 in the blocks' linear layers, else {around}" if dtype == "fp8" else around

    def learning_rate_at(self, step: int, max_steps: int) -> float:
        """Return the learning rate of a step. Steps count from 1."""
        length = self.lr_decay_steps or max_steps
        warmup = self.lr_warmup_fraction * length
        if step <= warmup:
            return self.learning_rate * step / warmup
        if self.lr_schedule == "constant":
            return self.learning_rate
        progress = 1 if step >= length else (step - warmup) / (length - warmup)
        if self.lr_schedule == "linear":
            factor = 1 - progress
        else:
            factor = (1 + math.cos(math.pi * progress)) / 2
        return self.min_learning_rate + factor * (self.learning_rate - self.min_learning_rate)

    @property
    def trains_base_weights(self) -> bool:
        """False for adapters. Half their weights start at zero, so updates are not rounded off."""
        return True

    def why_it_cannot_learn(self, spec: JobSpec) -> str | None:
        """Return why training would barely change the weights and how to fix it, or None."""
        rate = self._highest_learning_rate()
        if rate == 0:
            return "the learning rate is 0 in every step, so the model learns nothing."
        in_bf16 = self.compute_dtype(spec.dtype) == "bf16" and not self.master_weights
        # Trainium rounds stochastically, which keeps small updates.
        rounds_away = in_bf16 and self.trains_base_weights and spec.hardware.vendor != AWS
        if rounds_away and rate < _MIN_BF16_UPDATE:
            return (
                f"with bf16 weights, most updates at a learning rate of {rate:g} round away, so "
                "the model barely learns. master_weights=true fixes that, but needs more memory: "
                "use more devices and strategy=fsdp2."
            )
        return None

    def _highest_learning_rate(self) -> float:
        last = self.max_steps
        if last < 1:  # the data decides how many steps there are
            return max(self.learning_rate, self.min_learning_rate)
        warmup = int(self.lr_warmup_fraction * (self.lr_decay_steps or last))
        steps = {min(max(step, 1), last) for step in (warmup, warmup + 1, last)}
        return max(self.learning_rate_at(step, last) for step in steps)

    def drill_problem(self, max_steps: int) -> str | None:
        """Return why a restart drill cannot work, or None. `max_steps` is below 1 if unknown."""
        interval = self.checkpoint_interval
        if interval < 2:
            return (
                "restart_drill kills a rank between two checkpoints. Set checkpoint_interval to 2 "
                "or more."
            )
        needed = interval + interval // 2 + 1
        if interval <= self.timing_warmup_steps:
            # Then only the second attempt can have a timed step, and it warms up too.
            needed = max(needed, interval + self.timing_warmup_steps + 1)
        if 0 < max_steps < needed:
            return (
                f"restart_drill needs {needed} steps with checkpoint_interval={interval}, and the "
                f"job has {max_steps}. Raise max_steps, or lower checkpoint_interval."
            )
        return None

    def traced_ranks(self, scale: int) -> list[int]:
        """Return the ranks to profile, with -1 for an entry that is not a number."""
        if self.profile_ranks == "all":
            return list(range(scale))
        return [
            int(rank) if rank.strip().isdecimal() else -1 for rank in self.profile_ranks.split(",")
        ]

    def modules(self, spec: JobSpec) -> list[str]:
        needed = super().modules(spec)
        if self.tensorboard:
            needed.append("tensorboard")
        return needed

    def warnings(self, spec: JobSpec) -> Iterator[str]:
        yield from super().warnings(spec)
        if self.checkpoint_background and not self.checkpoint_interval:
            yield NO_SAVES_IN_BACKGROUND

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        yield from super().problems(spec)
        if 0 < self.max_steps <= self.timing_warmup_steps:
            yield Problem(
                f"timing_warmup_steps={self.timing_warmup_steps} leaves none of "
                f"max_steps={self.max_steps} to time. Lower the first or raise the second."
            )
        elif spec.profile and self.max_steps == self.timing_warmup_steps + 1:
            yield Problem("A profiled run needs a step to time and one to trace. Raise max_steps.")
        if self.restart_drill and (problem := self.drill_problem(self.max_steps)):
            yield Problem(problem)
        if self.backend == "mpi" and self.strategy != "ddp":
            yield Problem("backend=mpi supports only DDP. Set strategy=ddp or backend=auto.")
        if not self.master_weights and self.compute_dtype(spec.dtype) == "fp16":
            yield Problem("fp16 needs master_weights=true, or its gradients cannot be unscaled.")
        if not self.reshard_weights and self.strategy != "fsdp2":
            yield Problem("reshard_weights=false needs strategy=fsdp2. Set that, or unset it.")
        if spec.dtype == "fp8" and spec.hardware.vendor == AWS:
            yield Problem(f"FP8 is not supported on {spec.gpu_type}. Use bf16.")
        if not all(0 <= rank < spec.scale for rank in self.traced_ranks(spec.scale)):
            yield Problem(
                f"profile_ranks must be 'all', or comma-separated ranks below {spec.scale}."
            )
