"""Causal attention over packed examples, each of which sees only itself."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from llmb_run.contract.errors import UserError

NAME = "llmb_packed"
# The kernel gained parameters one by one after torch 2.10, and a container image's torch version
# does not show which ones it has.
_KERNEL_PARAMETERS = frozenset(inspect.signature(varlen_attn).parameters)
_MAX_KERNEL_HEAD = 256


@dataclass(frozen=True)
class Packing:
    """The positions of the examples in a packed row. Compiled code reads only the tensors."""

    lengths: tuple[int, ...]
    # The first token of each example, and the end of the row.
    cu_seqlens: torch.Tensor
    # [examples, longest]: the row's token at each position of a padded batch.
    pad_indices: torch.Tensor
    # [tokens]: each token's position in that batch, flattened.
    unpad_indices: torch.Tensor
    has_kernel: bool

    def __post_init__(self) -> None:
        # Let one compiled graph handle batches of any size.
        for tensor in (self.cu_seqlens, self.pad_indices, self.unpad_indices):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))


def prepare_kernel(device: torch.device) -> bool:
    """Prefer flash attention on this device, and return whether the device has it."""
    if device.type != "cuda":
        return False
    # cuDNN takes about 50 ms to plan each new shape, and nearly every batch has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Attention for transformers' AttentionInterface.

    Takes [1, heads, tokens, size] and returns [1, tokens, heads, size].
    """
    if (sliding_window and packing.pad_indices.shape[1] > sliding_window) or kwargs.get("softcap"):
        raise UserError("This model uses a sliding window or soft cap. Set batching=padded.")
    # The rotation is in fp32 under autocast.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    head_size = query.shape[-1]
    suits_kernel = (
        value.dtype != torch.float32 and head_size % 8 == 0 and head_size <= _MAX_KERNEL_HEAD
    )
    if packing.has_kernel and suits_kernel and not dropout:
        output = _varlen_attention(query, key, value, packing, scaling)
    elif value.is_cpu and not torch.compiler.is_compiling():
        # On a CPU, one call per example is cheaper than padding.
        examples = zip(
            *(x[None].split(packing.lengths, 1) for x in (query, key, value)), strict=True
        )
        output = torch.cat(
            [_causal_attention(q, k, v, scaling, dropout)[0] for q, k, v in examples]
        )
    else:
        # Pad on the right, only for attention, so that no real token attends to the padding.
        query, key, value = (x[packing.pad_indices] for x in (query, key, value))
        output = _causal_attention(query, key, value, scaling, dropout).flatten(0, 1)[
            packing.unpad_indices
        ]
    return output[None], None


def _causal_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, dropout: float
) -> torch.Tensor:
    """Takes and returns [examples, tokens, heads, size]."""
    if query.is_cuda:  # flash attention is the only fused kernel that supports GQA
        key, value = _repeat_kv_heads(key, query), _repeat_kv_heads(value, query)
    return scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        dropout_p=dropout,
        is_causal=True,
        scale=scale,
        enable_gqa=True if query.shape[2] != key.shape[2] else False,  # noqa: SIM210  (not a SymBool)
    ).transpose(1, 2)


def _varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Packing,
    scale: float | None,
) -> torch.Tensor:
    """Takes and returns [tokens, heads, size]."""
    options: dict[str, Any] = {}
    if "window_size" in _KERNEL_PARAMETERS:
        options["window_size"] = (-1, 0)
    else:
        options["is_causal"] = True
    if "scale" in _KERNEL_PARAMETERS:
        options["scale"] = scale
    elif scale is not None:
        query = query * (scale * query.shape[-1] ** 0.5)
    if "enable_gqa" in _KERNEL_PARAMETERS:  # older kernels handle GQA without this option
        options["enable_gqa"] = True
    starts = packing.cu_seqlens
    longest = packing.pad_indices.shape[1]
    output = varlen_attn(query, key, value, starts, starts, longest, longest, **options)
    assert isinstance(output, torch.Tensor)
    return output


def _repeat_kv_heads(key_or_value: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    group = query.shape[-2] // key_or_value.shape[-2]
    return key_or_value.repeat_interleave(group, -2) if group > 1 else key_or_value
