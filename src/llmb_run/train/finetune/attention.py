"""Causal attention over joined examples, each of which sees only itself."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from llmb_run.contract.errors import UserError

NAME = "llmb_joined"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def joined_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    example_lengths: tuple[int, ...],
    example_boundaries: torch.Tensor,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, size] and gives [1, tokens, heads, size], as transformers asks."""
    longest, grouped = max(example_lengths), query.shape[1] != key.shape[1]
    if longest > (sliding_window or longest) or others.get("softcap"):
        raise UserError("This model's attention is windowed or capped. Set batching=padded.")
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotation is in fp32 under autocast
    if _has_varlen_kernel(value) and not dropout:
        from torch.nn.attention.varlen import varlen_attn

        output = varlen_attn(
            query[0].transpose(0, 1),
            key[0].transpose(0, 1),
            value[0].transpose(0, 1),
            example_boundaries,
            example_boundaries,
            longest,
            longest,
            scale=scaling,
            window_size=(-1, 0),
            enable_gqa=grouped,
        )
        assert isinstance(output, torch.Tensor)
        return output[None], None
    parts = [
        scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=True, scale=scaling, enable_gqa=grouped
        ).transpose(1, 2)
        for q, k, v in zip(*(x.split(example_lengths, 2) for x in (query, key, value)), strict=True)
    ]
    return torch.cat(parts, 1), None


def _has_varlen_kernel(value: torch.Tensor) -> bool:
    is_half = value.dtype in (torch.float16, torch.bfloat16)
    usable = value.is_cuda and is_half and torch.__version__ >= "2.13"
    return usable and torch.cuda.get_device_capability(value.device) >= (8, 0)
