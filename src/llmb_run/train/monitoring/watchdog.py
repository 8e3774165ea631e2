"""Ends a job that has stopped making progress, and names the rank at fault."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from llmb_run.contract.files import Json
from llmb_run.train.monitoring.flight_recorder import save_last_collectives
from llmb_run.train.monitoring.progress import Progress
from llmb_run.train.world import World

_TIME_TO_ANSWER_S = 3
_NAMED_AT_MOST = 8
# Time for a backend to notice a dead rank by itself, as gloo does and NCCL does not.
_TIME_TO_NOTICE_S = 5


class Watchdog:
    def __init__(
        self, world: World, ranks: Sequence[Json], on_hang: Callable[[str], None], run_dir: Path
    ) -> None:
        self._world, self._ranks, self._on_hang = world, ranks, on_hang
        self._run_dir = run_dir
        self.progress = Progress(world.device)
        # A connection serves one request at a time, and the answering thread blocks its own.
        self._store: Any = world.store.clone()  # its stubs lack `append`
        self._deadline: float | None = None
        self._activity, self._limit_s = "", 0
        host = ranks[world.rank]["host"]
        self._siblings = [
            rank["rank"] for rank in ranks if rank["host"] == host and _is_sibling(rank["pid"])
        ]
        threading.Thread(target=self._watch, args=[os.getppid()], daemon=True).start()
        threading.Thread(target=self._answer, args=[world.store.clone()], daemon=True).start()

    def expect(self, activity: str, within_s: int) -> None:
        self.advance()
        self._activity, self._limit_s = activity, within_s
        self._deadline = time.monotonic() + within_s
        # This one fires even if the hung call holds the interpreter's lock.
        faulthandler.dump_traceback_later(within_s + 60, exit=True, file=sys.__stderr__ or 2)

    def advance(self) -> None:
        self.progress.advance()

    def disarm(self) -> None:
        self._deadline = None
        faulthandler.cancel_dump_traceback_later()

    def wait_for_rank0(self) -> None:
        """The first rank to exit has the others ended, and rank 0 may still be writing."""
        self.disarm()
        if self._world.rank:
            time.sleep(1)

    def dead_ranks(self) -> str | None:
        """After an error here, which may only be the echo of another rank's death."""
        self.disarm()
        answers = self._poll_ranks() if self._world.size > 1 else None
        silent = [rank for rank, answer in enumerate(answers or ()) if answer is None]
        return f"{self._named(silent)} died" if silent else None

    def _watch(self, parent: int) -> None:
        while self._deadline is None or time.monotonic() < self._deadline:
            if os.getppid() != parent and "RANK" in os.environ:
                os._exit(1)  # torchrun was killed, and nothing else would end this rank
            time.sleep(0.5)
            self._leave_if_a_sibling_died()
        if answers := self._poll_ranks():
            culprits = _laggards(answers)
            who = f"{self._named(culprits)} hangs" if culprits else "all ranks wait for a transfer"
            self._on_hang(f"{self._activity} took over {self._limit_s} s: {who}")
            self._kill_local(culprits)
        os._exit(1)

    def _leave_if_a_sibling_died(self) -> None:
        """NCCL would wait for it, deaf to torchrun's TERM, through the whole grace period."""
        dead = [rank for rank in self._siblings if not _is_sibling(self._ranks[rank]["pid"])]
        if dead and self._deadline is not None:
            time.sleep(_TIME_TO_NOTICE_S)
            if self._deadline is not None:
                self._on_hang(f"{self._named(dead)} died")
                os._exit(1)

    def _answer(self, store: Any) -> None:
        with contextlib.suppress(dist.DistError):  # the store goes when the job does
            store.wait(["roll-call"], timedelta(days=20))
            store.append("answers", f" {self._world.rank}:{self.progress.reached()}")
            if self._deadline is not None:
                save_last_collectives(self._world, self._run_dir / "flight_recorder")

    def _poll_ranks(self) -> list[int | None] | None:
        """Each rank's progress, for the first rank to ask. The others give it time to report."""
        try:
            is_first = self._store.add("roll-call", 1) == 1
            time.sleep(_TIME_TO_ANSWER_S if is_first else _TIME_TO_ANSWER_S + 2)
            if not is_first:
                return []
            self._store.append("answers", " ")  # reading a key that is not there would wait
            words = self._store.get("answers").decode().split()
        except dist.DistError:
            # The store lives with rank 0.
            return [None, *[0] * (self._world.size - 1)] if self._world.rank else None
        pairs = (word.split(":") for word in words)
        answers = {int(rank): int(marks) for rank, marks in pairs}
        return [answers.get(rank) for rank in range(self._world.size)]

    def _named(self, ranks: Sequence[int]) -> str:
        named = [f"rank {rank} on {self._ranks[rank]['host']}" for rank in ranks[:_NAMED_AT_MOST]]
        more = len(ranks) - len(named)
        return (f"{more} ranks and " if more else "") + ", ".join(named)

    def _kill_local(self, ranks: Sequence[int]) -> None:
        """A stopped process would ignore torchrun's TERM for the whole grace period."""
        for rank in ranks:
            if rank in self._siblings:
                with contextlib.suppress(OSError):
                    os.kill(self._ranks[rank]["pid"], signal.SIGKILL)


def _laggards(answers: Sequence[int | None]) -> list[int]:
    marks = [-1 if answer is None else answer for answer in answers]
    least = min(marks)
    everyone_waits = least == max(marks) and len(marks) > 1
    return [] if everyone_waits else [rank for rank, mark in enumerate(marks) if mark == least]


def _is_sibling(pid: int) -> bool:
    """Whether a live process of our parent's has this id.

    Ranks in containers of their own may share a host name but not their process ids.
    """
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return False
    return pid != os.getpid() and state != "Z" and int(parent) == os.getppid()
