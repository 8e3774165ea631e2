"""Casts a block's weights to FP8 once per step. torchao would cast them in every pass.

The arithmetic is torchao's, so the losses are the same.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import Float8TrainingTensor, GemmInputRole
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from llmb_run.train.parallel.compiling import compiled
from llmb_run.train.parallel.plan import local_shard

# A weight in FP8, in row-major and column-major order (one for each pass), and its scale.
Cast = tuple[Tensor, Tensor, Tensor]


def cast_once_a_step(blocks: nn.Module, compile_casts: bool) -> None:
    """Make each block cast its FP8 weights on first use, and cache them until the next update."""
    cast = compiled(_cast, fullgraph=True, merges_launches=True) if compile_casts else _cast
    all_layers: list[Any] = []
    for block in blocks.children():
        layers = [layer for layer in block.modules() if isinstance(layer, Float8Linear)]
        for layer in layers:
            layer.__class__ = _CastLinear
            layer.cast = None
        if layers:  # FSDP's hook, which gathers the weights, runs before this one
            block.register_forward_pre_hook(partial(_cast_if_due, layers, cast))
        all_layers += layers

    def forget(*_: Any) -> None:
        for layer in all_layers:
            layer.cast = None

    register_optimizer_step_pre_hook(forget)


@torch.no_grad()
def _cast_if_due(layers: Sequence[Any], cast: Callable[..., list[Cast]], *_: Any) -> None:
    if layers[0].cast is not None:
        return
    weights = [layer.weight for layer in layers]
    split = [weight for weight in weights if isinstance(weight, DTensor)]
    local = [local_shard(weight) for weight in weights]
    maxima = torch.stack(torch._foreach_norm(local, math.inf))
    if split:
        dist.all_reduce(maxima, dist.ReduceOp.MAX, split[0].device_mesh.get_group())
    dtype = layers[0].config.cast_config_weight.target_dtype
    casts = cast([weight.detach() for weight in local], maxima, dtype)
    for layer, each in zip(layers, casts, strict=True):
        layer.cast = each


def _cast(weights: Sequence[Tensor], maxima: Tensor, dtype: torch.dtype) -> list[Cast]:
    casts = []
    for weight, maximum in zip(weights, maxima, strict=True):
        scale = amax_to_scale(maximum, dtype)
        bits = to_fp8_saturated(weight.float() * scale, dtype)
        casts.append((bits, bits.T.contiguous().T, scale))
    return casts


class _CastLinear(Float8Linear):  # type: ignore[misc]
    """Uses the cached casts. Patching `forward` would compile each block anew on older torch."""

    cast: Any

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled():
            x = x.to(torch.get_autocast_dtype("cuda"))
        output: Tensor = _Linear.apply(
            x, self.weight, *self.cast, self.linear_mm_config, self.config
        )
        return output if self.bias is None else output + self.bias.to(output.dtype)


@torch._dynamo.allow_in_graph
class _Linear(torch.autograd.Function):
    """An FP8 matmul on the cached casts. `weight` is passed only to receive the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        by_rows: Tensor,
        by_columns: Tensor,
        scale: Tensor,
        matmuls: Any,
        config: Any,
    ) -> Any:
        ctx.save_for_backward(x, weight, by_columns, scale)
        ctx.matmuls, ctx.config = matmuls, config
        rows = _rows_in_fp8(x, config.cast_config_input, matmuls, GemmInputRole.INPUT)
        output = torch.mm(rows, _as_weight(weight, by_rows, scale, matmuls).t())
        return output.reshape(*x.shape[:-1], output.shape[-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, by_columns, scale = ctx.saved_tensors
        matmuls, config = ctx.matmuls, ctx.config
        rows = _rows_in_fp8(x, config.cast_config_input, matmuls, GemmInputRole.INPUT)
        gradient = _rows_in_fp8(
            gradient, config.cast_config_grad_output, matmuls, GemmInputRole.GRAD_OUTPUT
        )
        d_x = torch.mm(gradient, _as_weight(weight, by_columns, scale, matmuls))
        return d_x.reshape(x.shape), torch.mm(gradient.t(), rows), *[None] * 5


def _rows_in_fp8(x: Tensor, cast: Any, matmuls: Any, role: Any) -> Any:
    rows = x.reshape(-1, x.shape[-1])
    return hp_tensor_to_float8_dynamic(rows, cast.target_dtype, matmuls, gemm_input_role=role)


def _as_weight(weight: Tensor, bits: Tensor, scale: Tensor, matmuls: Any) -> Any:
    """Wrap a cached cast in the tensor type that torchao would have produced."""
    cast = Float8TrainingTensor(bits, scale, weight.dtype, matmuls, GemmInputRole.WEIGHT)
    if not isinstance(weight, DTensor):
        return cast
    return DTensor.from_local(
        cast, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )
