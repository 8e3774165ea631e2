"""Ends a job that has stopped making progress, and names the rank at fault."""

import contextlib
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

from llmb_run.contract.files import Json
from llmb_run.train.world import World

_TIME_TO_ANSWER_S = 3
_NAMED_AT_MOST = 8


class Watchdog:
    def __init__(self, world: World, ranks: Sequence[Json], on_hang: Callable[[str], None]) -> None:
        self._world, self._ranks, self._on_hang = world, ranks, on_hang
        # A connection serves one request at a time, and the answering thread blocks its own.
        self._store = world.store.clone()
        self._deadline: float | None = None
        self._activity, self._limit_s = "", 0
        self._progress = 0
        threading.Thread(target=self._watch, args=[os.getppid()], daemon=True).start()
        threading.Thread(target=self._answer, args=[world.store.clone()], daemon=True).start()

    def expect(self, activity: str, within_s: int) -> None:
        self.advance()
        self._activity, self._limit_s = activity, within_s
        self._deadline = time.monotonic() + within_s
        # This one fires even if the hung call holds the interpreter's lock.
        faulthandler.dump_traceback_later(within_s + 60, exit=True, file=sys.__stderr__ or 2)

    def advance(self) -> None:
        """Every rank passes the same marks, so the one with the fewest is the one that lags."""
        self._progress += 1

    def rest(self) -> None:
        self._deadline = None
        faulthandler.cancel_dump_traceback_later()

    def linger(self) -> None:
        """The first rank to exit has the others ended, and rank 0 may still be writing."""
        self.rest()
        if self._world.rank:
            time.sleep(1)

    def dead_ranks(self) -> str | None:
        """After an error here, which may only be the echo of another rank's death."""
        self.rest()
        answers = self._call_roll() if self._world.size > 1 else None
        silent = [rank for rank, answer in enumerate(answers or ()) if answer is None]
        return f"{self._named(silent)} died" if silent else None

    def _watch(self, parent: int) -> None:
        while self._deadline is None or time.monotonic() < self._deadline:
            if os.getppid() != parent and "RANK" in os.environ:
                os._exit(1)  # torchrun was killed, and nothing else would end this rank
            time.sleep(0.5)
        if answers := self._call_roll():
            culprits = _laggards(answers)
            who = f"{self._named(culprits)} hangs" if culprits else "all ranks wait for a transfer"
            self._on_hang(f"{self._activity} took over {self._limit_s} s: {who}")
            self._kill_local(culprits)
        os._exit(1)

    def _answer(self, store: dist.Store) -> None:
        with contextlib.suppress(dist.DistError):  # the store goes when the job does
            store.wait(["roll-call"], timedelta(days=20))
            store.set(f"answer/{self._world.rank}", json.dumps(self._progress))

    def _call_roll(self) -> list[int | None] | None:
        """Each rank's progress, for the first rank to ask. The others give it time to report."""
        try:
            is_first = self._store.add("roll-call", 1) == 1
            time.sleep(_TIME_TO_ANSWER_S if is_first else _TIME_TO_ANSWER_S + 2)
            keys = [f"answer/{rank}" for rank in range(self._world.size)] if is_first else []
            return [int(self._store.get(k)) if self._store.check([k]) else None for k in keys]
        except dist.DistError:
            # The store lives with rank 0.
            return [None, *[self._progress] * (self._world.size - 1)] if self._world.rank else None

    def _named(self, ranks: Sequence[int]) -> str:
        named = [f"rank {rank} on {self._ranks[rank]['host']}" for rank in ranks[:_NAMED_AT_MOST]]
        more = len(ranks) - len(named)
        return (f"{more} ranks and " if more else "") + ", ".join(named)

    def _kill_local(self, ranks: Sequence[int]) -> None:
        """A stopped process would ignore torchrun's TERM for the whole grace period."""
        for rank in ranks:
            if rank != self._world.rank and self._ranks[rank]["host"] == socket.gethostname():
                with contextlib.suppress(OSError):
                    if _parent_of(self._ranks[rank]["pid"]) == os.getppid():
                        os.kill(self._ranks[rank]["pid"], signal.SIGKILL)


def _laggards(answers: Sequence[int | None]) -> list[int]:
    marks = [-1 if answer is None else answer for answer in answers]
    least = min(marks)
    everyone_waits = least == max(marks) and len(marks) > 1
    return [] if everyone_waits else [rank for rank, mark in enumerate(marks) if mark == least]


def _parent_of(pid: int) -> int:
    """Ranks in containers of their own may share a host name but not their process ids."""
    with open(f"/proc/{pid}/stat") as stat:  # noqa: PTH123
        return int(stat.read().rpartition(")")[2].split()[1])
