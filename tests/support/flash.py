"""Flash attention for the CPU, so that torch's varlen_attn and our calls of it run there."""

import itertools
from functools import cache

import torch


def _attend(query, key, value, starts, longest, is_causal, scale):
    """Takes and returns [tokens, heads, size], and refuses what the real kernel refuses."""
    assert query.dtype in (torch.float16, torch.bfloat16) and starts.dtype == torch.int32
    assert query.stride(-1) == 1 and query.shape[-1] % 8 == 0 and starts.diff().max() <= longest
    group = query.shape[1] // key.shape[1]
    query = query.float().transpose(0, 1)
    key, value = (x.float().repeat_interleave(group, 1).transpose(0, 1) for x in (key, value))
    blocks = [torch.ones(end - start, end - start) for start, end in itertools.pairwise(starts)]
    mask = torch.block_diag(*blocks)
    mask = mask.tril() if is_causal else mask
    scale = scale or query.shape[-1] ** -0.5
    weights = (query @ key.mT * scale).masked_fill(mask == 0, -torch.inf).softmax(-1)
    return weights, query, key, value, scale


def _forward(
    query, key, value, starts, _, longest, __, dropout, is_causal, ___, scale=None, **more
):
    weights, _, _, wide_value, _ = _attend(query, key, value, starts, longest, is_causal, scale)
    output = torch.empty_like(query).copy_((weights @ wide_value).transpose(0, 1))
    unused = [torch.zeros(2, dtype=torch.uint64), torch.zeros(()), torch.zeros(0)]
    return output, torch.zeros(query.shape[1], len(query)), *unused


def _backward(gradient, query, key, value, *rest, scale=None, **more):
    starts = rest[2]
    longest = rest[4]
    is_causal = rest[7]
    weights, q, k, v, scale = _attend(query, key, value, starts, longest, is_causal, scale)
    gradient = gradient.float().transpose(0, 1)
    grad_weights = gradient @ v.mT
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True)) * scale
    found = (grad_scores @ k, grad_scores.mT @ q, weights.mT @ gradient)
    return tuple(
        torch.empty_like(like).copy_(
            gradient.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1)
        )
        for gradient, like in zip(found, (query, key, value), strict=True)
    )


@cache
def register_flash_attention():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library  # the kernels last as long as it does


def check_packed_attention(device, has_kernel, dtype=torch.float16):
    """Check our attention over packed examples, and its gradients, against each alone in fp32."""
    import numpy as np
    from torch.nn.functional import scaled_dot_product_attention

    from llmb_run.train.finetune import batching
    from llmb_run.train.models import attention

    lengths = [130, 1, 37, 64]
    scale = 0.05
    batch = batching.packed([(np.zeros(n, np.int32), np.zeros(n, np.bool_)) for n in lengths], 1)
    indices = {
        name: batch[name].to(device) for name in ("cu_seqlens", "pad_indices", "unpad_indices")
    }
    packing = attention.Packing(batch["lengths"], **indices, has_kernel=has_kernel)
    torch.manual_seed(0)
    inputs = [torch.randn(1, sum(lengths), heads, 64).to(dtype).float() for heads in (6, 2, 2)]
    inputs = [x.transpose(1, 2).requires_grad_() for x in inputs]
    alone = [
        scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        for q, k, v in zip(*(x.split(lengths, 2) for x in inputs), strict=True)
    ]
    expected = torch.cat(alone, 2).transpose(1, 2)
    narrow = (x.to(device, dtype) for x in inputs)
    output, _ = attention.packed_attention(None, *narrow, None, packing=packing, scaling=scale)
    output = output.float().cpu()
    direction = torch.randn_like(expected)
    torch.testing.assert_close(
        (output, torch.autograd.grad(output, inputs, direction)),
        (expected, torch.autograd.grad(expected, inputs, direction)),
        atol=0.01,
        rtol=0.01,
    )
