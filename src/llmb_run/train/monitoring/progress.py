"""Tracks each rank's progress, to find the one that the others are waiting for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import nn

# More marks than a host can queue ahead of its GPU.
_EVENTS_KEPT = 4096


class Mark(NamedTuple):
    """A point that a rank has passed."""

    # The count of the marks that every rank passes.
    shared: int = 0
    # Within a pipeline's schedule, the count of those that only the same stage's ranks pass.
    in_stage: int = 0
    pipeline_rank: int = 0
    # 1 during a stage's forward or backward pass, and 0 while it waits for a neighbour.
    computes: int = 0


class RankProgress:
    """Counts the marks that this rank's device has passed."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._mark = Mark()
        # Each event, with the mark before its own.
        self._events: deque[tuple[Mark, Any]] = deque(maxlen=_EVENTS_KEPT)
        # Called at each mark.
        self.on_pass: Callable[[], None] | None = None

    def advance(self) -> None:
        """Pass a mark. On a GPU it counts once the work queued so far is done."""
        if self._mark.in_stage:
            self._advance_in_stage(self._mark.computes)
        else:
            self._pass(Mark(self._mark.shared + 1))

    @contextmanager
    def in_pipeline(self, pipeline_rank: int) -> Iterator[None]:
        """Wrap a pipeline's schedule, in which each stage passes marks of its own."""
        self._pass(Mark(self._mark.shared + 1, 1, pipeline_rank))
        yield
        self._pass(Mark(self._mark.shared + 1))

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Wrap one of a stage's passes."""
        self._advance_in_stage(computes=1)
        yield
        self._advance_in_stage(computes=0)

    def reached(self) -> Mark:
        """Return the last mark that the device has passed. The host runs ahead of a GPU."""
        for before, event in list(self._events):
            if not event.query():
                return before
        return self._mark

    def follow(self, blocks: Iterable[nn.Module]) -> None:
        """Pass a mark after each block, forward and backward.

        The others wait for a hung rank at their next collective, which may be one block away.
        """
        for block in blocks:
            # Before FSDP's hooks, which wait for the next block's weights.
            block.register_forward_hook(self._after_block, prepend=True)

    def follow_experts(self, mixtures: Iterable[Any]) -> None:
        """Pass a mark before each all-to-all, where the other ranks would wait for a hung one."""
        for mixture in mixtures:
            mixture.register_forward_pre_hook(lambda *_: self.advance())
            mixture.experts.on_computed = self.advance

    def _after_block(self, block: nn.Module, inputs: Any, output: Any) -> None:
        """Pass a mark now, and another when the backward pass reaches the block's output."""
        hidden = output[0] if isinstance(output, tuple) else output
        self.advance()
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: self.advance())

    def _advance_in_stage(self, computes: int) -> None:
        self._pass(self._mark._replace(in_stage=self._mark.in_stage + 1, computes=computes))

    def _pass(self, mark: Mark) -> None:
        if self._on_gpu:
            event = torch.cuda.Event()
            event.record()
            self._events.append((self._mark, event))
        self._mark = mark
        if self.on_pass:
            self.on_pass()


def laggards(answers: Sequence[Mark | None]) -> list[int]:
    """Return the ranks that block the others, given each rank's mark (None for no answer).

    These are the ranks that did not answer, or else those furthest behind. If all have made equal
    progress, the list is empty.
    """
    marks = {rank: mark for rank, mark in enumerate(answers) if mark is not None}
    if len(marks) < len(answers):
        return [rank for rank in range(len(answers)) if rank not in marks]
    fewest = min(mark.shared for mark in marks.values())
    behind = [rank for rank, mark in marks.items() if mark.shared == fewest]
    if not marks[behind[0]].in_stage:
        return [] if len(behind) == len(marks) > 1 else behind
    # The ranks furthest behind in a stage are at fault only if they are not waiting for another.
    found = []
    for _, members in groupby(behind, key=lambda rank: marks[rank].pipeline_rank):
        stage = list(members)
        last = min(marks[rank] for rank in stage)
        if last.computes:
            found += [rank for rank in stage if marks[rank] == last]
    return found
