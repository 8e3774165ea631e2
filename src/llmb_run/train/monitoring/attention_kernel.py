"""Seeing which attention kernel runs. torch chooses by the device, dtype, shape and its release."""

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
# Every call passes this key just before its device's kernel, and these operators do not use it.
_KEY = torch._C.DispatchKey.BackendSelect


class AttentionKernel:
    """The name of the kernel that ran while `watching`. None on Trainium, which has its own."""

    def __init__(self, device: torch.device) -> None:
        self._can_tell = device.type in ("cpu", "cuda")
        self.name: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap a step. Only the first is watched, so the timed ones cost nothing more."""
        if self.name or not self._can_tell:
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
