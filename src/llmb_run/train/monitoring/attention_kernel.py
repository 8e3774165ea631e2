"""Detects which attention kernel runs. That depends on the device, dtype, shape and torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

# The operators behind scaled_dot_product_attention and varlen_attn. Compiled code calls them too.
_KERNELS = {
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_cudnn_attention_forward": "cudnn",
    "_scaled_dot_product_flash_attention": "flash",
    "_flash_attention_forward": "flash",
    "_scaled_dot_product_efficient_attention": "memory-efficient",
    "_scaled_dot_product_flash_attention_for_cpu": "flash-cpu",
}
# Every call passes this dispatch key just before its kernel, and these operators leave it unused.
_KEY = torch._C.DispatchKey.BackendSelect


class AttentionKernel:
    """Records the kernel that runs during `watching`. `name` stays None on Trainium."""

    def __init__(self, device: torch.device) -> None:
        self._can_detect = device.type in ("cpu", "cuda")
        self.name: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap a step. Only the first is observed, so timed steps have no overhead."""
        if self.name or not self._can_detect:
            yield
            return
        seen: set[str] = set()
        later_keys = torch._C._dispatch_keyset_full_after(_KEY)

        def call(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
            seen.add(_KERNELS[name])
            operator = getattr(torch.ops.aten, name).default
            return operator.redispatch(keys & later_keys, *args, **kwargs)

        library = torch.library.Library("aten", "IMPL")
        try:
            for name in _KERNELS:
                library.impl(name, partial(call, name), _KEY.name, with_keyset=True)
            yield
        finally:
            library._destroy()
        self.name = " and ".join(sorted(seen)) or "unfused"
