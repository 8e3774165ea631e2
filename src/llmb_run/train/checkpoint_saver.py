"""Writing a checkpoint from all ranks, while the steps wait or in the background.

This drives torch.distributed.checkpoint's planner and writer itself. `async_save` would copy every
replica to every rank's host memory, plan anew each time, and call collectives from its thread,
which MPI cannot do beside the steps'. Here the thread uses only the disk and the job's store.
"""

import pickle
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json
from llmb_run.contract.params.ranks import RankParams
from llmb_run.train.checkpoint_files import CheckpointFolder, size_of, syncing_writer
from llmb_run.train.session import Session

# How far a rank is with a save in the background.
_DONE, _RUNNING, _OVERDUE = range(3)


class _HostCopy(dcp.DefaultSavePlanner):
    """A copy of the tensors that this rank writes. Its memory is kept for the next save."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[Any, Any] = {}

    def take(self, plan: dcp.SavePlan, planner: dcp.SavePlanner, device: torch.device) -> None:
        for item in plan.items:
            value = planner.resolve_data(item)
            if isinstance(value, torch.Tensor):
                if item.index not in self._values:
                    self._values[item.index] = torch.empty(
                        value.shape, dtype=value.dtype, device="cpu", pin_memory=value.is_cuda
                    )
                self._values[item.index].copy_(value.detach(), non_blocking=value.is_cuda)
            else:  # serialised already
                self._values[item.index] = value
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        return self._values[write_item.index]


@dataclass
class _RunningSave:
    step: int
    began: float
    is_in_background: bool
    # Ends when this rank's file is synced.
    written: Future[None]
    # When this rank's part ended, and on rank 0 the checkpoint's bytes. Rank 0's ends last.
    ended: Future[tuple[float, int]]
    stall_s: float = 0


class Saver:
    """Runs one save at a time, and records it once it is whole. Every rank must make each call."""

    def __init__(self, session: Session, folder: CheckpointFolder) -> None:
        self._session = session
        self._world = session.world
        self._folder = folder
        self._limit_s = RankParams.of(session.spec.params).setup_timeout_s
        self._thread = ThreadPoolExecutor(1)
        # Rank 0's thread blocks its connection while it waits for the other ranks.
        self._store = self._world.store.clone() if self._world.rank == 0 else self._world.store
        self._held: dcp.SavePlan | None = None
        self._share = dcp.SavePlan([])
        self._metadata: Any = None
        self._copy = _HostCopy()
        self._running: _RunningSave | None = None
        # The timed steps and their seconds, by whether a save ran beside them.
        self._steps = {False: 0, True: 0}
        self._steps_s = {False: 0.0, True: 0.0}

    @property
    def is_running(self) -> bool:
        """Whether a save was still running at the last call. All ranks agree on it."""
        return self._running is not None

    def prepare(self, state: dict[str, Any], step: int) -> None:
        """Do the work that only the first save in the background would have, and write nothing."""
        planner = self._plan(state, step)
        self._copy.take(self._share, planner, self._world.device)
        self._world.barrier()

    def save(
        self, step: int, state: dict[str, Any], progress: Json, began: float, in_background: bool
    ) -> None:
        """Save the state. In the background, it may change as soon as this returns."""
        assert not self.is_running
        # Two checkpoints at most are on the disk at a time.
        self._await_deletion()
        planner = self._plan(state, step)
        if in_background:
            self._copy.take(self._share, planner, self._world.device)
            written = self._thread.submit(self._write, step, self._copy)
        else:
            self._write(step, planner)
            written = Future()
            written.set_result(None)
        ended = self._thread.submit(self._commit, step, progress)
        if self._world.rank == 0:
            self._thread.submit(self._delete_older)
        self._running = _RunningSave(step, began, in_background, written, ended)
        if in_background:
            # Or the next step's time would include the wait for the slowest rank's copy.
            self._world.barrier()
            self._running.stall_s = time.perf_counter() - began
        else:
            self.wait()

    def after_step(self, step_s: float, is_timed: bool) -> None:
        """Record the running save if it is whole. Raises UserError if it has failed."""
        if is_timed:
            self._steps[self.is_running] += 1
            self._steps_s[self.is_running] += step_s
        if (save := self._running) is None:
            return
        now = time.perf_counter()
        own = _OVERDUE if now - save.began > self._limit_s else _RUNNING
        furthest_behind = max(self._world.all_gather_scalar(_DONE if save.ended.done() else own))
        save.stall_s += time.perf_counter() - now
        if furthest_behind != _RUNNING:
            self.wait()

    def wait(self) -> None:
        """Wait until the running save is whole, and record it. Raises UserError if it fails."""
        if (save := self._running) is None:
            return
        now = time.perf_counter()
        watchdog = self._session.watchdog
        # A long evaluation may have passed since it ended.
        spent_s = 0 if save.ended.done() else now - save.began
        watchdog.expect(f"saving step {save.step}", self._limit_s, spent_s)
        save.written.result()
        watchdog.advance()  # so that the watchdog names only the ranks that are still writing
        self._running = None
        size = self._world.on_rank0(lambda: self._outcome(save))
        if save.is_in_background:
            stall_s = self._slowest(save.stall_s + time.perf_counter() - now)
            save_s = self._slowest(save.ended.result()[0] - save.began)
            how = f" in the background, and held up the steps for {stall_s:.3g} s"
        else:
            save_s = stall_s = self._slowest(time.perf_counter() - save.began)
            how = ""
        figures = {"save_s": save_s, "stall_s": stall_s, "background": save.is_in_background}
        self._session.record("checkpoint", step=save.step, bytes=size, **figures)
        self._session.say(f"Saved step {save.step} ({size / 1e9:.3g} GB) in {save_s:.3g} s{how}.")
        self._session.expect_setup(f"continuing after saving step {save.step}")

    def close(self) -> None:
        """Wait until the last save has left nothing behind, and say what saves cost the steps."""
        self.wait()
        if self._steps[True] and self._world.rank == 0:
            self._report_steps()
        self._session.expect_setup("deleting the older checkpoint")
        self._thread.shutdown()

    def _report_steps(self) -> None:
        total = sum(self._steps.values())
        self._session.say(
            f"{self._steps[True]} of {total} timed steps ran beside a save, which may slow them."
        )
        for is_beside, name in ((True, "step_time_beside_save"), (False, "step_time_without_save")):
            if count := self._steps[is_beside]:
                mean_s = self._steps_s[is_beside] / count
                self._session.measure(name, mean_s, "s", "lower", judged=False, node=None)

    def _plan(self, state: dict[str, Any], step: int) -> dcp.SavePlanner:
        """Divide the tensors among the ranks that hold them, unless they are those of last time."""
        world = self._world
        planner = dcp.DefaultSavePlanner()
        planner.set_up_planner(state, is_coordinator=world.rank == 0)
        held = planner.create_local_plan()
        # The optimizer has no state for a weight until it first gets a gradient.
        if not any(world.all_gather_scalar(held != self._held)):
            return planner
        plans: Any = [None] * world.size if world.rank == 0 else None
        dist.gather_object(held, plans, dst=0, group=world.checkpoint_group)
        if world.rank == 0:
            plans, self._metadata = planner.create_global_plan(plans)
            plans = syncing_writer(self._folder.draft(step)).prepare_global_plan(plans)
        received: list[Any] = [None]
        dist.scatter_object_list(received, plans, src=0, group=world.checkpoint_group)
        self._held, self._share, self._copy = held, received[0], _HostCopy()
        return planner

    def _write(self, step: int, planner: dcp.SavePlanner) -> None:
        """Write this rank's share, and tell rank 0 where its tensors are, or what went wrong."""
        draft = self._folder.draft(step)
        outcome: list[WriteResult] | str
        try:
            draft.mkdir(parents=True, exist_ok=True)
            writer = syncing_writer(draft, is_on_host=planner is self._copy)
            outcome = writer.write_data(self._share, planner).wait()
        except Exception as error:
            outcome = f"{_first_cause(error)} (rank {self._world.rank} on {self._session.node})"
        self._store.set(_key(step, self._world.rank), pickle.dumps(outcome))  # type: ignore[arg-type]

    def _commit(self, step: int, progress: Json) -> tuple[float, int]:
        """On rank 0, name the checkpoint as soon as every rank has written its share."""
        if self._world.rank != 0:
            return time.perf_counter(), 0
        draft = self._folder.draft(step)
        outcomes = [self._take(_key(step, rank)) for rank in range(self._world.size)]
        problem = next((outcome for outcome in outcomes if isinstance(outcome, str)), None)
        if problem is None:
            try:
                syncing_writer(draft).finish(self._metadata, outcomes)
                self._folder.commit(step, progress)
                return time.perf_counter(), size_of(self._folder.named(step))
            except OSError as error:
                problem = str(error)
        raise UserError(f"Cannot write {draft}: {problem}. Any earlier checkpoint is intact.")

    def _take(self, key: str) -> Any:
        self._store.wait([key], self._world.timeout)
        value = pickle.loads(self._store.get(key))
        self._store.delete_key(key)
        return value

    def _outcome(self, save: _RunningSave) -> int:
        if save.ended.exception():
            # The draft may have filled the disk, on which the failure must be recorded.
            self._await_deletion()
        return save.ended.result()[1]

    def _delete_older(self) -> None:
        for folder in self._folder.remove_incomplete():
            self._session.say(f"WARNING: Cannot delete {folder}, which is no longer needed.")

    def _await_deletion(self) -> None:
        self._thread.submit(lambda: None).result()

    def _slowest(self, seconds: float) -> float:
        return max(self._world.all_gather_scalar(seconds))


def _key(step: int, rank: int) -> str:
    return f"checkpoint/{step}/{rank}"


def _first_cause(error: BaseException) -> BaseException:
    """torch.save hides a full disk's error behind one of its own."""
    while error.__context__:
        error = error.__context__
    return error
