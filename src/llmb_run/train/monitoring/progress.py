"""How far a rank has come. Every rank passes the same marks, so the one with the fewest lags."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

# A host cannot queue this many marks ahead of its GPU.
_EVENTS_KEPT = 4096


class Progress:
    """Counts the marks that this rank's device has passed."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._count = 0
        self._events: deque[tuple[int, Any]] = deque(maxlen=_EVENTS_KEPT)

    def advance(self) -> None:
        """Pass a mark. On a GPU it counts once the work queued so far is done."""
        self._count += 1
        if self._on_gpu:
            event = torch.cuda.Event()
            event.record()
            self._events.append((self._count, event))

    def reached(self) -> int:
        """The marks that the device has passed. A GPU's host only queues work, and runs ahead."""
        for number, event in list(self._events):
            if not event.query():
                return number - 1
        return self._count

    def follow(self, blocks: Iterable[nn.Module]) -> None:
        """Pass a mark after each block, forward and backward.

        The others wait for a hung rank at their next collective, which may be one block away.
        """
        for block in blocks:
            # Before FSDP's hooks, which wait for the next block's weights.
            block.register_forward_hook(self._after_block, prepend=True)

    def _after_block(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self.advance()
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: self.advance())
