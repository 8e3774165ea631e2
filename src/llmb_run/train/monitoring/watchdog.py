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

import torch
import torch.distributed as dist

from llmb_run.contract.records.event_types import RankInfo
from llmb_run.contract.records.hang import Hang
from llmb_run.train.monitoring.progress import Mark, RankProgress, laggards
from llmb_run.train.world import World

_ANSWER_TIMEOUT_S = 3
_MAX_RANKS_NAMED = 8
# Time for a backend to notice a dead rank by itself, as gloo does and NCCL does not.
_BACKEND_GRACE_S = 5


class Watchdog:
    """Watches this rank's deadline from a thread, and polls all ranks if it expires.

    A rank's siblings are the other ranks that the same launcher process started.
    """

    def __init__(
        self, world: World, ranks: Sequence[RankInfo], on_hang: Callable[[str], None], run_dir: Path
    ) -> None:
        self._world = world
        self._ranks = ranks
        self._on_hang = on_hang
        self._run_dir = run_dir
        self.progress = RankProgress(world.device)
        # A connection serves one request at a time, and the answering thread blocks its own.
        self._store: Any = world.store.clone()  # its stubs lack `append`
        self._deadline: float | None = None
        self._activity = ""
        self._limit_s = 0
        host = ranks[world.rank]["host"]
        self._siblings = [
            rank["rank"] for rank in ranks if rank["host"] == host and _is_sibling(rank["pid"])
        ]
        threading.Thread(target=self._watch, args=[os.getppid()], daemon=True).start()
        threading.Thread(target=self._answer_poll, args=[world.store.clone()], daemon=True).start()

    def expect(self, activity: str, within_s: int, spent_s: float = 0) -> None:
        """Start an activity. The job ends as hung unless another starts within `within_s`.

        `spent_s` is the part of that time that the activity has had in the background.
        """
        self.advance()
        self._activity = activity
        self._limit_s = within_s
        # Even if it is overdue, the healthy ranks get a second in which to show their progress.
        self._deadline = time.monotonic() + max(within_s - spent_s, 1)
        # This fallback fires even if the hung call holds the GIL.
        faulthandler.dump_traceback_later(within_s + 60, exit=True, file=sys.__stderr__ or 2)

    def advance(self) -> None:
        """Mark progress within the activity, without moving its deadline."""
        self.progress.advance()

    def disarm(self) -> None:
        """Stop watching, until the next `expect`."""
        self._deadline = None
        faulthandler.cancel_dump_traceback_later()

    def wait_for_rank0(self) -> None:
        """Give rank 0 time to record a failure, since the first rank to exit ends the others."""
        self.disarm()
        if self._world.rank != 0:
            time.sleep(1)

    def dead_ranks(self) -> str | None:
        """Describe the ranks that have died, if any. They may be the cause of this rank's error."""
        self.disarm()
        if self._world.size == 1:
            return None
        silent = [rank for rank, answer in enumerate(self._poll_ranks()) if answer is None]
        return f"{self._describe(silent)} died" if silent else None

    def _watch(self, parent: int) -> None:
        while self._deadline is None or time.monotonic() < self._deadline:
            if os.getppid() != parent and "RANK" in os.environ:
                os._exit(1)  # torchrun was killed, and nothing else would end this rank
            time.sleep(0.5)
            self._exit_if_a_sibling_died()
        if answers := self._poll_ranks():
            culprits = laggards(answers)
            if culprits:
                cause = f"{self._describe(culprits)} hangs"
            else:
                cause = "all ranks are waiting for a transfer"
            reason = f"{self._activity} timed out after {self._limit_s} s: {cause}"
            self._on_hang(reason)
            if nodes := sorted({self._ranks[rank]["host"] for rank in culprits}):
                # In one write, so that another rank's output cannot split the line.
                print(f"{Hang(reason, nodes).as_line()}\n", end="", file=sys.stderr, flush=True)
            self._kill_local(culprits)
        os._exit(1)

    def _exit_if_a_sibling_died(self) -> None:
        """Exit if a sibling has died. NCCL would keep waiting for it and ignore torchrun's TERM."""
        dead = [rank for rank in self._siblings if not _is_sibling(self._ranks[rank]["pid"])]
        if dead and self._deadline is not None:
            time.sleep(_BACKEND_GRACE_S)
            if self._deadline is not None:
                self._on_hang(f"{self._describe(dead)} died")
                os._exit(1)

    def _answer_poll(self, store: Any) -> None:
        with contextlib.suppress(dist.DistError):  # the store closes when the job ends
            store.wait(["poll"], timedelta(days=20))
            numbers = (self._world.rank, *self.progress.reached())
            store.append("answers", " " + ":".join(map(str, numbers)))
            if self._deadline is not None:
                _save_last_collectives(self._world, self._run_dir / "flight_recorder")

    def _poll_ranks(self) -> list[Mark | None]:
        """Return each rank's progress, or None for a rank that does not answer.

        Only the first rank to ask gets answers. The others wait for it to report, and get nothing.
        """
        try:
            is_first = self._store.add("poll", 1) == 1
            if not is_first:
                time.sleep(_ANSWER_TIMEOUT_S + 2)
                return []
            time.sleep(_ANSWER_TIMEOUT_S)
            self._store.append("answers", " ")  # reading a missing key would block
            words = self._store.get("answers").decode().split()
        except dist.DistError:
            if self._world.rank == 0:
                return []
            # Rank 0 hosts the store, so it is the rank that died.
            return [None, *[Mark()] * (self._world.size - 1)]
        rows = (map(int, word.split(":")) for word in words)
        answers = {rank: Mark(*numbers) for rank, *numbers in rows}
        return [answers.get(rank) for rank in range(self._world.size)]

    def _describe(self, ranks: Sequence[int]) -> str:
        named = [f"rank {rank} on {self._ranks[rank]['host']}" for rank in ranks[:_MAX_RANKS_NAMED]]
        more = len(ranks) - len(named)
        listed = ", ".join(named)
        return f"{more} ranks and {listed}" if more else listed

    def _kill_local(self, ranks: Sequence[int]) -> None:
        """Kill those of these ranks that are siblings. A stopped process would ignore TERM."""
        for rank in ranks:
            if rank in self._siblings:
                with contextlib.suppress(OSError):
                    os.kill(self._ranks[rank]["pid"], signal.SIGKILL)


def _is_sibling(pid: int) -> bool:
    """Whether this is the id of another live child of our parent process.

    Ranks in separate containers may share a host name but not their process ids.
    """
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return False
    return pid != os.getpid() and state != "Z" and int(parent) == os.getppid()


def _save_last_collectives(world: World, folder: Path) -> None:
    """Write this rank's trace of collectives into the folder.

    NCCL would do so at its timeout, but the watchdog ends the job before that.
    """
    if world.backend not in ("nccl", "gloo"):
        return
    c10d: Any = torch._C._distributed_c10d
    assert dist.group.WORLD
    name = dist.group.WORLD._get_backend(world.device).name()
    if name == "nccl":
        trace = c10d._dump_nccl_trace(includeStackTraces=False)
    elif name == "gloo":
        trace = c10d._dump_fr_trace(includeStackTraces=False)
    else:  # nccl2, which `nccl` means from torch 2.16 on
        trace = c10d._dump_fr_trace(includeStackTraces=False, backend=name)
    folder.mkdir(exist_ok=True)
    (folder / f"rank_{world.rank}").write_bytes(trace)
