"""AdamW with its schedule, clipping and, for fp16, loss scaling."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

from llmb_run.contract.params.training import TrainParams
from llmb_run.train.parallel.model import ParallelModel


def learning_rate(params: TrainParams, step: int, max_steps: int) -> float:
    """The rate of a step, counted from 1."""
    length = params.lr_decay_steps or max_steps
    warmup = params.lr_warmup_fraction * length
    if step <= warmup:
        return params.learning_rate * step / warmup
    if params.lr_schedule == "constant":
        return params.learning_rate
    done = 1 if step >= length else (step - warmup) / (length - warmup)
    left = 1 - done if params.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return params.min_learning_rate + left * (params.learning_rate - params.min_learning_rate)


class Optimizer:
    def __init__(self, parallel: ParallelModel, dtype: str) -> None:
        params, device = parallel.params, parallel.world.device.type
        named = {n: p for n, p in parallel.model.named_parameters() if p.requires_grad}
        # By name, since FSDP shows every parameter as a flat slice.
        exempt = [p for name, p in named.items() if _is_bias_or_norm(name)]
        decayed = [p for name, p in named.items() if not _is_bias_or_norm(name)]
        groups: list[dict[str, Any]] = [
            {"params": decayed},
            {"params": exempt, "weight_decay": 0.0},
        ]
        is_flat, is_scaled = parallel.has_flat_shards, params.compute_dtype(dtype) == "fp16"
        scaler = ShardedGradScaler if is_flat else torch.amp.GradScaler
        self.scaler = scaler(device, enabled=is_scaled)
        self.adamw = torch.optim.AdamW(
            [group for group in groups if group["params"]],
            betas=(params.adam_beta1, params.adam_beta2),
            weight_decay=params.weight_decay,
            # The fused kernel rejects the sharded scaler's overflow flag.
            fused=(device in ("cpu", "cuda") and not (is_flat and is_scaled)) or None,
            # On XLA a step count on the host would be a new constant, and graph, every step.
            capturable=device == "xla",
        )
        self._parallel = parallel
        # DDP's buckets are the gradients. If those went, accumulation would make a second set.
        self._keeps_gradients = isinstance(parallel.model, DDP) and params.grad_accum > 1
        self._copies = {parameter: parallel.copies(parameter) for parameter in named.values()}

    def step(self, rate: float) -> torch.Tensor:
        """Gives the gradient's norm before clipping, without waiting for the device."""
        for group in self.adamw.param_groups:
            group["lr"] = rate
        self.scaler.unscale_(self.adamw)
        norm = self._clip()
        self.scaler.step(self.adamw)
        self.scaler.update()
        self.adamw.zero_grad(set_to_none=not self._keeps_gradients)
        return norm

    def _clip(self) -> torch.Tensor:
        """torch's own clipping cannot mix plain tensors, flat shards and meshes."""
        world, limit = self._parallel.world, self._parallel.params.max_grad_norm
        by_copies: dict[int, list[torch.Tensor]] = {}
        for parameter, copies in self._copies.items():
            if (gradient := parameter.grad) is not None:
                local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
                by_copies.setdefault(copies, []).append(local)
        squared = torch.zeros((), device=world.device)
        for copies, gradients in by_copies.items():
            norms = torch._foreach_norm(gradients, dtype=torch.float32)
            squared += torch.stack(norms).square().sum() / copies
        if set(self._copies.values()) == {world.size}:
            squared *= world.size
        else:
            dist.all_reduce(squared)
        norm = squared.sqrt()
        for gradients in by_copies.values() if limit else ():
            torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))
        return norm


def _is_bias_or_norm(name: str) -> bool:
    module, _, leaf = name.replace("_fsdp_wrapped_module.", "").rpartition(".")
    owner = module.rpartition(".")[2]
    return leaf == "bias" or "norm" in owner or owner.startswith("ln_")
