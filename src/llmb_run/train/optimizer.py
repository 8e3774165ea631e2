"""AdamW with gradient clipping and, for fp16, loss scaling."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel as DDP

from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.parallel.plan import local_shard


class Optimizer:
    """AdamW and the loss scaler for a model's trained weights, however they are sharded."""

    def __init__(self, parallel: ParallelModel, dtype: str) -> None:
        params = parallel.params
        device = parallel.world.device.type
        trained = {
            name: weight
            for name, weight in parallel.model.named_parameters()
            if weight.requires_grad
        }
        # By name, since FSDP shows every parameter as a flat slice.
        exempt = [weight for name, weight in trained.items() if _is_bias_or_norm(name)]
        decayed = [weight for name, weight in trained.items() if not _is_bias_or_norm(name)]
        groups: list[dict[str, Any]] = [
            {"params": decayed},
            {"params": exempt, "weight_decay": 0.0},
        ]
        is_flat = parallel.has_flat_shards
        is_scaled = params.compute_dtype(dtype) == "fp16"
        scaler_class = ShardedGradScaler if is_flat else torch.amp.GradScaler
        self.scaler = scaler_class(device, enabled=is_scaled)
        # The fused kernel rejects the sharded scaler's overflow flag.
        can_fuse = device in ("cpu", "cuda") and not (is_flat and is_scaled)
        self.adamw = torch.optim.AdamW(
            [group for group in groups if group["params"]],
            betas=(params.adam_beta1, params.adam_beta2),
            weight_decay=params.weight_decay,
            # False would also turn off the foreach kernels, where None leaves torch to choose.
            fused=True if can_fuse else None,
            # On XLA a step count on the host would be a new constant, and graph, every step.
            capturable=device == "xla",
        )
        self._parallel = parallel
        # The gradients are views of DDP's buckets. If freed, accumulation would allocate copies.
        self._keeps_gradients = isinstance(parallel.model, DDP) and params.grad_accum > 1
        self._copies = {parameter: parallel.copies(parameter) for parameter in trained.values()}

    def step(self, lr: float) -> torch.Tensor:
        """Update the weights. Returns the gradient's norm before clipping, still on the device."""
        for group in self.adamw.param_groups:
            group["lr"] = lr
        self.scaler.unscale_(self.adamw)
        norm = self._clip()
        self.scaler.step(self.adamw)
        self.scaler.update()
        self.adamw.zero_grad(set_to_none=not self._keeps_gradients)
        return norm

    def _clip(self) -> torch.Tensor:
        """Clip by the global norm. torch's function cannot mix plain, flat and DTensor shards."""
        world = self._parallel.world
        max_norm = self._parallel.params.max_grad_norm
        by_copies: dict[int, list[torch.Tensor]] = {}
        for parameter, copies in self._copies.items():
            if parameter.grad is not None:
                by_copies.setdefault(copies, []).append(local_shard(parameter.grad))
        squared = torch.zeros((), device=world.device)
        for copies, gradients in by_copies.items():
            norms = torch._foreach_norm(gradients, dtype=torch.float32)
            squared += torch.stack(norms).square().sum() / copies
        if set(self._copies.values()) == {world.size}:
            squared *= world.size  # every rank has every gradient, so there is nothing to add
        else:
            dist.all_reduce(squared)
        norm = squared.sqrt()
        if max_norm:
            for gradients in by_copies.values():
                torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm


def _is_bias_or_norm(name: str) -> bool:
    module, _, leaf = name.replace("_fsdp_wrapped_module.", "").rpartition(".")
    owner = module.rpartition(".")[2]
    return leaf == "bias" or "norm" in owner or owner.startswith("ln_")
